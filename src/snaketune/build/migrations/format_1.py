"""Stamps, keys and work folders of format 1.

Its key hashed names and paths, and left out what was found to matter later. That stood beside the key in the stamp:

    nameless   a second hash, with contents in place of names. Either hash would do
    watched    the files that an option names by a pattern, and whether leaks are kept
    order      the order of mappings in options

The older a stamp, the more of those it lacks. It takes the values that it is first found current with, as its release
would have kept it current with any, and they are noted so that the next change shows.
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snaketune.build import option_order, stamps
from snaketune.build.keys import PATTERN, Identity
from snaketune.build.stamps import Stamp
from snaketune.system import hashes
from snaketune.system.files import STATE, discard, read_json, write_json

NOTES = STATE / "migrated"
SUPPLEMENTS = STATE / "supplements"
"""Where earlier releases kept such notes. It is only read."""
BESIDE_THE_KEY = ("nameless", "watched", "order")
KEEPS_LEAKS, KEEPS_LEAKS_SINCE = "split.drop_leaks", 4
"""An entry of `watched`, and the first version of datasets and evals whose results depend on it."""
WORK_FORMAT = "format.json"
"""Marks a work folder that is named by today's key."""


@dataclass(frozen=True)
class FormerIdentity:
    """How format 1 knew a stage."""

    key: str
    nameless: str
    without_judges: str
    """`nameless` as it was before it held the models of judges."""
    watched: dict[str, str]
    order: option_order.Order


def keys_for(identity: Identity) -> list[str]:
    """List each key that this work may be stored under, today's first."""
    former = former_identity(identity)
    return list(dict.fromkeys(filter(None, (identity.key, former.key, former.nameless, former.without_judges))))


def keys_of(stamp: Stamp) -> set[str]:
    """Return the keys that a stored result is found by."""
    nameless = _beside_the_key(stamp).get("nameless") if stamp["format"] == 1 else None
    return {stamp["key"], nameless} if nameless else {stamp["key"]}


def upgraded(stamp: Stamp, identity: Identity) -> Stamp:
    """Return a stamp in today's format. One of format 1 gets the identity's key if it is of that work, else none."""
    if stamp["format"] == stamps.FORMAT:
        return stamp
    beside = _beside_the_key(stamp)
    is_same_work = not identity.unknown and _is_same_work(stamp, beside, former_identity(identity))
    patterns = {name: digest for name, digest in identity.inputs.items() if name.startswith(PATTERN)}
    if "watched" in beside:
        patterns = {PATTERN + text: digest for text, digest in beside["watched"].items() if text != KEEPS_LEAKS}
    return {name: value for name, value in stamp.items() if name not in BESIDE_THE_KEY} | {
        "format": stamps.FORMAT,
        "key": identity.key if is_same_work else "",
        "settings": _with_leaks(stamp["settings"]) if KEEPS_LEAKS in beside.get("watched", ()) else stamp["settings"],
        "inputs": stamp["inputs"] | patterns,
        "imported": stamp.get("imported", {}),
        "graders": stamp.get("graders") or dict.fromkeys(identity.graders, 1),
    }


def upgrade_work(parent: Path, identity: Identity) -> None:
    """Give today's key to the folder in `parent` that holds checkpoints of this work. It needs the stage's lock."""
    former = former_identity(identity)
    old, new = parent / former.key, parent / identity.key
    if old.exists() and not (old / WORK_FORMAT).exists():
        is_same_work = _read(old / "watched.json", former.watched) == former.watched
        is_same_work &= not option_order.changed(_read(old / "order.json", former.order), former.order)
        if old == new and not is_same_work:
            discard(old)
        elif old != new and is_same_work and not (new / WORK_FORMAT).exists():
            discard(new)  # what a look into DVC's cache has left
            old.rename(new)


def mark_work(folder: Path) -> None:
    """Say that a work folder is named by today's key, which may be format 1's key of other work."""
    write_json(folder / WORK_FORMAT, {"format": stamps.FORMAT})


def former_identity(identity: Identity) -> FormerIdentity:
    """Compute what format 1 would have stored for this work."""
    settings, inputs = _without_leaks(identity.settings), _without_patterns(identity.inputs)
    watched = {name.removeprefix(PATTERN): digest for name, digest in identity.inputs.items() if name not in inputs}
    if settings != identity.settings:
        watched[KEEPS_LEAKS] = "false"
    key = hashes.of_value([settings, inputs, identity.earlier])[:32]
    return FormerIdentity(key, *_nameless(identity), watched, option_order.order_of(settings))


def _nameless(identity: Identity) -> tuple[str, str]:
    """Return `nameless`, and what it was before it held the models of judges."""
    if not identity.content:
        return "", ""
    settings, inputs, *rest = identity.content
    settings, inputs = _without_leaks(settings), _without_patterns(inputs) if isinstance(inputs, dict) else inputs
    if "rewards" not in settings:
        return hashes.of_value([settings, inputs, *rest]), ""
    (earlier, judges), in_order = rest, identity.settings.get("rewards", {}).items()
    rewards = [[identity.earlier.get(f"the reward model {name}", name), use] for name, use in in_order]
    work = [settings | {"rewards": rewards}, inputs, earlier]
    if not judges:
        return hashes.of_value(work), ""
    # Results from then belong to the first server that the workspace has seen, which has no tag.
    is_another_server = any("server" in identity.endpoints.get(part, ()) for part in judges)
    return hashes.of_value([*work, list(judges.values())]), "" if is_another_server else hashes.of_value(work)


def _is_same_work(stamp: Stamp, beside: dict[str, Any], former: FormerIdentity) -> bool:
    """Judge a stamp by format 1's rules, and note what it lacks."""
    noted = dict(beside)
    if former.without_judges and beside.get("nameless") == former.without_judges:
        noted["nameless"] = former.nameless
    if stamp["key"] != former.key and not (former.nameless and noted.get("nameless") == former.nameless):
        return False
    if "watched" not in noted and (former.watched or former.nameless):
        noted |= {"watched": former.watched, "nameless": former.nameless}
    if "order" not in noted and former.order:
        noted["order"] = former.order
    if noted != beside:
        with suppress(OSError):  # nothing can be changed or built in a workspace that cannot be written
            write_json(_note_on(stamp), noted)
    then, now = dict(noted.get("watched", {})), dict(former.watched)
    if stamp["version"] < KEEPS_LEAKS_SINCE:
        then[KEEPS_LEAKS] = now[KEEPS_LEAKS] = "either"
    return then == now and not option_order.changed(noted.get("order", {}), former.order)


def _beside_the_key(stamp: Stamp) -> dict[str, Any]:
    """Return those of `nameless`, `watched` and `order` that a stamp has, or that were noted for it."""
    if noted := _read(_note_on(stamp), {}):
        return noted
    found = _read(SUPPLEMENTS / f"{stamp['key']}.json", {})
    if order := _read(SUPPLEMENTS / f"{stamp['key']}.order.json", {}):
        found["order"] = order
    found |= {name: stamp[name] for name in BESIDE_THE_KEY if name in stamp}
    if renewed := _read(SUPPLEMENTS / f"{stamp['key']}-nameless.json", {}).get(found.get("nameless", "")):
        found["nameless"] = renewed
    return found


def _note_on(stamp: Stamp) -> Path:
    """Return where a stamp's note lies. Two results may have one key, and differ in what stands beside it."""
    return NOTES / f"{stamp['key']}-{hashes.of_value([stamp.get(name) for name in BESIDE_THE_KEY])[:8]}.json"


def _read(file: Path, default: dict[str, Any]) -> dict[str, Any]:
    """Return a note. One that a power cut has left empty counts as never made."""
    try:
        return read_json(file)
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return default


def _without_patterns(inputs: dict[str, str]) -> dict[str, str]:
    return {name: digest for name, digest in inputs.items() if not name.startswith(PATTERN)}


def _without_leaks(settings: dict[str, Any]) -> dict[str, Any]:
    """Return a dataset's or an eval's settings without the one which says that leaks are kept."""
    if isinstance(split := settings.get("split"), dict) and split.get("drop_leaks") is False:
        return settings | {"split": {name: value for name, value in split.items() if name != "drop_leaks"}}
    return {name: value for name, value in settings.items() if name != "drop_leaks"}


def _with_leaks(settings: dict[str, Any]) -> dict[str, Any]:
    if isinstance(split := settings.get("split"), dict):
        return settings | {"split": split | {"drop_leaks": False}}
    return settings | {"drop_leaks": False}
