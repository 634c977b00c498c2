"""Decides what becomes of the keys of a row that no reader took: they are named, or the row is refused.

Every reader of a message, part, call or schema ends with `settle`. A key is refused where going on would train
something else than the row says. Any other is handed to whoever is `listening`, to be named once for all rows.
"""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from snaketune.data.unread import Keys, plain
from snaketune.errors import BadRow

MEDIA = re.compile(r"(input)?(image|img|picture|photo|audio|video)s?(url|uri|path|file|filename|bytes|data|base64)?s?")
ATTACHED = ("attachments", "inlinedata", "filedata", "pixelvalues")
SWITCH = re.compile(r"(?<![a-z])(loss|train|mask|weight|learn|skip|ignore|exclude|label(?!s))")
ONLY_TEXT = "only text is trained here, not images, audio or files"
IGNORE = "if it does not matter, list it in the dataset's `ignore:`"


class Listener(NamedTuple):
    ignored: frozenset[str]
    paths: list[str]


_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def listening(ignored: Collection[str] = ()) -> Iterator[list[str]]:
    """Yield a list that gains the path of each key that is left unread. `ignored` are the user's harmless names."""
    paths: list[str] = []
    token = _listener.set(Listener(frozenset(map(plain, ignored)), paths))
    try:
        yield paths
    finally:
        _listener.reset(token)


def is_media(name: str) -> bool:
    return plain(name) in ATTACHED or MEDIA.fullmatch(plain(name)) is not None


def settle(keys: Keys, lacks: str = "", in_reply: bool = False) -> dict[str, Any]:
    """Refuse or report what is left of an object, and return it by path.

    `lacks` names what the reader looked for and did not find, such as a call's arguments: a leftover probably holds
    it. In a reply, a leftover that is spelt like a switch probably says whether the reply is trained.
    """
    if not (left := keys.unread()):
        return left
    listener = _listener.get() or Listener(frozenset(), [])
    for path, value in left.items():
        name = path.rpartition(".")[2]
        if plain(name) in listener.ignored:
            continue
        if is_media(name):
            raise BadRow(ONLY_TEXT, path, IGNORE)
        if lacks:
            raise BadRow(f"an unknown key stands in place of `{lacks}`", path, f"rename it; {IGNORE}")
        if in_reply and not isinstance(value, str) and SWITCH.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()):
            raise BadRow("an unknown key may say what is trained", path, f"use `weight`, 0 or 1; {IGNORE}")
        listener.paths.append(path)
    return left


def take_cache_marks(keys: Keys) -> None:
    """Take the marks for a provider's prompt cache, which change no text."""
    for name in ("cache_control", "cachePoint", "prompt_cache_breakpoint"):
        if isinstance(keys.peek(name), dict):
            keys.child(name, harmless=("type", "ttl", "scope", "mode"))
