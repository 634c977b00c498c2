"""The config: one schema, read with the file and line of every mistake."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from snaketune.config.document import Document, Problem
from snaketune.config.expansion import expand
from snaketune.config.own_results import paths_into_results
from snaketune.config.references import Catalog, dangling
from snaketune.config.schema import Config
from snaketune.config.section import problems_of
from snaketune.config.spelling import plain
from snaketune.errors import UserError

__all__ = ["DEFAULT_CONFIG", "Catalog", "Config", "load"]

DEFAULT_CONFIG = Path("config/config.yaml")


def load(paths: Sequence[Path], catalog: Catalog, overrides: dict[str, Any] | None = None) -> tuple[Config, Document]:
    """Read and check a config. The error lists every problem at once."""
    document = Document()
    for path in paths:
        document.read(path)
    document.override(overrides or {})
    problems = expand(document)
    try:
        config = Config.model_validate(document.values)
    except ValidationError as error:
        problems += problems_of(error)
        config = Config.model_validate(_without(document.values, problems))
    explained = {key for key, _ in problems}
    problems += [problem for problem in dangling(document.values, config, catalog) if problem[0] not in explained]
    problems += paths_into_results(config)
    if problems:
        raise UserError("\n".join(map(document.describe, problems)) + document.slips())
    document.values = plain(document.values)
    return config, document


def _without(values: dict[str, Any], problems: list[Problem]) -> dict[str, Any]:
    """Keep the entries that have no problem, so that their references can still be checked."""
    faulty = {key[:2] for key, _ in problems}
    return {
        section: {name: entry for name, entry in entries.items() if (section, name) not in faulty}
        for section, entries in values.items()
        if isinstance(entries, dict) and (section,) not in faulty
    }
