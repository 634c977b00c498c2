"""Decides what becomes of the keys of a row that no reader took: they are named, or the row is refused.

Every reader of a message, part, call or schema ends with `settle`. A key is refused where going on would train
something else than the row says. Any other is handed to the `UnreadKeys` that is listening, to be named once.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from snaketune.data.tracked_keys import TrackedKeys, plain
from snaketune.errors import BadRow
from snaketune.terminal import first_few

MEDIA = re.compile(r"(input)?(image|img|picture|photo|audio|video)s?(url|uri|path|file|filename|bytes|data|base64)?s?")
ATTACHED = ("attachments", "inlinedata", "filedata", "pixelvalues")
SWITCH = re.compile(r"(?<![a-z])(loss|train|mask|weight|learn|skip|ignore|exclude|label(?!s))")
NOT_TRAINED = "only text and a user's images are trained here, not audio, video or files"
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


_listener: ContextVar["UnreadKeys | None"] = ContextVar("listener", default=None)


class UnreadKeys:
    """A count of the unread keys of many rows or replies, so that each is named once."""

    def __init__(self, ignored: Collection[str] = ()) -> None:
        self.ignored = frozenset(map(plain, ignored))
        """The names that the user has declared harmless."""
        self.pending: list[str] = []
        """The paths that `settle` has reported for the row that is being read."""
        self.counts: Counter[str] = Counter()
        self.first: dict[str, str] = {}

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Hear of every key that a reader leaves within this block."""
        token = _listener.set(self)
        try:
            yield
        finally:
            _listener.reset(token)

    def end_row(self, place: str) -> None:
        """Count the keys that were left since the last call, as those of the row at `place`."""
        if self.pending:
            self.add(self.pending, place)
            self.pending.clear()

    def add(self, paths: Iterable[str], place: str = "") -> None:
        """Count one row's or reply's paths. Those that differ only in a list's index are one key."""
        for path in dict.fromkeys(map(without_indexes, paths)):
            self.counts[path] += 1
            self.first.setdefault(path, place)

    def describe(self) -> str:
        """List the commonest keys with their counts and first places; return "" if there are none."""
        named = []
        for path, times in self.counts.most_common():
            first = f", first at {self.first[path]}" if self.first[path] else ""
            named.append(f"`{path}` ({times:,}{first})")
        return first_few(named)

    def warning(self) -> str:
        """Word the keys of rows as a warning; return "" if there are none."""
        named = self.describe()
        return named and f"warning: these keys are not read (with their numbers of rows): {named}"


def without_indexes(path: str) -> str:
    """Return a key's path as it is for any item of its lists: `messages[].mood`."""
    return re.sub(r"\[\d+\]", "[]", path)


def is_media(name: str) -> bool:
    """Tell whether a key or column is named like an image, audio, video or attachment."""
    return plain(name) in ATTACHED or MEDIA.fullmatch(plain(name)) is not None


def is_ignored(name: str) -> bool:
    """Tell whether the dataset that is being read lists this key in `ignore:`."""
    return (listener := _listener.get()) is not None and plain(name) in listener.ignored


def settle(keys: TrackedKeys, lacks: str = "", in_reply: bool = False) -> dict[str, Any]:
    """Refuse or report what is left of an object, and return it by path.

    `lacks` names what the reader looked for and did not find, such as a call's arguments: a leftover probably holds
    it. In a reply, a leftover that is spelt like a switch probably says whether the reply is trained.
    """
    left, passed_over = keys.unread(), keys.passed_over()
    if not left and not passed_over:
        return left
    listener = _listener.get() or UnreadKeys()
    for path, value in passed_over.items():
        if plain(path.rpartition(".")[2]) not in listener.ignored:
            listener.pending.extend(_unknown_texts(value, path, listener.ignored))
    for path, value in left.items():
        name = path.rpartition(".")[2]
        if plain(name) in listener.ignored:
            continue
        if is_media(name):
            raise BadRow(NOT_TRAINED, path, IGNORE)
        if lacks:
            raise BadRow(f"an unknown key stands in place of `{lacks}`", path, f"rename it; {IGNORE}")
        if in_reply and not isinstance(value, str) and SWITCH.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()):
            raise BadRow("an unknown key may say what is trained", path, f"use `weight`, 0 or 1; {IGNORE}")
        listener.pending.append(path)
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
