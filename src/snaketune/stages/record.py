"""snaketune.lock, which git tracks: each Hub name's commit, each Hub adapter's base, each trained model's key."""

import json
import subprocess
from pathlib import Path

from snaketune.errors import UserError
from snaketune.stages.files import STATE, read_json, write_json

RECORD = Path("snaketune.lock")


def read(section: str) -> dict[str, str]:
    try:
        return read_json(RECORD).get(section, {}) if RECORD.exists() else {}
    except ValueError as error:
        raise UserError(f"{RECORD}: not valid JSON ({error}). Finish the merge, or `git checkout {RECORD}`.") from None


def committed(section: str) -> dict[str, str]:
    try:
        shown = subprocess.run(["git", "show", f"HEAD:./{RECORD}"], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        return {}
    return json.loads(shown.stdout).get(section, {})


def write(section: str, name: str, value: str) -> None:
    from filelock import FileLock

    STATE.mkdir(exist_ok=True)
    with FileLock(STATE / "record.lock"):
        sections = {each: read(each) for each in ("hub", "models", "adapters")}
        if sections[section].get(name) != value:
            sections[section] = dict(sorted((sections[section] | {name: value}).items()))
            write_json(RECORD, {"format": 1} | {each: entries for each, entries in sections.items() if entries})
