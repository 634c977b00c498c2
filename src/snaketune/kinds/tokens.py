"""A model's rows as tokens, made on a CPU so that no GPU waits for them."""

from functools import partial
from pathlib import Path
from typing import Any

from snaketune.build.graph import Graph, Job, Kind, Stage
from snaketune.build.keys import Identity, Keys
from snaketune.config import Config
from snaketune.hub import pins
from snaketune.kinds import fetch, key_parts
from snaketune.models.resolved import ResolvedModel
from snaketune.terminal import say
from snaketune.tokens.loading import context_length, load_tokenizer


class TokensKind(Kind):
    verb, version, priority, drawn = "tokenize", 3, 3, False
    imports = ("snaketune.tokens.prepare", "transformers.models.auto.tokenization_auto")

    def add_needed(self, graph: Graph, name: str) -> None:
        config, model = graph.config, graph.config.models[name]
        needs = [graph.need(f"datasets/{data}") for data in model.datasets]
        needs += [graph.need(config.tokens_of(model.parent))] if model.parent else []
        graph.add("tokens", name, needs + fetch.of_base(graph, name), config.datasets[model.datasets[0]].resources)

    def is_early(self, stage: Stage) -> bool:
        return True

    def identify(self, keys: Keys, stage: Stage, found: Identity) -> None:
        config, model = keys.config, keys.config.models[stage.name]
        found.settings = model.tokenizing | ({"seed": config.seed} if model.replay else {})
        found.settings |= key_parts.image_size(config, stage.name)
        key_parts.template(keys, found, stage.name)
        key_parts.base(keys, found, stage.name, weights=False)
        if model.parent:
            keys.made(found, "the parent's tokenizer", config.tokens_of(model.parent), "tokenizer/*")
        unnamed = {"data": None, "replay": None} | ({"order": None} if model.orders_datasets else {})
        others, uses = [found.settings | unnamed, found.inputs, dict(found.earlier)], []
        for name in model.datasets:
            keys.made(found, part := f"the rows of {name}", f"datasets/{name}")
            if skips := config.datasets[name].skip_bad_rows:
                found.settings.setdefault("skip_bad_rows", []).append(name)
            uses.append(repr([found.earlier.get(part), model.data.get(name), model.replay.get(name), skips]))
        found.content = [*others, uses if model.orders_datasets else sorted(uses)]

    def job(self, config: Config, stage: Stage, key: str) -> Job:
        model = ResolvedModel.from_config(config, stage.name)
        folders = {folder: config.datasets[name].skip_bad_rows for name, folder in model.datasets.items()}
        return partial(_tokenize, model, folders, config.seed)


KIND = TokensKind()


def _tokenize(model: ResolvedModel, folders: dict[Path, bool], seed: int, out: Path) -> None:
    from snaketune.tokens import prepare

    for line in prepare.describe(tokenize(model, folders, seed, out)):
        say(line)


def tokenize(model: ResolvedModel, folders: dict[Path, bool], seed: int, out: Path) -> dict[str, Any]:
    """Write the rows of these datasets as the model's tokens, and return their summary."""
    from snaketune.tokens import added, prepare
    from snaketune.tokens.image_processor import ImageProcessor

    folder = pins.base_folder(model.base, weights=False)
    source = model.parent.tokens / "tokenizer" if model.parent else pins.tokenizer_folder(model.base)
    tokenizer = load_tokenizer(source, model.trusts_code)
    limit, reserved = context_length(folder), added.reserved_by(folder)
    images = ImageProcessor(model.processor_files())
    return prepare.tokenize(model.name, model.spec, tokenizer, limit, folders, seed, out, reserved, images)
