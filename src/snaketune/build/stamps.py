"""stamp.json: the key that a result was made under, what stood behind that key, and the hash of each file."""

from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from snaketune.build import image_files
from snaketune.build.keys import Identity, Keys
from snaketune.errors import UserError
from snaketune.system import hashes
from snaketune.system.files import RESULTS, files_under, flush, read_json, write_json

NAME = "stamp.json"
FORMAT = 2
IN_EVERY_FORMAT = {"version", "key", "settings", "inputs", "earlier", "files"}
LIBRARIES = ("snaketune", "torch", "transformers", "trl", "peft", "bitsandbytes", "tokenizers")

Stamp = dict[str, Any]


def write(
    folder: Path,
    version: int,
    identity: Identity,
    imported: dict[str, str] | None = None,
    images: dict[str, str] | None = None,
) -> None:
    """Stamp a finished result. A stamp holds no time and no host, so that the same work gives the same bytes.

    `version` is its kind's, and `imported` has the hashes of the modules that the user's code loaded as it ran.
    `images` has those of the files that its rows named.
    """
    files = {path.relative_to(folder).as_posix(): hashes.of_file(path, ours=True) for path in files_under(folder)}
    stamp = {
        "format": FORMAT,
        "version": version,
        "key": identity.key,
        "settings": identity.settings,
        "inputs": identity.inputs,
        "earlier": identity.earlier,
        "imported": imported or {},
        **({"image_files": images} if images else {}),
        "graders": identity.graders,
        "files": files,
        "libraries": {name: next((each.version for each in distributions(name=name)), None) for name in LIBRARIES},
    }
    write_json(folder / NAME, stamp)
    flush(folder)


def read(folder: Path) -> Stamp | None:
    """Return a result's stamp as it is stored, or None if that is missing or damaged.

    To compare it with a stage, take `store.stamp_for`, which gives it in today's format.
    """
    try:
        stamp = read_json(folder / NAME)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    if not isinstance(stamp, dict) or not isinstance(stamp.get("format"), int):
        return None
    if stamp["format"] > FORMAT:
        raise UserError(f"{folder / NAME}: written by a newer snaketune (format {stamp['format']}). Upgrade snaketune.")
    return stamp if stamp.keys() >= IN_EVERY_FORMAT else None


def damage(folder: Path, stamp: Stamp) -> str | None:
    """Say what is wrong with the files that the stamp lists. Others in the folder are the user's own."""
    for name, digest in stamp["files"].items():
        if not (folder / name).is_file():
            return f"{name} is missing"
        if hashes.of_file(folder / name, ours=True) != digest:
            return f"{name} was altered"
    return None


def changed_images(stamp: Stamp, identity: Identity) -> dict[str, str]:
    """Return the image files that differ from those which the result was made of, with their hashes."""
    return image_files.changed(stamp.get("image_files", {}), identity.sources)


def whole(folder: Path) -> Stamp | None:
    """Return a result's stamp, if none of its files is damaged."""
    stamp = read(folder)
    return stamp if stamp and not damage(folder, stamp) else None


def is_in_place(keys: Keys, stage: str) -> bool:
    """Return whether an earlier stage's result can be read under results/. One that is about to return cannot."""
    return bool(stamp := keys.stamps(stage)) and read(RESULTS / stage) == stamp


def mislabelled(folder: Path, identity: Identity) -> dict[str, Any]:
    """Return the files whose labels are out of date, each as it should be."""
    found = {name: read_json(folder / name) for name in identity.labels if (folder / name).exists()}
    return {name: right for name, now in found.items() if (right := now | identity.labels[name]) != now}


def relabel(folder: Path, identity: Identity) -> None:
    """Rewrite the labels that are out of date. `as_made` keeps their first hashes, so later stages stay current."""
    stamp = read_json(folder / NAME)
    for name, content in mislabelled(folder, identity).items():
        stamp.setdefault("as_made", {}).setdefault(name, stamp["files"][name])
        write_json(folder / name, content)
        stamp["files"][name] = hashes.of_file(folder / name, ours=True)
        write_json(folder / NAME, stamp)
