"""Reads a conversation in any usual spelling as the messages that chat templates expect."""

import re
from dataclasses import dataclass
from typing import Any

from snaketune.data.conversations import parts
from snaketune.data.conversations.parts import Content
from snaketune.data.images import values
from snaketune.data.json_values import parse, structured, text_of
from snaketune.data.messages import Message
from snaketune.data.records import fold
from snaketune.data.tools import calls
from snaketune.data.tracked_keys import TrackedKeys
from snaketune.data.unread_keys import is_ignored, settle, take_cache_marks
from snaketune.errors import BadRow

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", "function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response", "tool_response"), "tool"),
}
ITEMS = {"reasoning": "assistant", "function_call": "assistant", "function_call_output": "tool"}
"""Entries of OpenAI's Responses that have no role."""
LANGCHAIN = ("system", "human", "ai", "tool", "function", "chat")
HARMLESS = (
    *("id", "uuid", "message_id", "parent_id", "index", "timestamp", "created", "created_at", "metadata"),
    *("model", "usage", "usage_metadata", "response_metadata", "provider_specific_fields", "stop_sequence"),
    *("annotations", "logprobs", "phase", "artifact", "example", "eot", "ipython", *parts.SEALED),
)
ENDINGS = ("status", "finish_reason", "stop_reason", "done_reason")
CUT_OFF = ("incomplete", "in_progress", "length", "max_tokens")
FINISHED = ("completed", "stop", "end_turn", "stop_sequence", "tool_calls", "tool_use", "function_call")
WRITTEN_OUT = re.compile(r"""\[\s*\{(?=.*?(['"])(role|from)\1:\s*\1(system|user|human|assistant|gpt)\1)""", re.DOTALL)
"""Messages in a table's cell, however they are spaced or quoted."""


@dataclass
class Entry:
    """One entry of the list. Responses and ms-swift write a reply's reasoning, words and calls as several."""

    path: str
    role: str
    content: Content
    weight: int | None = None
    marks: Message | None = None
    """A result's name and id."""
    is_piece: bool = False
    is_cut_off: bool = False


def is_conversation(value: Any) -> bool:
    """Tell messages, or their JSON text, from plain text and other JSON."""
    first = value[0] if isinstance(value, list) and value else value
    if isinstance(value, str):
        return value.startswith(('[{"role"', '[{"from"', '[{"content"')) or WRITTEN_OUT.match(value) is not None
    if isinstance(first, str):
        return first.startswith("{")
    if not isinstance(first, dict):
        return False
    keys = TrackedKeys(first)
    has_content = "content" in keys or "data" in keys
    typed = keys.peek("type") in (*ITEMS, "constructor") or (keys.peek("type") in LANGCHAIN and has_content)
    return typed or any(name in keys for name in ("role", "from", "messages", "parts"))


def read_conversation(value: Any, field: str) -> list[Message]:
    """Read a list of messages, or its JSON text. It raises `BadRow`, naming `field`, for one that cannot be used."""
    if isinstance(value, str) and value.startswith("[{'"):
        raise BadRow("the messages are written as Python prints them", field, "write them as JSON, by json.dumps")
    items = structured(value, field)
    if isinstance(items, dict) and "messages" in items:
        whole = TrackedKeys(items, field, ("parallel_tool_calls", "tool_choice", *HARMLESS))
        items = whole.take("messages")
        settle(whole)
    items = [items] if isinstance(items, dict) else items
    if not isinstance(items, list) or not items:
        raise BadRow("should be a list of messages", field)
    entries: list[Entry] = []
    for entry in (entry for index, item in enumerate(items) for entry in _entries(item, f"{field}[{index}]")):
        last = entries[-1] if entries else None
        if last and _continues(last, entry):
            _join(last, entry)
        else:
            entries.append(entry)
    messages: list[Message] = []
    for entry in entries:
        if len(entry.content.results) == 1 and messages and len(messages[-1].get("tool_calls", ())) == 1:
            entry.content.results[0].pop("tool_call_id", None)  # its place says it all; stored rows have no id here
        messages += entry.content.results + _message(entry)
    return calls.in_call_order(messages, field)


def _continues(last: Entry, entry: Entry) -> bool:
    if not last.role == entry.role == "assistant":
        return False
    return last.is_piece or (entry.is_piece and bool(entry.content.calls))


def _join(last: Entry, entry: Entry) -> None:
    """Add the next piece to a reply. Reasoning that has no weight of its own takes the reply's."""
    weights = set[int | None]()
    for each in (last, entry):
        said = each.content.text or each.content.calls or each.weight is not None
        weights |= {1 if each.weight is None else each.weight} if said else set()
    last.weight = _one_weight(weights, entry.path)
    last.content.add_text(entry.content.text)
    last.content.up_to_last_image += entry.content.up_to_last_image
    last.content.reasoning = parts.joined(last.content.reasoning, entry.content.reasoning)
    last.content.calls += entry.content.calls
    last.content.results += entry.content.results
    last.is_piece, last.is_cut_off = entry.is_piece, last.is_cut_off or entry.is_cut_off


def _one_weight(weights: set[int | None], path: str) -> int | None:
    if 0 in weights and len(weights) > 1:
        raise BadRow("only a part of the reply is to be trained", path, "give all of it one weight")
    return 0 if 0 in weights else 1 if 1 in weights else None


def _entries(item: Any, path: str) -> list[Entry]:
    """Read an item of the list. In ms-swift's kind of ShareGPT, one holds a question and its reply."""
    if not (isinstance(item, dict) and "human" in item and "assistant" in item and "role" not in item):
        return [_entry(item, path)]
    keys = TrackedKeys(item, path, HARMLESS)
    said = {role: keys.take(role) for role in ("system", "human", "assistant")}
    settle(keys, in_reply=True)
    return [
        _entry({"role": role, "content": text}, keys.at(role))
        for role, text in said.items()
        if text or role != "system"
    ]


def _entry(item: Any, path: str) -> Entry:
    item = parse(item, path) if isinstance(item, str) and item.startswith("{") else item
    if isinstance(item, list | tuple) and len(item) == 2 and isinstance(item[0], str) and fold(item[0]) in ROLES:
        item = {"role": item[0], "content": item[1]}
    if not isinstance(item, dict):
        raise BadRow("a message should have a role and content", path)
    if len(item) == 2 and item.get("role") in ("system", "user", "assistant") and isinstance(item.get("content"), str):
        return Entry(path, item["role"], Content(item["content"]))  # the commonest case, quickly
    keys, spoken_as = _opened(TrackedKeys(item, path, HARMLESS))
    if spoken_as in ITEMS and "role" not in keys and "from" not in keys:
        parts.read_part(TrackedKeys(item, path, parts.HARMLESS), content := Content())
        weight = _one_weight(content.weights, path)
        return Entry(path, ITEMS[spoken_as], content, weight, is_piece=True, is_cut_off=keys.peek("status") in CUT_OFF)
    if spoken_as not in ROLES:
        if "type" in keys and "role" not in keys and "from" not in keys:
            raise BadRow("an item is no message, reasoning, function call or result", path, f"type '{spoken_as:.40}'")
        raise BadRow("unknown role", path, f"'{spoken_as:.40}'; use system, user, assistant or tool")
    entry = Entry(path, ROLES[spoken_as], Content(), is_piece=spoken_as == "tool_call")
    has_content = _take_content(keys, spoken_as, entry)
    _take_beside_content(keys, entry)
    take_cache_marks(keys)
    has_content = has_content or bool(entry.content.calls or entry.content.text)
    settle(keys, "" if has_content else "content", in_reply=entry.role == "assistant")
    return entry


def _opened(keys: TrackedKeys) -> tuple[TrackedKeys, str]:
    """Return the message inside LangChain's wrappers, if there are any, and its role or type."""
    kind = keys.peek("type")
    if kind in LANGCHAIN and isinstance(keys.peek("data"), dict):
        keys.take("type")
        keys = keys.child("data", HARMLESS)
    elif kind == "constructor" and isinstance(keys.peek("kwargs"), dict) and isinstance(keys.peek("id"), list):
        keys.take("type"), keys.take("lc")
        kind = "".join(map(str, keys.peek("id")[-1:])).lower().removesuffix("message")
        keys = keys.child("kwargs", HARMLESS)
    role = keys.take("role", "from")
    if role is None or keys.peek("type") in ("message", "text", *LANGCHAIN):
        keys.take("type")
    return keys, fold(str(role or kind or ("user" if "parts" in keys else "")))


def _take_content(keys: TrackedKeys, spoken_as: str, entry: Entry) -> bool:
    """Take a message's content, and tell whether it has any."""
    content, at = entry.content, keys.at("content")
    value = keys.take("content", "value", "text", *(("output",) if entry.role == "tool" else ()))
    if "images" in keys and not is_ignored("images"):  # Ollama's
        for image in values.listed(keys.take("images"), keys.at("images")):
            content.add_image(image)
    if value is None and "parts" in keys:
        parts.read_parts(keys.take("parts"), keys.at("parts"), content)
        return True
    if spoken_as in ("function_call", "tool_call"):
        content.calls = calls.read_calls(value, keys.path)
    elif parts.are_parts(value, in_result=entry.role == "tool"):
        parts.read_parts(value, at, content)
    else:
        content.text = parts.result_text(value, at) if entry.role == "tool" else text_of(value, at)
    return value is not None


def _take_beside_content(keys: TrackedKeys, entry: Entry) -> None:
    content = entry.content
    for source in (keys, *([keys.child("additional_kwargs")] if "additional_kwargs" in keys else [])):
        thought = parts.text_in(source.take("reasoning_content", *parts.THOUGHTS), source.at("reasoning"))
        if thought != content.reasoning:
            content.reasoning = parts.joined(thought, content.reasoning)
        if thought:
            _take_repeats(source, thought)
        # LangChain keeps the provider's own spelling of each call beside its own.
        name = "tool_calls" if source.peek("tool_calls") else "function_call"
        made = calls.read_calls(source.take(name), source.at(name))
        content.calls = calls.merged(made, content.calls) if source is keys else calls.merged(content.calls, made)
        if not content.text:
            content.text = text_of(source.take("refusal"), source.at("refusal"))
    if keys.peek("invalid_tool_calls"):
        raise BadRow("the reply has a malformed call", keys.at("invalid_tool_calls"), "mend it, or remove the row")
    if entry.role == "assistant":
        own = parts.take_weight(keys)
        entry.weight = _one_weight({own if each is None else each for each in content.weights or {None}}, keys.path)
        entry.weight = 0 if own == 0 else entry.weight
        about = keys.peek("response_metadata")  # LangChain's
        for source in (keys, *([TrackedKeys(about)] if isinstance(about, dict) else [])):
            for name in ENDINGS:
                if (ending := str(source.peek(name)).lower()) in (*CUT_OFF, *FINISHED) and source.take(name):
                    entry.is_cut_off |= ending in CUT_OFF
        return
    keys.pass_over(*parts.WEIGHTS, "masked")  # only replies are trained, whatever these say
    parts.take_outcome(keys)
    if entry.role == "tool":
        marks = {"name": keys.take("name"), "tool_call_id": keys.take(*calls.IDS[:-1])}
        entry.marks = {key: mark for key, mark in marks.items() if mark is not None}


def _take_repeats(keys: TrackedKeys, thought: str) -> None:
    """Take the blocks in which routers repeat a reply's reasoning. Text that it lacks is left to be named."""
    for name in ("reasoning_details", "thinking_blocks"):
        for index, block in enumerate(keys.take(name) if isinstance(keys.peek(name), list) else ()):
            repeat = keys.open(
                block, f"{keys.at(name)}[{index}]", ("type", "id", "index", "format", "data", *parts.SEALED)
            )
            for key in ("text", "summary", "thinking"):
                if str(repeat.peek(key)).strip() in thought:
                    repeat.take(key)


def _message(entry: Entry) -> list[Message]:
    """Return an entry's own message: none if it only carries results, or is an empty system message."""
    content, path = entry.content, entry.path
    message: Message = {"role": entry.role, "content": content.whole}
    is_blank = not content.text.strip() and not content.calls and not content.up_to_last_image
    if content.up_to_last_image and entry.role != "user":
        raise BadRow("only a user's message can hold an image", path)
    if entry.role != "assistant" and (content.calls or content.reasoning):
        raise BadRow("only the assistant can reason or call a tool", path)
    if is_blank and not content.reasoning and (content.results or entry.role == "system"):
        return []
    if entry.role == "user" and is_blank:
        raise BadRow("the user's message is empty", path)
    if entry.role != "assistant":
        return [message | (entry.marks or {})]
    if content.results and content.calls:
        raise BadRow("a reply holds both calls and results", path, "give the results a message of their own")
    if entry.weight != 0 and is_blank:
        raise BadRow("the reply is empty", path, "write one, or give it weight 0")
    if entry.weight != 0 and entry.is_cut_off:
        raise BadRow("the reply is marked as cut off", path, "finish it, or give it weight 0")
    extras = {"reasoning_content": content.reasoning, "tool_calls": content.calls}
    return [
        message | {key: value for key, value in extras.items() if value} | ({"weight": 0} if entry.weight == 0 else {})
    ]
