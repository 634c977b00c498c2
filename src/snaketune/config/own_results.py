"""Refuses a path into a result that this config makes. The run could replace it before, or after, it is read."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from snaketune.config.document import Key, Problem
from snaketune.config.schema import Config
from snaketune.system.files import RESULTS


def paths_into_results(config: Config) -> Iterator[Problem]:
    for name, model in config.models.items():
        if model.base and (stage := _maker(config, model.base)):
            yield from _of_base(config, name, model.base, stage)
    for key, text in _other_paths(config):
        if stage := _maker(config, text):
            fix = f'Name a copy outside {RESULTS}/. A rule of your own with `input: result("{stage}")` keeps it current'
            yield key, f"lies in the result of {stage}, which a run may replace. {fix}."


def _of_base(config: Config, name: str, base: str, stage: str) -> Iterator[Problem]:
    """Refuse a `base` in a result. An eval's model or a gate's rival that is given by its path is one too."""
    section, _, maker = stage.partition("/")
    source = config.releases[maker].model[0] if section == "releases" else maker
    kept = f"kept/{maker.partition('/')[0]}"
    copy = f"copy it, as by `mkdir -p kept && cp -r {base} {kept}`, and name {kept}"
    uses: list[tuple[Key, str]] = [
        (("releases", release, "require", index, "against"), f"against: {source}")
        for release, spec in config.releases.items()
        for index, gate in enumerate(spec.require)
        if gate.against == name
    ]
    uses += [(("evals", e, "models"), f"models: {source}") for e, spec in config.evals.items() if name in spec.models]
    for key, instead in (not config.models[name].data and uses) or [(("models", name, "base"), f"parent: {source}")]:
        if key[:2] == (section, maker):
            fix = "For the last version that passed, write `against: previous`. " * (key[-1] == "against")
            yield key, f"is this entry's own result, which it would replace. {fix}To go by today's version, {copy}."
        else:
            fix = f"To follow that model, write `{instead}`. To keep today's weights, {copy}"
            yield key, f"is the result of {stage}, which a run may replace. {fix}."


def _maker(config: Config, text: str) -> str:
    """Return the stage in whose result a path or glob lies, however it is spelt, or the empty text."""
    if len(text) > 4096 or "\0" in text or not ("/" in text or os.path.islink(text)):  # noqa: PTH114
        return ""
    path, results = (Path(os.path.realpath(os.path.expanduser(each))) for each in (text, RESULTS))  # noqa: PTH111
    if not path.is_relative_to(results):
        return ""
    section, name, model, *_ = (*path.relative_to(results).parts, "", "", "")
    if section == "evals" and name in config.evals:
        scored = config.models_of(name)
        return f"evals/{name}/{model if model in scored else scored[0]}" if scored else ""
    made = config.datasets if section == "datasets" else config.releases if section == "releases" else ()
    trained = section == "models" and name in config.models and config.models[name].data
    return f"{section}/{name}" if trained or name in made else ""


def _other_paths(config: Config) -> Iterator[tuple[Key, str]]:
    for section in ("datasets", "models", "evals"):
        for name, entry in getattr(config, section).items():
            yield from _texts((section, name), entry.model_dump(exclude_defaults=True, exclude={"endpoint"}), False)


def _texts(key: Key, value: Any, names_files: bool) -> Iterator[tuple[Key, str]]:
    if isinstance(value, dict | list):
        for part, item in value.items() if isinstance(value, dict) else enumerate(value):
            named = part in ("source", "options", "system", "tools", "template", "schema")
            yield from _texts(key if key[-1] == "source" else (*key, part), item, names_files or named)
    elif names_files and isinstance(value, str):
        yield key, value
