"""Decides what becomes of the keys of a row that no reader took: they are named, or the row is refused.

Every reader of a message, part, call or schema ends with `settle`. A key is refused where going on would train
something else than the row says. Any other is handed to whoever is `listening`, to be named once for all rows.
"""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from snaketune.data.tracked_keys import TrackedKeys, plain
from snaketune.errors import BadRow

MEDIA = re.compile(r"(input)?(image|img|picture|photo|audio|video)s?(url|uri|path|file|filename|bytes|data|base64)?s?")
ATTACHED = ("attachments", "inlinedata", "filedata", "pixelvalues")
SWITCH = re.compile(r"(?<![a-z])(loss|train|mask|weight|learn|skip|ignore|exclude|label(?!s))")
ONLY_TEXT = "only text is trained here, not images, audio or files"
IGNORE = "if it does not matter, list it in the dataset's `ignore:`"
BOOKKEEPING = frozenset(
    plain(name)
    for names in (
        "id type name tool function tool_id request_id created created_at timestamp format",
        "model model_name model_provider system_fingerprint service_tier inference_geo traffic_type",
        "usage token_usage modality prompt_tokens_details candidates_tokens_details cache_tokens_details",
        "finish_reason stop_reason done_reason stop_sequence status safety_ratings category probability",
        "logprobs top_logprobs token signature thought_signature google",
        "url_citation url title file_id filename container_id cited_text document_title encrypted_index",
    )
    for name in names.split()
)
"""What providers write inside a message's metadata, usage, citations and signatures."""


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


def settle(keys: TrackedKeys, lacks: str = "", in_reply: bool = False) -> dict[str, Any]:
    """Refuse or report what is left of an object, and return it by path.

    `lacks` names what the reader looked for and did not find, such as a call's arguments: a leftover probably holds
    it. In a reply, a leftover that is spelt like a switch probably says whether the reply is trained.
    """
    listener, left = _listener.get() or Listener(frozenset(), []), keys.unread()
    for path, value in keys.passed_over().items():
        if plain(path.rpartition(".")[2]) not in listener.ignored:
            listener.paths.extend(_unknown_texts(value, path, listener.ignored))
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


def _unknown_texts(value: Any, path: str, ignored: frozenset[str]) -> Iterator[str]:
    """Give the path of each key inside a harmless value that holds text and is no provider's bookkeeping."""
    if isinstance(value, list):
        for item in value:
            yield from _unknown_texts(item, f"{path}[]", ignored)
    for key, item in value.items() if isinstance(value, dict) else ():
        if plain(str(key)) in BOOKKEEPING:
            yield from _unknown_texts(item, f"{path}.{key}", ignored)
        elif plain(str(key)) not in ignored and _has_text(item):
            yield f"{path}.{key}"


def _has_text(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_text, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and bool(value.strip())


def take_cache_marks(keys: TrackedKeys) -> None:
    """Take the marks for a provider's prompt cache, which change no text."""
    for name in ("cache_control", "cachePoint", "prompt_cache_breakpoint"):
        if isinstance(keys.peek(name), dict):
            keys.child(name, harmless=("type", "ttl", "scope", "mode"))
