"""Parses what a model generated into content, reasoning and tool calls, by the marks of its own template."""

from collections.abc import Collection
from functools import cached_property
from typing import Any

from snaketune.data.messages import Reply
from snaketune.data.records import Row
from snaketune.data.shapes import uses_tools
from snaketune.data.tool_schemas import as_json_schemas
from snaketune.tokens import call_formats
from snaketune.tokens.encoding import Encoder

PROMPT_END = 32
"""Tokens of the prompt that are enough to see whether it has begun the reasoning."""


class Reader:
    def __init__(self, encoder: Encoder, stops: Collection[int] = ()) -> None:
        """`stops` are the model's own, beside the template's."""
        self.encoder, self.turns = encoder, encoder.turns
        self.stops = list(dict.fromkeys([*encoder.stop_ids, *stops]))

    def read(self, prompt: list[int], ids: list[int], row: Row | None = None, controls: bool = True) -> Reply:
        """Calls are looked for if the row has tools. Without `controls`, stray control tokens leave the content.

        A call that is malformed stays in the content, as the text that it is.
        """
        stopped = bool(ids) and ids[-1] in self.stops
        text = self.encoder.tokenizer.decode(ids[:-1] if stopped else ids)
        reasoning, content = self.turns.split(self.encoder.tokenizer.decode(prompt[-PROMPT_END:]), text)
        calls = []
        if row and uses_tools(row) and self.call_format:
            try:
                ended = content + self.turns.call_stop * stopped
                found = call_formats.parse(ended, self.call_format, as_json_schemas(row.get("tools")))
            except ValueError:
                found = {"tool_calls": []}
            if calls := found["tool_calls"]:
                content = found["content"]
        content = self.turns.content_of(content)
        content = content if controls else self.encoder.control.sub("", content)
        return Reply(content.strip() if calls else content, reasoning, calls, text, stopped)

    @cached_property
    def call_format(self) -> dict[str, Any] | None:
        return call_formats.find(self.encoder.tokenizer, self.turns)
