"""Turns an `output` into a grammar over a model's tokens, for llguidance."""

import json
import re
from collections.abc import Iterator
from dataclasses import asdict
from functools import cached_property

from llguidance import LLMatcher, LLTokenizer, hf

from snaketune.data.output.label_rules import ordered_subsets
from snaketune.data.output.spec import SEPARATORS, OutputSpec
from snaketune.data.records import Row
from snaketune.data.template_kwargs import COLUMN, template_kwargs
from snaketune.errors import UserError, first_line
from snaketune.system import hashes
from snaketune.tokens.probes import QUESTION
from snaketune.tokens.replies import ReplyParser

MARK = "Xq7"
"""Stands for a reply's content, to show what the template writes round it."""
KEPT = 32
"""Grammars. A server may be sent a new schema with each request."""


class Grammar:
    """The replies that an `output` allows, as one template trains them."""

    def __init__(self, spec: OutputSpec, marked: list[int], grammars: "Grammars") -> None:
        """`marked` is the reply whose content is the mark."""
        self.spec, self.marked, self.grammars = spec, marked, grammars
        self.key = hashes.of_value([json.dumps(asdict(spec)), marked])  # as text, since the order of keys counts

    @cached_property
    def longest(self) -> int | None:
        """The most tokens of a reply, a byte for each, if it is one label. The KV cache then keeps no more room."""
        if not self.spec.labels or self.spec.several:
            return None
        around = self.grammars.reader.encoder.tokenizer.decode(self.marked[:-1]).replace(MARK, "")
        return max(len(label.encode()) for label in self.spec.labels) + len(around.encode()) + 2  # a space, the stop

    @cached_property
    def matcher(self) -> LLMatcher:
        """At the start of a reply. Each reply takes a copy."""
        tokens = self.grammars.tokenizer
        lead, _, trail = tokens.decode_bytes(self.marked[:-1]).replace(b"\xff", b"").decode().partition(MARK)
        matcher = LLMatcher(tokens, "\n".join(self._rules(lead, trail)), log_level=0)
        if matcher.is_error():
            cause = first_line(ValueError(matcher.get_error()))[:200]
            raise UserError(f"llguidance cannot hold this model's replies to `output`: {cause}. Remove `output`.")
        return matcher

    def _rules(self, lead: str, trail: str) -> Iterator[str]:
        """Write it in llguidance's Lark. The template may put a space or an empty thought before the content."""
        spec, text = self.spec, self.grammars.literal
        if spec.schema is not None:
            options = {"item_separator": SEPARATORS[0], "key_separator": SEPARATORS[1], "whitespace_flexible": False}
            yield f"start: {text(lead)} value {text(trail)}"
            yield f"value: %json {json.dumps(spec.schema | {'x-guidance': options})}"
        elif spec.several:
            yield f"start: {text(lead + '[')} from0? {text(']' + trail)}"
            yield from (f"{name}: {rule}" for name, rule in ordered_subsets(spec, text))
        else:
            yield "start: " + " | ".join(text(lead + label + trail) for label in spec.labels)


class Grammars:
    """The grammars of one model."""

    def __init__(self, reader: ReplyParser) -> None:
        self.reader = reader
        self._made: dict[tuple[int, str], Grammar] = {}

    def for_row(self, spec: OutputSpec, row: Row) -> Grammar:
        """Return the grammar of a row's reply, which follows the row's variables of the template."""
        variables = template_kwargs(row)
        if (key := (id(spec), json.dumps(variables))) not in self._made:  # the grammar keeps the spec, and so its id
            if len(self._made) == KEPT:
                self._made.clear()
            encoder = self.reader.encoder.for_row({COLUMN: variables})
            marked = encoder.reply([QUESTION, {"role": "assistant", "content": MARK}], None)
            self._made[key] = Grammar(spec, marked, self)
        return self._made[key]

    @cached_property
    def tokenizer(self) -> LLTokenizer:
        try:
            return hf.from_tokenizer(self.reader.encoder.tokenizer, eos_token=self.reader.stops)
        except ValueError as error:
            cause = first_line(error)[:200]
            raise UserError(f"llguidance cannot read this model's tokenizer: {cause}. Remove `output`.") from None

    @cached_property
    def _special(self) -> dict[str, int]:
        added = self.reader.encoder.tokenizer.get_added_vocab()
        return {text: token for text, token in added.items() if self.tokenizer.is_special_token(token)}

    def literal(self, text: str) -> str:
        """Write a text in Lark, where a token such as `<think>` is never matched by its letters."""
        found = sorted((each for each in self._special if each in text), key=len, reverse=True)
        parts = filter(None, re.split(f"({'|'.join(map(re.escape, found))})", text) if found else [text])
        return " ".join(
            f"<[{self._special[part]}]>" if part in found else json.dumps(part, ensure_ascii=False) for part in parts
        )
