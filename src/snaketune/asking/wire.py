"""Between snaketune's messages and those of OpenAI's chat completions."""

import json
from collections import deque
from typing import Any

from snaketune.data.messages import Message, Reply, calls_of
from snaketune.data.records import Row
from snaketune.data.rows import before_last_reply
from snaketune.data.template_kwargs import COLUMN, template_kwargs
from snaketune.data.tool_schemas import as_json_schemas
from snaketune.errors import BadRow


def prompt(row: Row) -> dict[str, Any]:
    """Servers want an id on each call and on its result, which many datasets lack."""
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


def reply(message: dict[str, Any], stopped: bool) -> Reply:
    """A call that is malformed joins the content, as the text that it is."""
    content, given = message.get("content") or "", message.get("tool_calls") or []
    if isinstance(content, list):
        content = "".join(part.get("text") or "" for part in content)
    reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
    if not reasoning and "</think>" in content:
        reasoning, _, content = (part.strip() for part in content.replace("<think>", "", 1).rpartition("</think>"))
    try:
        calls = [{key: call[key] for key in ("type", "function")} for call in calls_of(given, "")]
    except BadRow:
        calls, content = [], text_of(content, given)
    return Reply(content, str(reasoning), calls, text_of(content, calls), stopped)


def text_of(content: str, calls: list[dict[str, Any]]) -> str:
    """For readers that take text only."""
    written = (f"<tool_call>{json.dumps(call.get('function'), ensure_ascii=False)}</tool_call>" for call in calls)
    return "\n".join(filter(None, (content, *written)))
