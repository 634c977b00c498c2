"""Tokenizes rendered text, each distinct turn once."""

from __future__ import annotations

import json
from collections.abc import Iterable
from itertools import chain
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerBase


LONG = 100_000
"""Characters. Tokenizing takes some 150 bytes for each, so a longer text is first measured in parts of this size."""


class Pieces:
    """A cache of tokenized turns.

    No token spans a control token, so a prompt can be cut at each stop token and tokenized piece by piece. A system
    message under a thousand questions, or a conversation under each of its turns, then costs once. Of a text far beyond
    `limit` tokens only the start is given, which is itself beyond `limit`.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, stop: str, limit: int = 2**31) -> None:
        self.stop, self.limit = stop, limit
        self.whole = _copy(tokenizer, continuing=False)
        self.continuing = _copy(tokenizer, continuing=True)
        self.prompts: dict[str, list[int]] = {}
        self.replies: dict[str, list[int]] = {}

    def load(self, prompts: Iterable[str], replies: Iterable[str]) -> None:
        """Tokenize a batch on all cores, in place of the last one."""
        pieces = chain.from_iterable(map(self._cut, prompts))
        self.prompts = _encode(self.whole, (piece for piece in pieces if len(piece) <= LONG))
        self.replies = _encode(self.continuing, (reply for reply in replies if len(reply) <= LONG))

    def prompt(self, text: str) -> list[int]:
        """Tokenize a prompt as `apply_chat_template` does: with no BOS but the template's own."""
        ids: list[int] = []
        for piece in self._cut(text):
            known = self.prompts.get(piece) or self.prompts.setdefault(piece, self._alone(self.whole, piece))
            ids += known[1:] if ids else known
            if len(ids) > self.limit:
                break
        return ids

    def reply(self, text: str) -> list[int]:
        """Tokenize text that continues a prompt, so with no space put before it."""
        return self.replies.get(text) or self._alone(self.continuing, text)

    def _alone(self, backend: Tokenizer, text: str) -> list[int]:
        start: list[int] = []
        for at in range(LONG, len(text), LONG):
            start += backend.encode(text[at - LONG : at], add_special_tokens=False).ids
            if len(start) > 2 * self.limit + at // 1000:  # a cut adds a few tokens, and this allows each a hundred
                return start
        return _encode(backend, [text])[text]

    def _cut(self, text: str) -> list[str]:
        """Cut at each stop token. Both neighbours hold it, since it may swallow the spaces on either side."""
        stop = self.stop
        first, *others = text.split(stop)
        if not others:
            return [first]
        return [first + stop, *(stop + body + stop for body in others[:-1]), stop + others[-1]]


def _encode(backend: Tokenizer, texts: Iterable[str]) -> dict[str, list[int]]:
    distinct = list(dict.fromkeys(texts))
    encodings = backend.encode_batch_fast(distinct, add_special_tokens=False)
    return {text: encoding.ids for text, encoding in zip(distinct, encodings, strict=True)}


def _copy(tokenizer: PreTrainedTokenizerBase, continuing: bool) -> Tokenizer:
    """Copy the backend so that it neither pads nor cuts. A `continuing` one also puts no space before its text."""
    from tokenizers import Tokenizer

    def without_space(step: Any) -> Any:
        if isinstance(step, list):
            return [without_space(item) for item in step if item.get("type") != "Prepend"]
        if not isinstance(step, dict):
            return step
        off = {"add_prefix_space": False, "prepend_scheme": "never"}
        return {key: off[key] if key in off else without_space(value) for key, value in step.items()}

    layout = json.loads(tokenizer.backend_tokenizer.to_str()) | {"truncation": None, "padding": None}
    if continuing:
        layout |= {part: without_space(layout[part]) for part in ("normalizer", "pre_tokenizer")}
    return Tokenizer.from_str(json.dumps(layout))
