"""Raw data into train and test rows. It goes first, so that a fault in any dataset shows before anything trains."""

from collections.abc import Container, Iterable
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from snaketune.build import earlier_datasets, split_files
from snaketune.build.graph import Calls, Graph, Job, Kind, Stage
from snaketune.build.keys import Identity, Keys
from snaketune.config import Config
from snaketune.config.datasets import DEFAULT_TEST_SHARE, Dataset
from snaketune.config.hub import hub_dataset
from snaketune.kinds import fetch
from snaketune.system import hashes
from snaketune.system.user_code import user_function
from snaketune.terminal import say

KEYED = (
    "source format encoding sheet subset columns ignore builder options split deduplicate skip_bad_rows "
    "where system tools"
)
KEEPS_LEAKS = "split.drop_leaks"


class Datasets(Kind):
    verb, target, version, priority, early, listed = "prepare", "datasets", 4, 3, True, True

    def add(self, graph: Graph) -> None:
        for name in sorted(graph.config.datasets, key=lambda name: bool(graph.config.datasets[name].generate)):
            add_stage(graph, name)

    def is_early(self, stage: Stage) -> bool:
        return not stage.model

    def identify(self, keys: Keys, stage: Stage, found: Identity) -> None:
        dataset, at = keys.config.datasets[stage.name], ("datasets", stage.name)
        if stage.model:
            _generated().identify(keys, stage.name, found)
            return
        found.settings = dataset.changed(*KEYED.split())
        found.settings |= _splitting(dataset, found.settings.get("split", {}), keys.config.seed)
        if found.settings["split"].get("drop_leaks") is False:  # it was the default, which stored keys leave out
            del found.settings["split"]["drop_leaks"]
            found.watched[KEEPS_LEAKS], found.watched_since[KEEPS_LEAKS] = "false", split_files.BY_INPUT_SINCE
        keys.code(found, (*at, "builder"), dataset.builder)
        behind_rows(keys, found, stage.name)
        others = dict(found.inputs)

        def content(key: str, source: str) -> Any:
            """A file's ending says how it is read, and so may its place within a folder."""
            if key == "source" and (ref := hub_dataset(source, dataset.subset)):
                keys.pin(found, ref)
                return [source, keys.commits.get(ref.pin)]
            found.inputs |= (files := keys.files(found, (*at, key), source))
            root = f"{Path(source).expanduser().as_posix()}/" if files else ""
            return [
                [path.removeprefix(root) if path.startswith(root) else Path(path).suffix, digest]
                for path, digest in files.items()
            ]

        contents = {key: content(key, file) for key, file in dataset.files.items()}
        sides = [side for name, side in dataset.source if side or name != "validation"]
        contents["source"] = [[content("source", each) for each in side] for side in sides]
        found.content_key = hashes.of_value([found.settings | contents, others])

    def job(self, config: Config, stage: Stage, key: str) -> Job:
        if stage.model:
            return _generated().job(config, stage.name)
        earlier_datasets.admit(config, stage.name)
        return partial(_prepare, stage.name, config.datasets[stage.name], config.seed)

    def preflight(self, config: Config, stage: Stage, may_write: bool) -> None:
        if stage.model:
            _generated().preflight(config, stage.name)

    def calls(self, config: Config, stage: Stage, built: Container[str]) -> Iterable[Calls]:
        return _generated().calls(config, stage.name, built) if stage.model else ()


KIND = Datasets()


def add_stage(graph: Graph, name: str) -> str:
    dataset = graph.config.datasets[name]
    if f"datasets/{name}" in graph.stages:
        return f"datasets/{name}"
    if dataset.generate:
        return _generated().add(graph, name)
    return graph.add("datasets", name, [fetch.add_stage(graph, ref) for ref in dataset.hub_refs], dataset.resources)


def _generated() -> Any:
    """Models are made from datasets and these datasets from models, so one of the imports must wait."""
    return import_module("snaketune.kinds.generated")


def behind_rows(keys: Keys, found: Identity, name: str) -> None:
    """Rows may name files that a metric or reward then opens: their database, or their environment."""
    dataset = keys.config.datasets[name := keys.config.origin(name)]
    keys.code(found, ("datasets", name, "environment"), dataset.environment)
    for function in dataset.functions:
        keys.code(found, ("datasets", name, "tools"), function)
    keys.options(found, ("datasets", name, "options"), dataset.options)


def _splitting(dataset: Dataset, split: dict[str, Any], seed: int) -> dict[str, Any]:
    # Any source but one file may bring test rows of its own, which a share that is written out replaces.
    if split.get("test") == DEFAULT_TEST_SHARE and [Path(each).is_file() for each in dataset.source.train] == [True]:
        del split["test"]
    if dataset.environment and not dataset.source.train:
        episodes = dataset.episodes
        drawn = {"train": episodes.train, "test": episodes.held_out, "seed": seed}
        drawn |= episodes.changed("seed", "validation")
        return {"environment": dataset.environment, "episodes": drawn, "split": split}
    if dataset.split.validation or (not dataset.source.test and dataset.split.test not in (0, 1)):
        split.setdefault("seed", seed)
    return {"split": split} | dataset.changed("environment")


def _prepare(name: str, dataset: Dataset, seed: int, out: Path) -> None:
    from snaketune import tasks
    from snaketune.data import builders, prepare
    from snaketune.data.splits import recorded_splits
    from snaketune.rollouts.episode_rows import EpisodeRows

    function = user_function(dataset.builder or "")
    builder = builders.user_builder(*function) if function else tasks.builders().get(dataset.builder or "")
    split_seed = seed if dataset.split.seed is None else dataset.split.seed
    recorded = recorded_splits.Recorded(split_files.files(), name, dataset.changed(*KEYED.split()), split_seed)
    with EpisodeRows(dataset) if dataset.environment else nullcontext() as episodes:
        given = episodes.by_seed(seed) if episodes and not dataset.source.train else None
        if episodes and not given:
            builder = episodes.builder()
        summary = prepare.prepare(name, dataset, split_seed, builder, out, given, recorded)
    for line in prepare.describe(summary):
        say(line)
