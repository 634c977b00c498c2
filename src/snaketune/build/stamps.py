"""stamp.json: the key that a result was made for, what stood behind that key, and the hash of each file."""

from contextlib import suppress
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from snaketune.build import option_order
from snaketune.build.graph import VERSIONS
from snaketune.build.keys import Identity
from snaketune.errors import UserError
from snaketune.system import hashes, imports
from snaketune.system.files import STATE, files_under, flush, read_json, write_json

NAME = "stamp.json"
FORMAT = 1
SUPPLEMENTS = STATE / "supplements"
"""For stamps that lack `watched` and `nameless`: what those were when the stamp was first found current."""
LIBRARIES = ("snaketune", "torch", "transformers", "trl", "peft", "bitsandbytes", "tokenizers")

Stamp = dict[str, Any]


def write(folder: Path, kind: str, identity: Identity, imported: dict[str, str] | None = None) -> None:
    """It holds no time and no host, so that the same work gives the same bytes."""
    files = {path.relative_to(folder).as_posix(): hashes.of_file(path, ours=True) for path in files_under(folder)}
    stamp = {
        "format": FORMAT,
        "version": VERSIONS[kind],
        "key": identity.key,
        "settings": identity.settings,
        "inputs": identity.inputs,
        "earlier": identity.earlier,
        "watched": identity.watched,
        "nameless": identity.content_key,
        "order": option_order.order_of(identity.settings),
        "imported": imported or {},
        **({"graders": identity.graders} if identity.graders else {}),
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
    if not stamp.keys() >= {"version", "key", "settings", "inputs", "earlier", "files"}:
        return None
    if "order" not in stamp and _noted_order(stamp).exists():
        stamp["order"] = read_json(_noted_order(stamp))
    supplement = SUPPLEMENTS / f"{stamp['key']}.json"
    if "watched" not in stamp and supplement.exists():
        stamp |= read_json(supplement)
    if stamp.get("nameless") and (renewed := SUPPLEMENTS / f"{stamp['key']}-nameless.json").exists():
        stamp["nameless"] = read_json(renewed).get(stamp["nameless"], stamp["nameless"])
    return stamp


def _noted_order(stamp: Stamp) -> Path:
    """Return the supplement for a stamp that lacks `order`."""
    return SUPPLEMENTS / f"{stamp['key']}.order.json"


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


def is_of(stamp: Stamp, identity: Identity) -> bool:
    """Whether it stands for this very work, under whatever names that was done."""
    if identity.former_content_key and stamp.get("nameless") == identity.former_content_key:
        with suppress(OSError):
            write_json(
                SUPPLEMENTS / f"{stamp['key']}-nameless.json", {identity.former_content_key: identity.content_key}
            )
    elif stamp["key"] != identity.key and stamp.get("nameless") != (identity.content_key or "none"):
        return False
    if stamp["version"] < identity.least_version:
        return False
    if "watched" not in stamp and (identity.watched or identity.content_key):
        with suppress(OSError):
            write_json(
                SUPPLEMENTS / f"{stamp['key']}.json", {"watched": identity.watched, "nameless": identity.content_key}
            )
    if "order" not in stamp and (order := option_order.order_of(identity.settings)):
        with suppress(OSError):
            write_json(_noted_order(stamp), order)
    if option_order.changed(stamp.get("order"), identity.settings):
        return False
    sides = stamp.get("watched", identity.watched), identity.watched
    then, now = (
        {k: v for k, v in side.items() if stamp["version"] >= identity.watched_since.get(k, 0)} for side in sides
    )
    return then == now and not imports.changed(stamp.get("imported", {}))


def mended_graders(stamp: Stamp, identity: Identity) -> list[str]:
    """Names the graders that have been mended since they shaped this result."""
    used = stamp.get("graders") or dict.fromkeys(identity.graders, 1)
    return [name for name, version in identity.graders.items() if used.get(name, version) < version]


def serving(folder: Path, identity: Identity) -> Stamp | None:
    """The folder's stamp, if it holds the whole result of this work."""
    stamp = None if identity.unknown else read(folder)
    return stamp if stamp and is_of(stamp, identity) and not damage(folder, stamp) else None


def current(folder: Path, identity: Identity) -> Stamp | None:
    """The same, if its labels are right too, so that nothing is left to do."""
    stamp = serving(folder, identity)
    return stamp if stamp and not mislabelled(folder, identity) else None


def mislabelled(folder: Path, identity: Identity) -> dict[str, Any]:
    """The files whose labels are out of date, each as it should be."""
    found = {name: read_json(folder / name) for name in identity.labels if (folder / name).exists()}
    return {name: right for name, now in found.items() if (right := now | identity.labels[name]) != now}


def relabel(folder: Path, identity: Identity) -> None:
    """`as_made` keeps the files' first hashes, so that later stages stay current."""
    stamp = read_json(folder / NAME)
    for name, content in mislabelled(folder, identity).items():
        stamp.setdefault("as_made", {}).setdefault(name, stamp["files"][name])
        write_json(folder / name, content)
        stamp["files"][name] = hashes.of_file(folder / name, ours=True)
        write_json(folder / NAME, stamp)
