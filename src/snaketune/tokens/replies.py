"""Parses what a model generated into content, reasoning and tool calls, by the marks of its own template."""

import re
from collections.abc import Collection
from functools import cached_property
from typing import Any

from snaketune.data.messages import Completion
from snaketune.data.records import Row
from snaketune.data.shapes import uses_tools
from snaketune.data.tools.json_schema import as_json_schemas, with_json_types
from snaketune.tokens import call_formats, image_ids
from snaketune.tokens.encoding import Encoder

PROMPT_END = 32
"""Tokens of the prompt that are enough to see whether it has begun the reasoning."""


class ReplyParser:
    """The parser of one model's replies."""

    def __init__(self, encoder: Encoder, stops: Collection[int] = ()) -> None:
        """`stops` are the model's own, beside the template's."""
        self.encoder, self.turns = encoder, encoder.turns
        self.stops = list(dict.fromkeys([*encoder.stop_ids, *stops]))

    def read(self, prompt: list[int], ids: list[int], row: Row | None = None, controls: bool = True) -> Completion:
        """Parse a whole reply. Calls are looked for if the row has tools; one that is malformed stays in the content.

        Without `controls`, stray control tokens are left out.
        """
        stopped = bool(ids) and ids[-1] in self.stops
        text = self.encoder.tokenizer.decode(ids[:-1] if stopped else ids)
        reasoning, content = self.turns.split(self._end_of(prompt), text)
        calls = []
        if row and uses_tools(row) and self.call_format:
            try:
                ended = content + self.turns.call_stop * stopped
                found = call_formats.parse(ended, self.call_format, with_json_types(as_json_schemas(row.get("tools"))))
            except ValueError:
                found = {"tool_calls": []}
            if calls := found["tool_calls"]:
                content = found["content"]
        content = self.turns.beside_calls(content) if calls else self.turns.content_of(content)
        if not controls:
            reasoning, content = (self.encoder.control.sub("", part) for part in (reasoning, content))
        return Completion(content, reasoning, calls, text, stopped, ids, len(prompt))

    def so_far(self, prompt: list[int], ids: list[int], row: Row | None = None) -> tuple[str, str]:
        """Return the reasoning and content of a reply that is still being written, up to what may become a mark."""
        marks, opening = self.turns.marks, self._call_opening if row and uses_tools(row) else ""
        text = self.encoder.tokenizer.decode([token for token in ids if token not in self.stops]).rstrip("\ufffd")
        known = [mark.strip() for mark in (marks.header, marks.think, marks.thought, marks.say, marks.said, opening)]
        begun = [size for mark in known for size in range(1, len(mark) + 1) if text.endswith(mark[:size])]
        settled = text if ids and ids[-1] in self.stops else text[: len(text) - max(begun, default=0)]
        reasoning, content = self.turns.split(self._end_of(prompt), settled)
        until = re.compile("|".join(filter(None, (self.encoder.control.pattern, re.escape(opening)))))
        return self.encoder.control.sub("", reasoning), until.split(self.turns.content_of(content))[0].strip()

    def _end_of(self, prompt: list[int]) -> str:
        return self.encoder.tokenizer.decode(image_ids.text_of(prompt[-PROMPT_END:]))

    @property
    def call_mark(self) -> str:
        """The text that opens a call. Content that holds it has a call that could not be parsed."""
        tag = re.match(r"<[^<>]+>|\[[^\[\]]+\]", self._call_opening)
        return tag[0] if tag else self._call_opening

    @cached_property
    def _call_opening(self) -> str:
        return call_formats.opening(self.turns)

    @cached_property
    def call_format(self) -> dict[str, Any] | None:
        return call_formats.find(self.encoder.tokenizer, self.turns)
