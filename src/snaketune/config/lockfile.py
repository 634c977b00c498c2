"""snaketune.lock, which git tracks: Hub commits, adapters' bases, models' keys, endpoints' tags, releases' versions."""

import json
import subprocess
from pathlib import Path
from typing import Any

from filelock import FileLock

from snaketune.errors import UserError
from snaketune.system.files import STATE, read_json, write_json

RECORD = Path("snaketune.lock")


def _sections() -> dict[str, Any]:
    try:
        return read_json(RECORD) if RECORD.exists() else {}
    except ValueError as error:
        raise UserError(f"{RECORD}: not valid JSON ({error}). Finish the merge, or `git checkout {RECORD}`.") from None


def read(section: str) -> dict[str, str]:
    return _sections().get(section, {})


def committed(section: str) -> dict[str, str]:
    """Read a section as git's last commit has it."""
    try:
        shown = subprocess.run(["git", "show", f"HEAD:./{RECORD}"], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return {}
    return json.loads(shown.stdout).get(section, {})


def write(section: str, name: str, value: str) -> None:
    update(section, {name: value})


def update(section: str, changes: dict[str, str]) -> None:
    """Set several entries of a section in one write."""
    with FileLock(STATE / "record.lock"):
        if (entries := read(section)) | changes != entries:
            write_json(RECORD, {"format": 1} | _sections() | {section: dict(sorted((entries | changes).items()))})
