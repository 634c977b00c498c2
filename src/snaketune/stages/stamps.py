"""stamp.json: the key that a result was made for, what stood behind that key, and the hash of each file."""

from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from snaketune.errors import UserError
from snaketune.stages import hashes
from snaketune.stages.files import files_under, flush, read_json, write_json
from snaketune.stages.keys import Identity

NAME = "stamp.json"
FORMAT = 1
VERSIONS = {
    "datasets": 1,
    "tokens": 1,
    "models": 1,
    "baselines": 1,
    "evals": 1,
    "cascades": 1,
    "releases": 1,
    "pushes": 1,
}
"""Raise one by hand when a stage's results change. Older results stay current, with a notice."""
LIBRARIES = ("snaketune", "torch", "transformers", "trl", "peft", "bitsandbytes", "tokenizers")

Stamp = dict[str, Any]


def write(folder: Path, kind: str, identity: Identity) -> None:
    """It holds no time and no host, so that the same work gives the same bytes."""
    files = {path.relative_to(folder).as_posix(): hashes.of_file(path, ours=True) for path in files_under(folder)}
    stamp = {
        "format": FORMAT,
        "version": VERSIONS[kind],
        "key": identity.key,
        "settings": identity.settings,
        "inputs": identity.inputs,
        "earlier": identity.earlier,
        "files": files,
        "libraries": {name: next((each.version for each in distributions(name=name)), None) for name in LIBRARIES},
    }
    write_json(folder / NAME, stamp)
    flush(folder)


def read(folder: Path) -> Stamp | None:
    try:
        stamp = read_json(folder / NAME)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    if not isinstance(stamp, dict) or not isinstance(stamp.get("format"), int):
        return None
    if stamp["format"] > FORMAT:
        raise UserError(f"{folder / NAME}: written by a newer snaketune (format {stamp['format']}). Upgrade snaketune.")
    return stamp if stamp.keys() >= {"version", "key", "settings", "inputs", "earlier", "files"} else None


def damage(folder: Path, stamp: Stamp) -> str | None:
    """What is wrong with the files that the stamp lists. Others in the folder are the user's own."""
    for name, digest in stamp["files"].items():
        if not (folder / name).is_file():
            return f"{name} is missing"
        if hashes.of_file(folder / name, ours=True) != digest:
            return f"{name} was altered"
    return None


def holds(folder: Path, key: str) -> bool:
    stamp = read(folder)
    return stamp is not None and stamp["key"] == key and not damage(folder, stamp)
