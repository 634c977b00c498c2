"""Reads off a chat template the fixed text between a conversation's parts, so that another language can write it.

A conversation is a series of parts: the system message, each tool, a question, a thought, words, a call's name and
its arguments, a result. In most templates the text between two parts depends on their kinds alone. Probes find that
text, and a feature is taken only if all its probes agree with each other and with those before.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import count, pairwise, product
from typing import Any

from snaketune.data.messages import Message
from snaketune.errors import BadRow
from snaketune.tokens.probes import schema
from snaketune.tokens.turns import Turns

START, NO_SYSTEM, END = "start", "no system", "end"
"""`NO_SYSTEM` is the start of a request whose system message is empty."""
KINDS = ("system", "tool", "question", "thought", "words", "name", "arguments", "result", "later system")
PLAIN = "plain"
ROLES = {"e": "system", "s": "system", "u": "user", "t": "tool"}
REPLIES = {
    "a": (0, 1, 0),
    "r": (1, 1, 0),
    "c": (0, 0, 1),
    "C": (0, 0, 2),
    "w": (0, 1, 1),
    "x": (1, 0, 1),
    "y": (1, 1, 1),
}
"""By its letter in a probe: a reply's thoughts, words and calls."""
CHAT = ("u", "uau", "uauau")
CALLS = (*CHAT, "uct", "uCtt", "uctct", "uctau", "uctauct", "uwt", "uctwt", "uwtau")
EXTRAS = (
    *(("au", "auau"), ("uasu", "uasuau"), ("ucu",), ("uctu",)),
    *(("uru", "ururu", "uauru"), ("uxt", "uyt", "uxtxt", "uxtyt", "uxtru", "uytau", "uruxt"), ("ru",)),
)
"""Each is tried by itself: an opening reply, a later system message, a question amid calls, and reasoning."""
TOOL_STYLES = list(product((False, True), (None, 2, 4)))
"""Whether the function stands alone, and the indent of its JSON."""


@dataclass
class TemplateLayout:
    between: dict[tuple[bool, str, str], str] = field(default_factory=dict)
    """By whether there are tools, and the kinds before and after."""
    spelling: dict[tuple[bool, str, str, bool], str] = field(default_factory=dict)
    """One of `_spellings`, by the same and by whether a call follows. A template may trim two parts as one text."""
    shown: dict[tuple[str, bool, bool], bool] = field(default_factory=dict)
    """Whether thoughts and words appear: by kind, whether they follow the last question, and whether a call does."""
    tool_style: tuple[bool, int | None] = (False, None)
    tools_first: bool = False
    """They stand before the system message."""

    @property
    def has_tools(self) -> bool:
        return any(tools for tools, _, _ in self.between)

    def tool_text(self, tool: dict[str, Any]) -> str:
        alone, indent = self.tool_style
        return json.dumps(tool["function"] if alone else tool, ensure_ascii=False, indent=indent)


def read(turns: Turns, bos: str) -> TemplateLayout | None:
    """Return the layout of all that the template can show in this way, or None if plain chat has none."""
    if not (found := _extended(TemplateLayout(), turns, bos, CHAT, 0)):
        return None
    for style, first in product(TOOL_STYLES, (False, True)):
        tried = _extended(replace(found, tool_style=style, tools_first=first), turns, bos, CALLS, 2)
        if tried and (tried := _extended(tried, turns, bos, CHAT, 1)):
            found = tried
            break
    for probes, tools in product(EXTRAS, (0, 1) if found.has_tools else (0,)):
        found = _extended(found, turns, bos, probes, tools) or found
    if found.has_tools:  # earlier calls, in a request that offers no tools
        found = _extended(found, turns, bos, CALLS, 0) or found
    return found


def _extended(
    layout: TemplateLayout, turns: Turns, bos: str, probes: tuple[str, ...], tools: int
) -> TemplateLayout | None:
    """Return a copy that has learnt these probes, unless one contradicts it. The template may refuse a probe."""
    found = replace(layout, between=dict(layout.between), spelling=dict(layout.spelling), shown=dict(layout.shown))
    schemas = [schema(f"probe_tool_{number}", {"type": "object", "properties": {}}) for number in range(tools)]
    for opening, probe in product(("", "s", "e"), probes):
        messages = list(_messages(opening + probe))
        try:
            text = turns.render(messages, schemas or None, True).removeprefix(bos)
        except BadRow:
            if opening == "s" or probe not in CHAT:
                continue
            return None
        if not _learn(found, text, messages, schemas, NO_SYSTEM if opening == "e" else START):
            return None
    return found


def _messages(letters: str) -> Iterator[Message]:
    """Each text is another, with tabs round it and a quote, which show how the template spells it."""
    numbers, waiting = count(), list[Message]()

    def text() -> str:
        return f'\tprobe"{next(numbers)}.\t'

    for letter in letters:
        if letter in ROLES:
            call = waiting.pop(0) if letter == "t" else None
            answers = {"name": call["function"]["name"], "tool_call_id": call["id"]} if call else {}
            yield {"role": ROLES[letter], "content": "" if letter == "e" else text()} | answers
            continue
        thinks, says, calls = REPLIES[letter]
        functions = {n: {"name": f"probe_{n}_", "arguments": {"a": n, "b": "c"}} for n in map(next, [numbers] * calls)}
        waiting = [{"id": f"probe{n:04}", "type": "function", "function": each} for n, each in functions.items()]
        extras = {"reasoning_content": text() if thinks else "", "tool_calls": list(waiting)}
        yield {"role": "assistant", "content": text() if says else ""} | {k: v for k, v in extras.items() if v}


def _learn(layout: TemplateLayout, text: str, messages: list[Message], tools: list[Any], start: str) -> bool:
    kinds, gaps = [start], []
    for kind, value, place in _parts(messages, tools, layout.tools_first):
        spelt = _spellings(layout, kind, value)
        way = next((way for way, each in spelt.items() if each in text), None)
        if place and layout.shown.setdefault((kind, place[0], place[1]), bool(way)) != bool(way):
            return False
        if way is None and place and (kind == "thought" or place[1]):  # training drops or refuses these too
            continue
        key = (bool(tools), kinds[-1], kind, bool(place and place[1]))
        if way is None or layout.spelling.setdefault(key, way) != way:
            return False
        gap, _, text = text.partition(spelt[way])
        kinds.append(kind)
        gaps.append(gap)
    return all(
        not re.search(r'probe("\d|_\d|\d{4}|_tool_)', gap)
        and layout.between.setdefault((bool(tools), *pair), gap) == gap
        for pair, gap in zip(pairwise([*kinds, END]), [*gaps, text], strict=True)
    )


def _parts(messages: list[Message], tools: list[Any], tools_first: bool) -> Iterator[tuple[str, Any, Any]]:
    """Yield each part's kind and value, and for a part that a template may leave out, its place in `shown`."""
    opens = messages[0]["role"] == "system"
    system = [("system", messages[0]["content"], None)] if opens and messages[0]["content"] else []
    listed = [("tool", tool, None) for tool in tools]
    yield from listed + system if tools_first else system + listed
    asked = max(at for at, message in enumerate(messages) if message["role"] == "user")
    for at, message in list(enumerate(messages))[opens:]:
        if message["role"] != "assistant":
            kind = {"system": "later system", "user": "question", "tool": "result"}[message["role"]]
            yield kind, message["content"], None
            continue
        place = (at > asked, "tool_calls" in message)
        for kind, key in (("thought", "reasoning_content"), ("words", "content")):
            if message.get(key):
                yield kind, message[key], place
        for call in message.get("tool_calls", ()):
            yield "name", call["function"]["name"], None
            yield "arguments", call["function"]["arguments"], None


def _spellings(layout: TemplateLayout, kind: str, value: Any) -> dict[str, str]:
    """Return each way of writing the value, by its name in spellings.gotmpl, the longest first."""
    if not isinstance(value, str):
        return {PLAIN: layout.tool_text(value) if kind == "tool" else json.dumps(value)}
    trimmed = {"trimmed at the start": value.lstrip(), "trimmed at the end": value.rstrip(), "trimmed": value.strip()}
    return {PLAIN: value, "quoted": json.dumps(value)} | trimmed
