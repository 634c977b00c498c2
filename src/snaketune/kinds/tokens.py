"""A model's rows as tokens, made on a CPU so that no GPU waits for them."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from snaketune.build import stamps
from snaketune.build.graph import Graph, Job, Kind, Stage
from snaketune.build.keys import Identity, Keys
from snaketune.config import Config, inputs
from snaketune.config.document import Document
from snaketune.config.hub import hub_model
from snaketune.hub import pins
from snaketune.kinds import datasets, fetch
from snaketune.models.resolved import ResolvedModel
from snaketune.system import hashes
from snaketune.system.files import RESULTS, read_json
from snaketune.terminal import say

WINDOWS_SINCE = 3
"""The version from which a window of plain text is a row."""


class TokensKind(Kind):
    verb, version, priority, early, drawn = "tokenize", 3, 3, True, False

    def identify(self, keys: Keys, stage: Stage, found: Identity) -> None:
        config, model = keys.config, keys.config.models[stage.name]
        found.settings = model.tokenizing | ({"seed": config.seed} if model.replay else {})
        template(keys, found, stage.name)
        base(keys, found, stage.name, weights=False)
        if model.parent:
            keys.made(found, "the parent's tokenizer", config.tokens_of(model.parent), "tokenizer/*")
        others, uses = [found.settings | {"data": None, "replay": None}, found.inputs, dict(found.earlier)], []
        for name in model.datasets:
            keys.made(found, part := f"the rows of {name}", f"datasets/{name}")
            if skips := config.datasets[name].skip_bad_rows:
                found.settings.setdefault("skip_bad_rows", []).append(name)
            uses.append(repr([found.earlier.get(part), model.data.get(name), model.replay.get(name), skips]))
        found.content_key = hashes.of_value([*others, sorted(uses)])

    def job(self, config: Config, stage: Stage, key: str) -> Job:
        model = ResolvedModel.from_config(config, stage.name)
        folders = {folder: config.datasets[name].skip_bad_rows for name, folder in model.datasets.items()}
        return partial(_tokenize, model, folders, config.seed)

    def notices(self, config: Config, document: Document) -> list[str]:
        """Names the stored tokens in which all windows of a text are one row, and so share a step."""
        found = []
        for stage, model in {config.tokens_of(name): each for name, each in config.models.items() if each.data}.items():
            if (stamp := stamps.read(RESULTS / stage)) and stamp["version"] < WINDOWS_SINCE:
                with suppress(FileNotFoundError):  # such a stage is stale
                    shapes = (read_json(RESULTS / "datasets" / name / "summary.json")["shapes"] for name in model.data)
                    if read_json(RESULTS / stage / "summary.json")["train"]["cut"] and any("text" in s for s in shapes):
                        found.append(
                            f"{stage} counts a long text as one row, so an epoch has too few steps. "
                            f"To train on a row for each window: snaketune run --force {stage}"
                        )
        return found


KIND = TokensKind()


def add_stage(graph: Graph, name: str) -> str:
    config, model = graph.config, graph.config.models[name]
    if config.tokens_of(name) in graph.stages:
        return config.tokens_of(name)
    needs = [datasets.add_stage(graph, data) for data in model.datasets] + (
        [add_stage(graph, model.parent)] if model.parent else []
    )
    reading = config.datasets[model.datasets[0]].resources
    return graph.add("tokens", config.tokens_of(name).partition("/")[2], needs + fetch.of_base(graph, name), reading)


def template(keys: Keys, found: Identity, name: str) -> None:
    if file := keys.config.models[name].template_file:
        found.inputs |= keys.files(found, ("models", name, "template"), file)


def base(keys: Keys, found: Identity, name: str, weights: bool) -> None:
    named, at = keys.config.base_of(name), ("models", keys.config.resolved(name)[-1], "base")
    for whose, given in (("the base's", named), ("the adapter's base's", pins.below(named, keys.adapters))):
        if given and (ref := hub_model(given)):
            keys.pin(found, ref)
        elif given:
            files = keys.files(found, at, given, inputs.model_files, weights)
            found.inputs |= {f"{whose} {Path(path).name}": digest for path, digest in files.items()}


def _tokenize(model: ResolvedModel, folders: dict[Path, bool], seed: int, out: Path) -> None:
    from snaketune.tokens import prepare

    for line in prepare.describe(tokenize(model, folders, seed, out)):
        say(line)


def tokenize(model: ResolvedModel, folders: dict[Path, bool], seed: int, out: Path) -> dict[str, Any]:
    """Writes the rows of these datasets as the model's tokens, and returns their summary."""
    from snaketune.tokens import added, prepare, templates

    folder = pins.base_folder(model.base, weights=False)
    source = model.parent.tokens / "tokenizer" if model.parent else pins.tokenizer_folder(model.base)
    tokenizer = templates.load_tokenizer(source, model.trusts_code)
    limit, reserved = prepare.context_length(folder), added.reserved_by(folder)
    return prepare.tokenize(model.name, model.spec, tokenizer, limit, folders, seed, out, reserved)
