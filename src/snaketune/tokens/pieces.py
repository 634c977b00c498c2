"""Tokenizes rendered text, each distinct turn once."""

import json
from collections.abc import Iterable
from itertools import chain
from typing import Any


class Pieces:
    """No token spans a control token, so a prompt can be cut at each stop token and tokenized piece by piece.

    A system message under a thousand questions, or a conversation under each of its turns, then costs once.
    """

    def __init__(self, tokenizer: Any, stop: str) -> None:
        self.stop = stop
        self.whole = _copy(tokenizer, continuing=False)
        self.continuing = _copy(tokenizer, continuing=True)
        self.prompts: dict[str, list[int]] = {}
        self.replies: dict[str, list[int]] = {}

    def load(self, prompts: Iterable[str], replies: Iterable[str]) -> None:
        """Tokenize a batch on all cores, in place of the last one."""
        pieces = chain.from_iterable(map(self._cut, prompts))
        self.prompts, self.replies = _encode(self.whole, pieces), _encode(self.continuing, replies)

    def prompt(self, text: str) -> list[int]:
        """The same as `apply_chat_template` gives: no BOS but the template's own."""
        ids: list[int] = []
        for piece in self._cut(text):
            known = self.prompts.get(piece) or self.prompts.setdefault(piece, _encode(self.whole, [piece])[piece])
            ids += known[1:] if ids else known
        return ids

    def reply(self, text: str) -> list[int]:
        return self.replies.get(text) or _encode(self.continuing, [text])[text]

    def _cut(self, text: str) -> list[str]:
        """Neighbours both hold the stop token between them, which may swallow the spaces on either side."""
        stop = self.stop
        first, *others = text.split(stop)
        if not others:
            return [first]
        return [first + stop, *(stop + body + stop for body in others[:-1]), stop + others[-1]]


def _encode(backend: Any, texts: Iterable[str]) -> dict[str, list[int]]:
    distinct = list(dict.fromkeys(texts))
    encodings = backend.encode_batch_fast(distinct, add_special_tokens=False)
    return {text: encoding.ids for text, encoding in zip(distinct, encodings, strict=True)}


def _copy(tokenizer: Any, continuing: bool) -> Any:
    """A tokenizer that neither pads nor cuts; a `continuing` one also puts no space before its text."""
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
