"""Checks that every name in the config refers to something."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snaketune.config.document import Key, Problem
from snaketune.config.models import PLAIN_TEMPLATE, TEMPLATES
from snaketune.config.schema import Config
from snaketune.errors import nearest


@dataclass(frozen=True)
class Catalog:
    """The built-in builders and metrics, each with the names of its options."""

    builders: dict[str, Collection[str]]
    metrics: dict[str, Collection[str]]


def user_function(name: str) -> tuple[Path, str] | None:
    """`my_code.py:function` as its two parts."""
    file, _, function = name.rpartition(":")
    return (Path(file), function) if file.endswith(".py") and function.isidentifier() else None


def dangling(values: dict[str, Any], valid: Config, catalog: Catalog) -> Iterator[Problem]:
    """Problems among the entries that are valid on their own. `values` has the names of the others too."""
    names = {section: _keys(values.get(section)) for section in ("datasets", "models", "evals", "releases")}

    def refer(key: Key, name: str, noun: str, known: Collection[str]) -> Iterator[Problem]:
        if name not in known:
            yield key, f"there is no {noun} '{name}'. " + nearest(name, known)

    for section, defined in names.items():
        folded: dict[str, str] = {}
        for name in defined:
            if (twin := folded.setdefault(name.casefold(), name)) != name:
                yield (section, name), f"would share a folder with '{twin}' on some file systems. Rename one."
    for name, dataset in valid.datasets.items():
        if dataset.builder and not user_function(dataset.builder):
            choices = [*catalog.builders, "my_code.py:function"]
            yield from refer(("datasets", name, "builder"), dataset.builder, "builder", choices)
        if dataset.builder in catalog.builders:
            for option in dataset.options:
                known = catalog.builders[dataset.builder]
                yield from refer(("datasets", name, "options", option), option, f"{dataset.builder} option", known)
    for name, model in valid.models.items():
        for data in model.data:
            yield from refer(("models", name, "data"), data, "dataset", names["datasets"])
        if model.parent is not None:
            yield from refer(("models", name, "parent"), model.parent, "model", names["models"])
        if model.template_file and not Path(model.template_file).is_file():
            choices = [*TEMPLATES, PLAIN_TEMPLATE]
            yield from refer(("models", name, "template"), model.template_file, "template or file", choices)
        yield from _lineage_problems(valid, name)
    for name, evaluation in valid.evals.items():
        yield from refer(("evals", name, "data"), evaluation.data, "dataset", names["datasets"])
        if evaluation.data in valid.datasets and valid.datasets[evaluation.data].split.test == 0:
            yield ("evals", name, "data"), f"'{evaluation.data}' has no test rows. Raise its `split.test` above 0."
        for index, scored in enumerate(evaluation.models):
            yield from refer(("evals", name, "models", index), scored, "model", names["models"])
        if not names["models"] and not evaluation.models:
            yield ("evals", name), "there is no model to score. Add one under `models:`."
        for index, metric in enumerate(evaluation.metrics):
            yield from refer(("evals", name, "metrics", index), metric, "metric", catalog.metrics)
        options = {option for metric in evaluation.metrics for option in catalog.metrics.get(metric, ())}
        for option in evaluation.options:
            yield from refer(("evals", name, "options", option), option, "option of these metrics called", options)
        if evaluation.resources and evaluation.resources.gpu > 1:
            yield ("evals", name, "resources", "gpu"), "an evaluation uses one card. Set 1 or 0."
    for name, release in valid.releases.items():
        yield from refer(("releases", name, "model"), release.model, "model", names["models"])


def _keys(section: Any) -> dict[str, None]:
    return dict.fromkeys(section) if isinstance(section, dict) else {}


def _lineage_problems(config: Config, name: str) -> Iterator[Problem]:
    chain = [name]
    while (parent := config.models[chain[-1]].parent) is not None:
        if parent in chain:
            if parent == name == min(chain):
                cycle = " -> ".join([*chain, name])
                yield ("models", name, "parent"), f"the parents form a cycle: {cycle}. Give one of them a `base`."
            return
        if parent not in config.models:
            return
        chain.append(parent)
    model, owner = config.models[name], config.adapter_owner(name)
    if model.quantize and owner is None:
        yield ("models", name, "quantize"), "4-bit weights cannot be trained themselves. Add `lora:`."
    if model.parent and owner == name and config.adapter_owner(model.parent) and config.quantized(name):
        yield (
            ("models", name, "lora"),
            "the parent's adapter would be rounded away in 4-bit weights. Remove `lora:` to continue that adapter.",
        )
    if model.resources.strategy == "fsdp" and config.quantized(name):
        yield ("models", name, "resources", "strategy"), "FSDP cannot shard these 4-bit weights. Use ddp."
