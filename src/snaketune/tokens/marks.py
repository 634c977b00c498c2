"""Finds the marks that a chat template puts round a reply and its reasoning, from what it renders."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, NamedTuple

from snaketune.errors import BadRow, UserError
from snaketune.tokens.probes import CALL, QUESTION, REPLY, RESULT, SAID, THOUGHT, after_question
from snaketune.tokens.rendering import Render, renderer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


LAST_TAG = re.compile(r"(<[^<>]+>|\[[^\[\]]+\])\s*$")


class Marks(NamedTuple):
    """A template's marks, in order: `think`, the reasoning, `thought`, `say`, the content, `said`, a stop token."""

    think: str = "<think>\n"
    thought: str = "\n</think>\n\n"
    say: str = ""
    said: str = ""
    header: str = ""
    """What a prompt ends with. After a tool's result, some templates leave that to the model."""
    own: bool = False
    """Whether the template has these marks for reasoning. Otherwise they are the usual ones of plain text."""
    aside: tuple[str, str] = ("", "")
    """What stands before and after words that lead up to a call."""

    def is_open(self, prompt: str) -> bool:
        """Tell whether the prompt has begun the reasoning."""
        return prompt.rstrip().endswith(self.think.strip())


def read_marks(tokenizer: PreTrainedTokenizerBase, template: str) -> Marks:
    render = renderer(tokenizer, template, enable_thinking=True)
    asked, plain = after_question(render, ask=True), after_question(render, REPLY)
    lead, _, ending = plain.rpartition(SAID)
    say = lead[len(asked) :] if lead.startswith(asked) else ""
    said = ending.partition(stop_token(tokenizer, template) or ending or " ")[0]
    header = asked.removeprefix(after_question(render)) if lead.startswith(asked) else ""
    call = after_question(render, CALL).removeprefix(asked)
    before, _, after = after_question(render, CALL | {"content": SAID}).removeprefix(asked).partition(SAID)
    aside = (before.strip(), after.removesuffix(call).strip()) if call and after.endswith(call) else ("", "")
    before, shown, after = after_question(render, REPLY | {"reasoning_content": THOUGHT}).partition(THOUGHT)
    thought = after.partition(SAID)[0]
    if not shown:  # some templates keep the reasoning of calls only
        before, shown, after = after_question(render, CALL | {"reasoning_content": THOUGHT}).partition(THOUGHT)
        thought = after.removesuffix(call) if after.endswith(call) else ""
    tag = LAST_TAG.search(before)
    think = before[len(asked) :] if before.startswith(asked) and before[len(asked) :].strip() else tag and tag[0]
    if not shown or not think or not thought.strip():
        return Marks(say="" if "</think>" in say else say, said=said, header=header, aside=aside)
    say = "" if thought.strip() in say else say
    return Marks(think, thought.removesuffix(say) if say.strip() else thought, say, said, header, True, aside)


def control_tokens(tokenizer: PreTrainedTokenizerBase) -> list[str]:
    """List the special tokens, longest first, for use in a pattern."""
    special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
    return sorted(special, key=lambda token: (-len(token), token))


def after_reply(tokenizer: PreTrainedTokenizerBase, template: str) -> str:
    """Return what the template writes after a reply's content."""
    try:
        text = renderer(tokenizer, template)([QUESTION, REPLY], None, False)
    except BadRow as fault:
        raise UserError(f"the chat template fails on one question and its reply: {fault}. Set `template:`.") from None
    if SAID not in text:
        raise UserError("the chat template does not show the assistant's reply. Mend it, or set `template:`.")
    return text.rpartition(SAID)[2]


def stop_token(tokenizer: PreTrainedTokenizerBase, template: str) -> str | None:
    """Find the control token that ends a reply or, if there is none, the one that begins the next turn.

    One that also ends the reasoning would stop the model too early.
    """
    render, ending = renderer(tokenizer, template), after_reply(tokenizer, template)
    if not ending.strip():
        following = after_question(render, REPLY, QUESTION).partition(SAID)[2].lstrip()
        return next((token for token in control_tokens(tokenizer) if following.startswith(token)), None)
    inside = after_question(render, REPLY | {"reasoning_content": THOUGHT}).partition(THOUGHT)[2].partition(SAID)[0]
    found = [token for token in control_tokens(tokenizer) if token in ending]
    return min(found, key=lambda token: (token in inside, ending.index(token)), default=None)


def call_stop_token(tokenizer: PreTrainedTokenizerBase, render: Render, stop: str, closes_turns: bool) -> str:
    """Find the token that ends a reply with calls, which may be another than `stop`."""
    call = after_question(render, CALL)
    if "probe_call" not in call or stop in call.rpartition("probe_call")[2]:
        return stop
    if closes_turns:
        return next((token for token in control_tokens(tokenizer) if call.rstrip().endswith(token)), stop)
    following = after_question(render, CALL, RESULT).removeprefix(call).lstrip()
    return next((token for token in control_tokens(tokenizer) if following.startswith(token)), stop)
