"""Converts between snaketune's messages and those of OpenAI's chat completions."""

import json
from collections import deque
from typing import Any

from snaketune.data.images import files, pixels
from snaketune.data.messages import Message
from snaketune.data.records import Row
from snaketune.data.rows import before_last_reply
from snaketune.data.template_kwargs import COLUMN, template_kwargs
from snaketune.data.tools.json_schema import as_json_schemas
from snaketune.errors import BadRow


def prompt(row: Row) -> dict[str, Any]:
    """Write a row's prompt as a request's fields. Each call and its result get an id, which many datasets lack."""
    messages, waiting = list[Message](), deque[str]()
    for index, message in enumerate(before_last_reply(row)):
        sent = {"role": message["role"], "content": message["content"]}
        if calls := message.get("tool_calls"):
            waiting = deque(call.get("id") or f"c{index:05d}{number:03d}" for number, call in enumerate(calls))
            sent["tool_calls"] = [_call(call["function"], name) for call, name in zip(calls, waiting, strict=True)]
        elif message["role"] == "tool":
            sent["tool_call_id"] = message["tool_call_id"] if message.get("tool_call_id") in waiting else _next(waiting)
        messages.append(sent)
    if not messages:
        raise BadRow("the row has no prompt")
    beside = {"tools": as_json_schemas(row.get("tools")), COLUMN: template_kwargs(row)}
    return {"messages": messages} | {key: value for key, value in beside.items() if value}


def _next(waiting: deque[str]) -> str:
    return waiting.popleft() if len(waiting) > 1 else waiting[0] if waiting else "c00000000"


def _call(function: dict[str, Any], name: str) -> dict[str, Any]:
    arguments = json.dumps(function["arguments"], ensure_ascii=False)
    return {"id": name, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def with_image_data(messages: list[Message]) -> list[Message]:
    """Put each image's bytes in the place of its name, which alone is in a request's key."""

    def sent(part: dict[str, Any]) -> dict[str, Any]:
        if part.get("type") != "image":
            return part
        return {"type": "image_url", "image_url": {"url": pixels.as_data_uri(files.read(part["image"]))}}

    return [
        m | {"content": list(map(sent, m["content"]))} if isinstance(m.get("content"), list) else m for m in messages
    ]


def as_sent(messages: list[Message], sent: dict[int, Message]) -> list[Message]:
    """Put the server's own messages, with their reasoning, signatures and call ids, in the numbered places."""
    found, names = list[Message](), dict[str, str]()
    for index, ours in enumerate(messages):
        theirs = {key: value for key, value in sent.get(index, {}).items() if value not in (None, [])}
        given, calls = theirs.pop("tool_calls", []), ours.get("tool_calls", [])
        theirs.pop("function_call", None)
        if len(given) != len(calls):  # a malformed call has become text, and has no result
            theirs.pop("content", None)
        elif calls:
            theirs["tool_calls"] = [
                call | own | {"id": own.get("id") or call["id"]} for call, own in zip(calls, given, strict=True)
            ]
            names |= {call["id"]: own["id"] for call, own in zip(calls, theirs["tool_calls"], strict=True)}
        if ours.get("tool_call_id") in names:
            theirs["tool_call_id"] = names[ours["tool_call_id"]]
        found.append(ours | theirs)
    return found


def text_of(content: str, calls: list[dict[str, Any]]) -> str:
    """Write a reply and its calls as one text, for readers that take nothing else."""
    written = (f"<tool_call>{json.dumps(call.get('function'), ensure_ascii=False)}</tool_call>" for call in calls)
    return "\n".join(filter(None, (content, *written)))
