"""Says which model an endpoint is. A server is known by its `id`, or else by its address.

Stored keys and cached replies may know an endpoint by `model` and `options` alone. So the first server that a workspace
sees for those keeps that short identity, and each later one adds a tag. A new `id` takes the tag of its address, and so
keeps what was asked there. The tags stand in snaketune.lock, for other machines. A copy lies beside the cache of
replies, where a `git checkout` cannot lose it.
"""

from contextlib import suppress
from typing import Any

from snaketune.config import Config, lockfile
from snaketune.config.endpoints import Endpoint
from snaketune.errors import UserError
from snaketune.system import hashes
from snaketune.system.files import REPLIES, STATE, read_json, write_json

SECTION, COPY, FIRST = "endpoints", STATE / "endpoints.json", "first"


def identity(endpoint: Endpoint) -> dict[str, Any]:
    """Return what stages' keys and the cache of replies know an endpoint by."""
    return endpoint.identity | ({"server": later} if (later := tag(endpoint)) else {})


def tag(endpoint: Endpoint) -> str:
    """Return what tells a server from the first one of its `model` and `options`; "" for that one."""
    known, name = _known(endpoint), _name(endpoint)
    if name in known or not known:
        return known.get(name, FIRST).removeprefix(FIRST)
    of_address = known.get(_name(endpoint, by_address=True))
    is_taken = any(each.startswith(f"{_family(endpoint)} id ") and known[each] == of_address for each in known)
    return of_address.removeprefix(FIRST) if of_address and not is_taken else hashes.of_value(name)[:12]


def register(config: Config) -> None:
    """Record the tag of each of the config's endpoints."""
    endpoints = {name: model.endpoint for name, model in config.models.items() if model.endpoint}
    for name, endpoint in endpoints.items():
        if not _known(endpoint):
            _require_one_owner(name, endpoints)
        entries = _known(endpoint) | {_name(endpoint): tag(endpoint) or FIRST}
        with suppress(OSError):  # nothing can be asked or built in a workspace that cannot be written
            if entries.keys() - lockfile.read(SECTION).keys():
                lockfile.update(SECTION, entries)  # at once: without its first server, the lock would overrule the copy
            others = {each: value for each, value in _copy().items() if not each.startswith(f"{_family(endpoint)} ")}
            if others | entries != _copy():
                write_json(COPY, others | entries)


def _require_one_owner(name: str, endpoints: dict[str, Endpoint]) -> None:
    own = endpoints[name]
    elsewhere = {other: each for other, each in endpoints.items() if each.url != own.url and _name(each) != _name(own)}
    rivals = [other for other, each in elsewhere.items() if each.identity == own.identity]
    if rivals and (REPLIES / hashes.of_value(own.identity)[:32]).exists():
        raise UserError(
            f"models.{name}.endpoint: the cached replies of '{own.model}' do not say whether this server gave them, or "
            f"that of '{rivals[0]}'. Run `snaketune check` once with only the one that did, then add the other again."
        )


def _known(endpoint: Endpoint) -> dict[str, str]:
    """Return the tags of the servers that share the endpoint's `model` and `options`. The lock overrules its copy."""
    start, sources = f"{_family(endpoint)} ", (lockfile.read(SECTION), _copy())
    locked, copied = ({name: value for name, value in each.items() if name.startswith(start)} for each in sources)
    agree = not locked or any(value == FIRST == copied.get(name) for name, value in locked.items())
    return copied | locked if agree else locked


def _copy() -> dict[str, str]:
    return read_json(COPY) if COPY.exists() else {}


def _family(endpoint: Endpoint) -> str:
    return f"{endpoint.model} {hashes.of_value(endpoint.identity)[:8]}"


def _name(endpoint: Endpoint, by_address: bool = False) -> str:
    """Return a server's line in the lock. An address may be private, so it is hashed."""
    server = f"id {endpoint.id}" if endpoint.id and not by_address else f"url {hashes.of_value(endpoint.url)[:12]}"
    return f"{_family(endpoint)} {server}"
