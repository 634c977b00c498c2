"""Renders one turn: the prompt that serving would build, and the reply that follows it, with its stop token.

A template renders a finished conversation and a prompt by different rules, so the one need not begin with the other.
It may open or close the reasoning in the prompt only, drop it from the reply, or rewrite the turns before.
"""

from __future__ import annotations

import copy
import os
import re
from functools import cache
from typing import TYPE_CHECKING, Any

from snaketune.data.images.content import appended
from snaketune.data.messages import Message
from snaketune.data.tools.json_schema import as_json_schemas, completed
from snaketune.errors import BadRow
from snaketune.tokens import marks, probes, rendering, templates
from snaketune.tokens.probes import QUESTION, REPLY, SAID, THOUGHT

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


HERE = "probe-here"
HALF_A_TAG = re.compile(r"<[^<>\s]*$")
MISPLACED = "the chat template does not put the reply after its own prompt"
FIX = "check `template_options` and the row's `chat_template_kwargs`, or set `template:`"


class Turns:
    """A tokenizer's chat template, with what probing has shown of its habits."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        template = tokenizer.chat_template
        self._tokenizer, self.template = tokenizer, template
        self._render = rendering.renderer(tokenizer, template)
        self.marks = marks.read_marks(tokenizer, template)
        self.thinks = self.marks.own or "</think>" in template or "<think>" in template
        self.stop = str(marks.stop_token(tokenizer, template))
        self._closes = self.stop in marks.after_reply(tokenizer, template)
        self.call_stop = marks.call_stop_token(tokenizer, self._render, self.stop, self._closes)
        self._keeps_written_thoughts = self._shows_a_written_thought_once(tokenizer)
        both = probes.after_question(self._render, probes.calling(("probe_one", {}), ("probe_two", {})))
        self.drops_calls = "probe_one" in both and "probe_two" not in both
        listed = probes.schema("probe_schema", {"probe_parameter": {"type": "int", "description": "d"}})
        self._takes_any_schema = "probe_parameter" in probes.tried(self._render, [QUESTION], [listed], True)
        bare = {"type": "function", "function": {"name": "probe_schema"}}
        self._takes_bare_tools = bool(probes.tried(self._render, [QUESTION], [bare], True))
        self._pairs_by_id = cache(lambda: templates.pairing_results(tokenizer, template) != template)

    def with_kwargs(self, kwargs: dict[str, Any]) -> Turns:
        """Return a copy that renders with these variables of the template."""
        turns = copy.copy(self)
        turns._render = rendering.renderer(self._tokenizer, self.template, **kwargs)
        return turns

    def render(self, messages: list[Message], tools: Any, ask: bool) -> str:
        """Render messages and tools, first put into the form that this template takes. `ask` opens a reply."""
        if not self._keeps_written_thoughts:
            messages = list(map(_with_thought_apart, messages))
        if any(len(message.get("tool_calls") or ()) > 1 for message in messages) and self._pairs_by_id():
            messages = _with_paired_ids(messages)
        tools = tools if self._takes_any_schema else as_json_schemas(tools)
        return self._render(messages, tools if self._takes_bare_tools else completed(tools), ask)

    def last(self, messages: list[Message], tools: Any) -> tuple[str, str]:
        """Render the last message: return its prompt, and its own text with the stop token."""
        *context, message = messages
        place = f"messages[{len(context)}]"
        prompt, whole = self.render(context, tools, True), self.render(messages, tools, False)
        reply = whole[len(prompt) :] if whole.startswith(prompt) else self._located(context, message, tools, place)
        message = _with_thought_apart(message)
        if message.keys() >= {"tool_calls", "reasoning_content"} and reply.lstrip().find("<think>") > 0:
            # Reasoning that is written as text would follow the calls that it leads to.
            bare = {key: part for key, part in message.items() if key != "reasoning_content"}
            reply = self._located(context, bare, tools, place)
        reply = self._reasoned(prompt, reply, message, place)
        stop = self.call_stop if "tool_calls" in message else self.stop
        if not self._closes:
            return prompt, reply + stop
        if (end := reply.find(stop)) < 0:
            raise BadRow("the chat template ends the reply with no stop token", place, FIX)
        return prompt, reply[: end + len(stop)]

    def split(self, prompt: str, reply: str) -> tuple[str, str]:
        """Split a reply into its reasoning and the rest. One that is cut off while it reasons has no rest."""
        think, thought = self.marks.think.strip(), self.marks.thought.strip()
        if not prompt.endswith(self.marks.header):
            reply = reply.removeprefix(self.marks.header)
        if not self.thinks or not (self.marks.is_open(prompt) or reply.lstrip().startswith(think)):
            return "", reply
        reasoning, _, rest = reply.lstrip().removeprefix(think).partition(thought)
        return reasoning.strip(), rest.lstrip()

    def content_of(self, text: str) -> str:
        """Strip the template's marks from round a reply's content."""
        say, said = self.marks.say, self.marks.said
        if say.strip() and text.lstrip().startswith(say.lstrip()):
            text = text.lstrip().removeprefix(say.lstrip())
        text = text.removesuffix(self.call_stop).removesuffix(self.stop)
        return text.removesuffix(said) if say.strip() else text.removeprefix(say).removesuffix(said)

    def beside_calls(self, text: str) -> str:
        """Return the content of a reply, from the text that its calls leave."""
        before, after = self.marks.aside
        return self.content_of(text).strip().removeprefix(before).removesuffix(after).strip()

    def _located(self, context: list[Message], message: Message, tools: Any, place: str) -> str:
        """Find the reply's own text, from a mark at the end of the message before it."""
        marked = [*context[:-1], appended(context[-1], HERE)]

        def after_mark(*replies: Message) -> str:
            _, found, text = self.render([*marked, *replies], tools, not replies).rpartition(HERE)
            if not found:
                raise BadRow(MISPLACED, place, FIX)
            return text

        asked, text = after_mark(), after_mark(message)
        if text.startswith(asked):
            return text[len(asked) :]
        lead = after_mark(REPLY).rpartition(SAID)[0]
        header = HALF_A_TAG.sub("", os.path.commonprefix([asked, lead]))
        if not text.startswith(header) or lead[len(header) :].strip() not in ("", self.marks.thought.strip()):
            thinks = "reasoning_content" in _with_thought_apart(message)
            raise self._thinking_off(place) if thinks and self._is_closed(asked) else BadRow(MISPLACED, place, FIX)
        return text[len(header) :]

    def _reasoned(self, prompt: str, reply: str, message: Message, place: str) -> str:
        """Add the reasoning that the template dropped, and the end of any that the prompt began."""
        if not self.thinks:
            return reply
        think, thought = self.marks.think, self.marks.thought
        reasoning, opened = message.get("reasoning_content", "").strip(), self.marks.is_open(prompt)
        if opened and reply.lstrip().startswith(think.strip()):
            reply = reply.lstrip().removeprefix(think.strip()).lstrip()
        if reasoning and reply.lstrip().startswith(thought.strip()):
            reply = reply.lstrip().removeprefix(thought.strip())
        if reasoning and not opened and not self.marks.say.strip() and self._is_closed(prompt):
            raise self._thinking_off(place)
        if thought.strip() in reply or not (reasoning or opened):
            return reply
        return ("" if opened else think) + reasoning + thought + (reply.lstrip("\n") if thought[-1] == "\n" else reply)

    def _is_closed(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.marks.thought.strip())

    def _thinking_off(self, place: str) -> BadRow:
        return BadRow("the reply has reasoning, but the prompt turns thinking off", place, FIX)

    def _shows_a_written_thought_once(self, tokenizer: PreTrainedTokenizerBase) -> bool:
        render = rendering.renderer(tokenizer, tokenizer.chat_template, enable_thinking=True)
        text = probes.after_question(render, REPLY | {"content": f"<think>\n{THOUGHT}\n</think>\n\n{SAID}"})
        return "</think>" in self.marks.thought and THOUGHT in text and text.count("</think>") == 1


def _with_paired_ids(messages: list[Message]) -> list[Message]:
    """Give ids to parallel calls and their results, in order, where the results have none, as in an episode."""
    paired, waiting = list[Message](), list[str]()
    for message, after in zip(messages, [*messages[1:], {}], strict=True):
        calls = message.get("tool_calls") or []
        if message["role"] == "tool":
            message = message | {"tool_call_id": waiting.pop(0)} if waiting else message
        elif len(calls) > 1 and after.get("role") == "tool" and not after.get("tool_call_id"):
            waiting = [f"call{number:05}" for number in range(len(calls))]
            message = message | {"tool_calls": [call | {"id": mark} for call, mark in zip(calls, waiting, strict=True)]}
        else:
            waiting = []
        paired.append(message)
    return paired


def _with_thought_apart(message: Message) -> Message:
    """Move reasoning that was written into a reply's text to a field of its own."""
    if message["role"] != "assistant" or "</think>" not in message["content"]:
        return message
    thought, _, said = message["content"].partition("</think>")
    thoughts = dict.fromkeys([message.get("reasoning_content", "").strip(), thought.replace("<think>", "", 1).strip()])
    reasoning = "\n".join(filter(None, thoughts))
    return message | {"content": said.lstrip()} | ({"reasoning_content": reasoning} if reasoning else {})
