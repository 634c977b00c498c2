"""Keeps snaketune.splits/ complete: a record for each dataset that an earlier release has split."""

from pathlib import Path

from filelock import FileLock

from snaketune.build import stamps
from snaketune.config import lockfile
from snaketune.errors import UserError
from snaketune.system.files import RESULTS, STATE, write_json
from snaketune.terminal import say

FOLDER = Path("snaketune.splits")
SECTION = "splits"
"""Of snaketune.lock. It lists the files, so that one which was never committed is missed."""
BY_INPUT_SINCE = 4
"""The version of the datasets kind."""


def save() -> None:
    """Record each earlier release's result that is in place and has no record yet."""
    STATE.mkdir(exist_ok=True)
    with FileLock(STATE / "splits.lock"):  # so no result is replaced while another job reads it
        for folder in sorted(RESULTS.glob("datasets/[!.]*")):
            if not (stamp := stamps.read(folder)) or stamp["version"] >= BY_INPUT_SINCE:
                continue
            settings, key, listed = stamp["settings"], stamp["key"], lockfile.read(SECTION)
            split, file = settings.get("split", {}), FOLDER / listed.get(key, f"{folder.name}-{key[:8]}.json")
            if "seed" not in split or "group_by" in split or "environment" in settings:  # these sides are as they were
                continue
            if not file.exists() and not stamps.damage(folder, stamp):
                from snaketune.data.splits import recorded_splits

                if found := recorded_splits.describe(folder, settings):
                    number = len(listed.keys() - {key})
                    write_json(file, {"format": 1, "number": number} | found)
                    say(f"recorded the split of datasets/{folder.name} in {file}. Commit it with {lockfile.RECORD}.")
            if file.exists():
                lockfile.write(SECTION, key, file.name)


def files() -> list[Path]:
    """List the records, after making those that are lacking."""
    save()
    listed = [FOLDER / name for name in lockfile.read(SECTION).values()]
    if lost := next((file for file in listed if not file.exists()), None):
        raise UserError(
            f"{lost}: is missing, and without it test rows would move. Commit it where it was written, and pull. "
            f"To split those rows anew, delete its line in {lockfile.RECORD}."
        )
    return sorted(FOLDER.glob("*.json"))
