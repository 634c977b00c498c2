"""Raw data into train and test rows. It goes first, so that a fault in any dataset shows before anything trains."""

import json
from collections.abc import Container, Iterable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from snaketune.build import image_files
from snaketune.build.graph import Calls, Graph, Job, Kind, Stage
from snaketune.build.keys import Identity, Keys
from snaketune.build.migrations import prepared_datasets, split_records
from snaketune.config import Config, inputs
from snaketune.config.datasets import DEFAULT_TEST_SHARE, Dataset
from snaketune.config.hub import hub_dataset
from snaketune.kinds import fetch, generated, key_parts
from snaketune.system.user_code import user_function
from snaketune.terminal import say

KEYED = (
    "source format encoding sheet subset columns ignore builder options split deduplicate skip_bad_rows "
    "where system tools output"
)


class Datasets(Kind):
    verb, target, version, priority, listed = "prepare", "datasets", 4, 3, True

    def add(self, graph: Graph) -> None:
        for name in sorted(graph.config.datasets, key=lambda name: bool(graph.config.datasets[name].generate)):
            graph.need(f"datasets/{name}")

    def add_needed(self, graph: Graph, name: str) -> None:
        dataset = graph.config.datasets[name]
        if dataset.generate:
            generated.add(graph, name)
        else:
            graph.add("datasets", name, [fetch.add_stage(graph, ref) for ref in dataset.hub_refs], dataset.resources)

    def is_early(self, stage: Stage) -> bool:
        return not stage.model

    def identify(self, keys: Keys, stage: Stage, found: Identity) -> None:
        dataset, at = keys.config.datasets[stage.name], ("datasets", stage.name)
        if stage.model:
            generated.identify(keys, stage.name, found)
            return
        found.settings = dataset.changed(*KEYED.split())
        found.settings |= _splitting(dataset, found.settings.get("split", {}), keys.config.seed)
        if dataset.output and isinstance(dataset.output.schema, dict):  # as text, since the order of its keys counts
            found.settings["output"] = {"schema": json.dumps(dataset.output.schema)}
        keys.code(found, (*at, "builder"), dataset.builder)
        key_parts.behind_rows(keys, found, stage.name)
        others = dict(found.inputs)

        def content(key: str, source: str) -> Any:
            """Add a source, and return it without its path. A file's ending, and its place in a folder, still count."""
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
        found.content = [found.settings | contents, others]
        found.sources = [file for source in _local_sources(dataset) for file in found.paths[source]]

    def job(self, config: Config, stage: Stage, key: str) -> Job:
        if stage.model:
            return generated.job(config, stage.name)
        prepared_datasets.admit(config, stage.name)
        return partial(_prepare, stage.name, config.datasets[stage.name], config.seed)

    def preflight(self, config: Config, stage: Stage, may_write: bool) -> None:
        if stage.model:
            generated.preflight(config, stage.name)

    def calls(self, config: Config, stage: Stage, built: Container[str]) -> Iterable[Calls]:
        return generated.calls(config, stage.name, built) if stage.model else ()


KIND = Datasets()


def _local_sources(dataset: Dataset) -> list[str]:
    return [source for _, side in dataset.source for source in side if not hub_dataset(source, dataset.subset)]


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
    recorded = recorded_splits.Recorded(split_records.files(), name, dataset.changed(*KEYED.split()), split_seed)
    with EpisodeRows(dataset) if dataset.environment else nullcontext() as episodes:
        given = episodes.by_seed(seed) if episodes and not dataset.source.train else None
        if episodes and not given:
            builder = episodes.builder()
        read: dict[tuple[Path | None, str], str] = {}
        summary = prepare.prepare(name, dataset, split_seed, builder, out, given, recorded, read)
    if read:
        files = [file for source in _local_sources(dataset) for file in inputs.source_files(source)]
        image_files.record(out.parent, files, read)
    for line in prepare.describe(summary):
        say(line)
