"""Conversations in any usual spelling, as the messages that chat templates expect."""

from typing import Any, NamedTuple

from snaketune.data.json_files import SpeltFloat, parse
from snaketune.data.records import fold
from snaketune.errors import BadRow

Message = dict[str, Any]

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bot", "model", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response"), "tool"),
}
WEIGHT_KEYS = ("weight", "loss_weight", "train", "training")


class Reply(NamedTuple):
    """What a model generated, in its parts."""

    content: str
    reasoning: str
    tool_calls: list[dict[str, Any]]
    text: str
    """All of it as it was generated, but for the stop token."""
    stopped: bool

    @property
    def message(self) -> Message:
        extras = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.content} | {key: part for key, part in extras.items() if part}


def text_of(value: Any, field: str) -> str:
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float):
        return value.spelling if isinstance(value, SpeltFloat) else str(value)
    raise BadRow("is not text", field, "to train on JSON, write it as a string")


def structured(value: Any, field: str) -> Any:
    """A value that may be stored as a JSON string, parsed once."""
    return parse(value, field) if isinstance(value, str) else value


def conversation(value: Any, field: str) -> list[Message]:
    items = structured(value, field)
    if isinstance(items, dict):
        items = items.get("messages", [items])
    if not isinstance(items, list) or not items:
        raise BadRow("should be a list of messages", field)
    return [message for index, item in enumerate(items) for message in _messages(item, f"{field}[{index}]")]


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight", 1) != 0


def tools_of(value: Any, field: str) -> list[dict[str, Any]]:
    tools = structured(value, field) if value else []
    tools = [structured(tool, field) for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) and isinstance(tool.get("function", tool), dict) for tool in tools):
        raise BadRow("should be a list of tool schemas", field)
    if not all(isinstance(tool.get("function", tool).get("name"), str) for tool in tools):
        raise BadRow("a tool has no name", field)
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def _messages(item: Any, field: str) -> list[Message]:
    """One message; several where it carries the results of tools as parts."""
    item = parse(item, field) if isinstance(item, str) and item.startswith("{") else item
    if not isinstance(item, dict):
        raise BadRow("a message should have a role and content", field)
    item = {fold(key): value for key, value in item.items() if value is not None}
    spoken_as = fold(str(item.get("role", item.get("from", ""))))
    if spoken_as not in ROLES:
        raise BadRow("unknown role", field, f"'{spoken_as}'; use system, user, assistant or tool")
    role = ROLES[spoken_as]
    content = item.get("content", item.get("value", item.get("text")))
    reasoning = text_of(item.get("reasoning_content", item.get("reasoning", item.get("thinking"))), field)
    calls = calls_of(item.get("tool_calls") or item.get("function_call"), f"{field}.tool_calls")
    results: list[Message] = []
    if spoken_as == "function_call":
        calls, content = calls_of(content, field), ""
    elif isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        texts = []
        for part in content:
            payload = part.get("text", part.get("value", part.get("thinking", part.get("content"))))
            if part["type"] in ("text", "input_text", "output_text"):
                texts.append(text_of(payload, field))
            elif part["type"] in ("reasoning", "thinking"):
                reasoning += text_of(payload, field)
            elif part["type"] in ("tool_call", "tool_use"):
                calls += calls_of(part if payload is None else payload, field)
            elif part["type"] == "tool_result":
                results += _messages({"role": "tool", "content": payload}, field)
            else:
                raise BadRow("a content part is not text", field, f"type '{part['type']}'; only text is trained")
        content = "".join(texts)
    message: Message = {"role": role, "content": text_of(content, f"{field}.content")}
    if role == "assistant":
        weight = next((item[key] for key in WEIGHT_KEYS if key in item), not item.get("masked"))
        if weight not in (0, 1):
            raise BadRow("a weight should be 0 or 1", field, f"not {weight!r:.20}")
        extras = {"reasoning_content": reasoning, "tool_calls": calls}
        message |= {key: value for key, value in extras.items() if value} | ({} if weight else {"weight": 0})
        if weight and not calls and not message["content"].strip():
            raise BadRow("the reply is empty", field, "write one, or give it weight 0")
    elif calls or reasoning:
        raise BadRow("only the assistant can reason or call a tool", field)
    elif role == "tool":
        message |= {key: item[key] for key in ("name", "tool_call_id") if key in item}
    elif not message["content"].strip():
        if role == "user" and not results:
            raise BadRow("the user's message is empty", field)
        return results
    return [*results, message]


def calls_of(value: Any, field: str) -> list[dict[str, Any]]:
    given = structured(value, field) if value else []
    calls = []
    for call in given if isinstance(given, list) else [given]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadRow("a tool call has no name", field)
        written = function.get("arguments", function.get("input", function.get("parameters")))
        arguments = structured(written or {}, f"{field}.arguments")
        if not isinstance(arguments, dict):
            raise BadRow("should be a JSON object", f"{field}.arguments")
        identity = {"id": call["id"]} if call.get("id") else {}
        calls.append(identity | {"type": "function", "function": {"name": function["name"], "arguments": arguments}})
    return calls
