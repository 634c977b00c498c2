"""Models, and checkpoints, from when a setting that was left out had TRL's default and was not chosen.

They are stored under the key that the config would have today with TRL's values written out. A model that today's
release trains with those values has that key too, so only one of an earlier version stands in for a chosen one.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

from snaketune.build.keys import Identity
from snaketune.build.migrations import format_1
from snaketune.build.stamps import Stamp
from snaketune.config.training import CHOSEN
from snaketune.system.files import discard, read_json

CHOSEN_SINCE = 2
"""The first version of models with chosen settings."""
ROWS_PER_STEP = 8
PLACES = (("train", "learning_rate"), ("train", "warmup_steps"), ("lora", "lora_alpha"))


def former(identity: Identity) -> Identity | None:
    """Return the identity of the same work with TRL's values. None if nothing in it is chosen."""
    if (settings := _written_out(identity.settings)) == identity.settings:
        return None
    content = identity.content and [_written_out(identity.content[0]), *identity.content[1:]]
    return replace(identity, settings=settings, content=content)


def stands_in(stamp: Stamp, identity: Identity) -> bool:
    """Return whether a stored model is to be judged as if TRL's values had been chosen for it."""
    return stamp["version"] < CHOSEN_SINCE and former(identity) is not None


def keys_for(identity: Identity) -> list[str]:
    """List each key that this work may be stored under, in any format, today's first."""
    return format_1.keys_for(identity) + (format_1.keys_for(earlier) if (earlier := former(identity)) else [])


def upgraded(stamp: Stamp, identity: Identity) -> Stamp:
    """Return a stamp of any release as today's would have written it."""
    if stamp["version"] >= CHOSEN_SINCE or not (earlier := former(identity)):
        return format_1.upgraded(stamp, identity)
    stamp = format_1.upgraded(stamp, earlier)
    settings, now = dict(stamp["settings"]), identity.settings
    for section, name in _chosen(now):
        if section in settings:
            settings[section] = {name: CHOSEN} | settings[section]
    if (settings.get("rows_per_step"), now["rows_per_step"]) == (ROWS_PER_STEP, CHOSEN):
        settings["rows_per_step"] = CHOSEN
    return stamp | {"settings": settings, "key": identity.key if stamp["key"] == earlier.key else ""}


def upgrade_work(parent: Path, identity: Identity) -> None:
    """Give today's key to an earlier release's checkpoints of this work. They list nothing as chosen, and go on so."""
    if not (earlier := former(identity)):
        format_1.upgrade_work(parent, identity)
        return
    format_1.upgrade_work(parent, earlier)
    old, new = parent / earlier.key, parent / identity.key
    is_earlier = any("chosen" not in read_json(listing) for listing in old.glob("checkpoint-*/checkpoint.json"))
    if is_earlier and not any(new.glob("checkpoint-*")):
        discard(new)
        old.rename(new)


def as_trained(result: Path, version: int, identity: Identity) -> tuple[int, Identity]:
    """Give the version and identity for a new result's stamp. A run from such a checkpoint is that release's model."""
    if (earlier := former(identity)) and not read_json(result / "training.json")["chosen"]:
        return CHOSEN_SINCE - 1, earlier
    return version, identity


def _chosen(settings: dict[str, Any]) -> list[tuple[str, str]]:
    sections = {section: values for section, values in settings.items() if isinstance(values, dict)}
    return [(section, name) for section, name in PLACES if sections.get(section, {}).get(name) == CHOSEN]


def _written_out(settings: dict[str, Any]) -> dict[str, Any]:
    found = dict(settings)
    for section, name in _chosen(settings):
        found[section] = {key: value for key, value in found[section].items() if key != name}
    return found | ({"rows_per_step": ROWS_PER_STEP} if settings.get("rows_per_step") == CHOSEN else {})
