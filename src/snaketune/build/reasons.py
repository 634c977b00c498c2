"""Says in words how a stage differs from the one that made its result."""

from typing import Any

from snaketune.build import option_order
from snaketune.build.keys import Identity
from snaketune.build.stamps import Stamp, changed_images
from snaketune.config import training
from snaketune.config.methods import DEFAULT_METHOD
from snaketune.config.spelling import spell
from snaketune.system import imports

SHOWN = 3


def differences(stamp: Stamp, now: Identity) -> list[str]:
    """List each setting, file and earlier result in which a stage differs from a stamp of today's format."""
    before, after = flat(stamp["settings"]), flat(now.settings)
    found = [
        f"{name} {_value(name, before)} -> {_value(name, after)}"
        for name in sorted(before.keys() | after.keys())
        if before.get(name, ...) != after.get(name, ...)
    ]
    reordered = option_order.changed(option_order.order_of(stamp["settings"]), option_order.order_of(now.settings))
    found += [f"the order of {place} changed" for place in reordered]
    before, after = stamp["inputs"], now.inputs
    files = [
        f"{name} {'is new' if name not in before else 'changed' if name in after else 'is not used'}"
        for name in sorted(before.keys() | after.keys())
        if before.get(name) != after.get(name)
    ]
    files += [f"{name} changed" for name in imports.changed(stamp["imported"]) if name not in after]
    files += [f"{name} changed" for name in changed_images(stamp, now) if name not in after]
    found += files[:SHOWN] + ([f"{len(files) - SHOWN:,} more files differ"] if len(files) > SHOWN else [])
    parts = [part for part, digest in now.earlier.items() if stamp["earlier"].get(part) != digest]
    return found + [f"{part} changed" for part in parts[:SHOWN]]


def flat(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested settings under dotted names, such as `train.learning_rate`."""
    found: dict[str, Any] = {}
    for name, value in settings.items():
        if isinstance(value, dict) and (value or name in ("train", "split")):
            found |= flat(value, f"{prefix}{name}.")
        else:
            found[prefix + name] = value
    return found


def _value(name: str, settings: dict[str, Any]) -> str:
    if name in settings:
        return spell(settings[name])
    method = settings.get("method", DEFAULT_METHOD)
    default = training.default(name[6:], method) if name.startswith("train.") else None
    return "default" if default is None else spell(default)
