"""Makes the `response_template` of a release, by which a server parses replies into content, reasoning and calls.

`call_formats` reads calls from a reply whose marks are already gone. A server gives its parser the prompt and the
whole reply, so each candidate is tried in that way.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

from snaketune.data.messages import Message
from snaketune.errors import BadRow
from snaketune.tokens import call_formats
from snaketune.tokens.call_formats import Format
from snaketune.tokens.probes import CALL, QUESTION, REPLY, RESULT, THOUGHT
from snaketune.tokens.turns import Turns

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


TRIALS = [REPLY, REPLY | {"reasoning_content": THOUGHT}, *call_formats.TRIALS]


def stops(tokenizer: PreTrainedTokenizerBase, own: Collection[int]) -> list[int]:
    """List the ids that end a reply: the model's `own`, and the template's, which may end a call on another."""
    turns = Turns(tokenizer)
    return list(dict.fromkeys([*own, *tokenizer.convert_tokens_to_ids([turns.stop, turns.call_stop])]))


def reply_format(tokenizer: PreTrainedTokenizerBase, own_stops: Collection[int] = ()) -> Format:
    """Return the response template that parses most trial replies back."""
    turns, trials = Turns(tokenizer), []
    for context, message in [([QUESTION, CALL, RESULT], REPLY), *(([QUESTION], each) for each in TRIALS)]:
        try:
            prompt, reply = turns.last([*context, message], call_formats.TOOLS)
        except BadRow:
            continue
        if ("tool_calls" not in message or "probe_one" in reply) and message.get("reasoning_content", "") in reply:
            trials.append((prompt, reply, message))
    ends = tokenizer.convert_ids_to_tokens(stops(tokenizer, own_stops))
    forms = _candidates(tokenizer, turns, list(filter(None, ends)), any("tool_calls" in each[2] for each in trials))
    first, full = next(forms), sum(_full_points(trial[2]) for trial in trials)

    def points(form: Format) -> int:
        return sum(_points(form, *trial) for trial in trials)

    return first if points(first) == full else max([first, *forms], key=points)


def _candidates(
    tokenizer: PreTrainedTokenizerBase, turns: Turns, ends: list[str], writes_calls: bool
) -> Iterator[Format]:
    """Of equals the first is taken: one that is made of the template's own marks, and knows every stop token."""
    marks, calls = turns.marks, call_formats.find(tokenizer, turns) if writes_calls else None
    beside = [re.escape(mark.strip()) for mark in (marks.header, marks.say, marks.said, *marks.aside) if mark.strip()]
    words = {"content": "text", "content_args": {"strip": False}, "repeats": True, "join": ""}
    fields = {"content": words | {"close_pattern": "|".join([*map(re.escape, ends), *beside])}}
    anchor = r"\Z"  # after a tool's result, some prompts end with no mark of a reply
    if turns.thinks:
        opens, closes = re.escape(marks.think.strip()), re.escape(marks.thought.strip())
        fields["reasoning_content"] = {"open_pattern": opens, "close_pattern": closes + r"\s*", "content": "text"}
        anchor = rf"(?={opens}\s*\Z)|(?<!{opens}\s*)\Z"  # the parser must see the reasoning that a prompt begins
    if calls:
        fields["tool_calls"] = calls["fields"]["tool_calls"]
    yield {"defaults": {"role": "assistant"}, "start_anchor_pattern": anchor, "fields": fields}
    yield from call_formats.known(tokenizer) if calls else ()


def _points(form: Format, prompt: str, reply: str, message: Message) -> int:
    try:
        found = call_formats.parse(reply, form, call_formats.TOOLS, prompt)
        said, thought = found["content"].strip(), found["reasoning_content"].strip()
    except (ValueError, AttributeError):  # a template may parse a field into something else than text
        return 0
    if call_formats.functions(found) != call_formats.functions(message):
        return 0
    return _full_points(message) if (said, thought) == (message["content"], message.get("reasoning_content", "")) else 2


def _full_points(message: Message) -> int:
    """A plain reply counts most, since a parser that spoils those is worse than none."""
    return 100 if message == REPLY else 3
