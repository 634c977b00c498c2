"""dvc.lock: which results DVC has on record."""

from pathlib import Path
from typing import Any

import yaml

from snaketune.config.document import LOADER
from snaketune.errors import UserError, first_line

FILE = Path("dvc.lock")


def in_use() -> bool:
    """Return whether the workspace lies in a DVC repository."""
    return any((folder / ".dvc").is_dir() for folder in (Path.cwd(), *Path.cwd().parents))


def stages() -> dict[str, Any]:
    """Return each recorded stage's entry, by its name in DVC."""
    return parse(FILE).get("stages") or {}


def parse(file: Path) -> dict[str, Any]:
    """Read dvc.lock or dvc.yaml. One that does not exist is empty."""
    try:
        found = yaml.load(file.read_bytes() if file.exists() else "", LOADER)
    except yaml.YAMLError as error:
        raise UserError(f"{file}: not valid YAML: {first_line(error)}. Mend it, or `git checkout {file}`.") from None
    if not isinstance(found, dict | None):
        raise UserError(f"{file}: has no `stages:`. Mend it, or `git checkout {file}`.")
    return found or {}
