"""Finds a response template, by which transformers parses the tool calls that a chat template writes.

The candidates are the tokenizer's own, TRL's, and one read off the chat template. The one that gives most trial
calls back is taken, so a template that was edited, or has never been seen, needs no entry anywhere.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from snaketune.data.messages import Message
from snaketune.data.tools.calls import make_call
from snaketune.errors import BadRow
from snaketune.tokens.probes import QUESTION, SAID, calling, schema
from snaketune.tokens.turns import Turns
from snaketune.upstream import chat_templates

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


Format = dict[str, Any]

NAME = r"[\w.\-]+"
ARGUMENTS = {"probe_a": "probe_x", "probe_b": 7000, "probe_c": "probe_y"}
HARD = {
    "text": "007",
    "line": 'it\'s "b", c',
    "whole": 3,
    "part": 1.5,
    "flag": False,
    "many": ["a", "b"],
    "map": {"k": 1},
}
KINDS = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array", dict: "object"}
PROPERTIES = {key: {"type": KINDS[type(value)], "description": "d"} for key, value in (ARGUMENTS | HARD).items()}
TOOLS = [schema(name, {"type": "object", "properties": PROPERTIES}) for name in ("probe_one", "probe_two")]
TRIALS = [
    *(calling(("probe_one", arguments)) for arguments in ({}, ARGUMENTS, *({key: HARD[key]} for key in HARD))),
    calling(("probe_one", ARGUMENTS), ("probe_two", {})),
    calling(("probe_one", ARGUMENTS)) | {"content": SAID},
    {"role": "assistant", "content": "No call, probe_one(whole=3) is prose."},
]


def parse(text: str, form: Format, tools: Any, prompt: str = "") -> Message:
    """Parse a reply into its content, reasoning and calls. It raises `ValueError` for a call that is malformed."""
    try:
        message = chat_templates.parse_response(text, form, prompt, tools)
        calls = [{"name": each["name"], "arguments": each.get("arguments") or {}} for each in functions(message)]
    except (TypeError, KeyError, AttributeError, SyntaxError, RecursionError) as error:
        raise ValueError(error) from None
    if not all(isinstance(call["name"], str) and isinstance(call["arguments"], dict) for call in calls):
        raise ValueError("a call needs a name and arguments")
    json.dumps(calls, ensure_ascii=False, default=str).encode()  # refuses half a character
    return {
        "content": message.get("content") or "",
        "reasoning_content": message.get("reasoning_content") or message.get("thinking") or "",
        "tool_calls": [make_call(**call) for call in calls],
    }


def functions(message: Message) -> list[dict[str, Any]]:
    """List the name and arguments of each of a reply's calls, without its id."""
    return [call["function"] for call in message.get("tool_calls") or []]


def find(tokenizer: PreTrainedTokenizerBase, turns: Turns) -> Format | None:
    """Return the response template that reads most trial calls back, or None if none reads any."""
    trials = [(text, message) for message in TRIALS if (text := _written(turns, message))]

    def score(form: Format, trials: list[tuple[str, Message]]) -> int:
        points = 0
        for text, message in trials:
            try:
                found = parse(text, form, TOOLS)
            except ValueError:
                continue
            if functions(found) == functions(message):
                points += 2 + (turns.beside_calls(found["content"]) == message["content"])
        return points

    best = max(_candidates(tokenizer, turns), key=lambda form: score(form, trials), default=None)
    return best if best and score(best, [trial for trial in trials if "tool_calls" in trial[1]]) else None


def opening(turns: Turns) -> str:
    """Return the first word of what the template writes before a call's name."""
    before = turns.content_of(_written(turns, calling(("probe_one", {}))).partition("probe_one")[0])
    return next(iter(before.split()), "")


def known(tokenizer: PreTrainedTokenizerBase) -> Iterator[Format]:
    """Yield the tokenizer's own response template, and TRL's, where they read calls."""
    for form in (tokenizer.response_template, *chat_templates.trl_response_templates()):
        if isinstance(form, dict) and isinstance(form.get("fields"), dict) and "tool_calls" in form["fields"]:
            yield form


def _candidates(tokenizer: PreTrainedTokenizerBase, turns: Turns) -> Iterator[Format]:
    yield from known(tokenizer)
    if calls := _python_list(turns) or _read_off(turns):
        # Unless they are joined, what follows the calls takes the place of the words before them.
        words = {"content": "text", "close": turns.call_stop, "repeats": True, "join": " "}
        yield {"start_anchor": turns.stop, "fields": {"tool_calls": calls, "content": words}}


def _written(turns: Turns, message: Message) -> str:
    """Render a reply, and return what follows its reasoning, with its stop token."""
    try:
        return turns.split(*turns.last([QUESTION, message], TOOLS))[1]
    except BadRow:
        return ""


def _python_list(turns: Turns) -> Format | None:
    text = _written(turns, calling(("probe_one", {}), ("probe_two", {}))).removesuffix(turns.call_stop)
    if not (parts := re.fullmatch(r"(.+)\[probe_one\(\), ?probe_two\(\)\](.+)", text)):
        return None
    each = {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}}
    return {
        "open": parts[1],
        "close": parts[2],
        "content": "python-call-list",
        "transform": each,
        "transform_each": True,
    }


def _read_off(turns: Turns) -> Format | None:
    """Make the part of a response template that reads calls, from what the chat template writes.

    Two calls with no arguments show what stands before, between and after calls; one with some, where they go.
    """
    empty = _written(turns, calling(("probe_one", {}), ("probe_two", {})))
    full = _written(turns, calling(("probe_one", ARGUMENTS)))
    parts = re.fullmatch(r"(.*?)(probe_one(?:.*probe_one)?)(.*?)probe_two(?:.*probe_two)?(.*)", empty, re.DOTALL)
    if not parts or "probe_y" not in full:
        return None
    before, names, between, after = parts.groups()
    rest = full.rpartition("probe_one")[2]
    bridge = re.sub(r"(\{|<[^<>\s]*)$", "", os.path.commonprefix([after, rest]))
    is_json = rest[len(bridge) :].startswith("{")
    between, after = (text.removeprefix(bridge).removeprefix("{}" if is_json else "") for text in (between, after))
    pairs = None if is_json else _pairs(rest)
    if not is_json and not pairs:
        return None
    head = _pattern(names + bridge).replace("probe_one", NAME)
    first, later = _pattern(before.removeprefix(turns.marks.say).lstrip()), _pattern(between.lstrip())
    return {
        "open_pattern": f"(?:{first}|{later})" + head.replace(NAME, f"(?P<name>{NAME})", 1),
        "close_pattern": rf"(?={later}{head})|{_pattern(after.removesuffix(turns.call_stop).lstrip())}"
        rf"\s*(?:{re.escape(turns.call_stop)}|$)",
        "repeats": True,
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        **({"content": "xml-inline", "content_args": pairs} if pairs else {"content": "json"}),
    }


def _pairs(text: str) -> dict[str, Any] | None:
    """Make the patterns for arguments that are written one by one."""
    parts = re.search(r"probe_a(.*)probe_x.*probe_b(.*)7000(.*)probe_c.*probe_y(.*)", text, re.DOTALL)
    if not parts:
        return None
    to_text, to_number, to_next, to_end = parts.groups()
    key, as_json = f"(?P<key>{NAME})", {"name": "json", "args": {"allow_non_json": True}}
    if to_text == to_number + '"':
        following = rf"(?={_pattern(to_next)}{NAME}{_pattern(to_number)}|\s*$)"
        value = rf'(?P<value>"(?:\\.|[^"\\])*"|.*?){following}'
        return {"tag_pattern": key + _pattern(to_number) + value, "value_parser": as_json}
    end = re.sub(r"<[^<>\s]*$", "", os.path.commonprefix([to_next, to_end])).rstrip()
    pattern = f"{key}(?P<kind>{re.escape(to_text)}|{re.escape(to_number)})(?P<value>.*?){re.escape(end)}"
    by_kind = {"value_parser_by": {"group": "kind", "parsers": {to_number: as_json}}} if to_text != to_number else {}
    return {"tag_pattern": pattern, "value_parser": {"name": "text", "args": {"strip": False}}, **by_kind}


def _pattern(text: str) -> str:
    """Turn text into a pattern in which any spacing matches, and any call's id."""
    return re.sub(r"probe000\d", lambda _: r"[\w\-]*", r"\s*".join(map(re.escape, re.split(r"\s+", text))))
