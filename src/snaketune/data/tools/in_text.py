"""Reads the schemas, calls and results that a dataset wrote into its messages' text.

Left as text they would stand beside the template's own, and in the form of the model that the dataset was made for.
"""

import ast
import json
import re
from typing import Any

from snaketune.data.json_values import parse
from snaketune.data.messages import MESSAGE_LISTS, Message, messages_of
from snaketune.data.records import Row
from snaketune.data.tools.calls import in_call_order, merged, read_calls
from snaketune.data.tools.schemas import read_tools
from snaketune.errors import BadRow

SCHEMAS = re.compile(r"<tools>\s*([\[{].*?)</tools>", re.DOTALL)
CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
RESULT = re.compile(r"<tool_response>(.*?)</tool_response>", re.DOTALL)
TAGGED = re.compile(r"<(tools|tool_call|tool_response)>.*?</\1>", re.DOTALL)
CALL_KEYS = {"id", "type", "function", "name", "arguments", "parameters"}
SENTENCE_END = re.compile(r"(?<=[.!?] )|(?<=\n)")


def read(row: Row, tools: list[dict[str, Any]]) -> Row:
    """Return the row with its tool tags read. It raises `BadRow` if what stands between the tags cannot be.

    `tools` are for a row that has none. A row with no schema and no result has only text, and is returned as it is.
    """
    messages = messages_of(row)
    system = messages[0]["content"] if messages and messages[0]["role"] == "system" else ""
    written = [tool for found in SCHEMAS.findall(system) for tool in read_tools(_values(found), "<tools>")]
    own = row.get("tools", [])
    tools = own + [tool for tool in written if _name(tool) not in map(_name, own)] or tools
    if not tools and not any(message["role"] == "tool" for message in messages):
        return row
    names = set(map(_name, tools))
    made = {
        key: in_call_order([each for message in row[key] for each in _messages(message, names)], key)
        for key in MESSAGE_LISTS
        if isinstance(row.get(key), list)
    }
    return row | made | ({"tools": tools} if written else {})


def _name(tool: dict[str, Any]) -> str:
    return tool["function"]["name"]


def _messages(message: Message, names: set[str]) -> list[Message]:
    role, content = message["role"], message["content"]
    if isinstance(content, list):  # a user's, with images
        return [message]
    if role == "system" and SCHEMAS.search(content):
        return [message | {"content": rest}] if (rest := _without_tools(content)) else []
    if role == "assistant":
        return [_with_calls(message, names)]
    if role != "system" and (results := RESULT.findall(content)) and not RESULT.sub("", content).strip():
        own = message if len(results) == 1 else {}
        return [{"role": "tool"} | _named(text) | own | {"role": "tool", "content": text.strip()} for text in results]
    return [message]


def _without_tools(system: str) -> str:
    """Remove the schemas, and the sentences that explain the tags, since the template explains its own."""
    marked = TAGGED.sub("\0", SCHEMAS.sub("\n", system))
    return "".join(sentence for sentence in SENTENCE_END.split(marked) if "\0" not in sentence).strip()


def _with_calls(message: Message, names: set[str]) -> Message:
    thought, mark, said = message["content"].rpartition("</think>")
    if tagged := CALL.findall(said):
        calls, said = read_calls([call for text in tagged for call in _values(text)], "<tool_call>"), CALL.sub("", said)
    elif calls := _bare_calls(said, names):
        said = ""
    else:
        return message
    calls = merged(message.get("tool_calls", []), calls)
    return message | {"content": (thought + mark + said).strip(), "tool_calls": calls}


def _bare_calls(text: str, names: set[str]) -> list[dict[str, Any]]:
    """A reply that is nothing but JSON is a list of calls only if each has arguments and names one of the tools."""
    if not text.lstrip().startswith(("[", "{")) or not ("arguments" in text or "parameters" in text):
        return []
    try:
        values = _values(text)
        calls = read_calls(values, "") if all(isinstance(v, dict) and v.keys() <= CALL_KEYS for v in values) else []
    except BadRow:
        return []
    return calls if all(_name(call) in names for call in calls) else []


def _named(result: str) -> dict[str, str]:
    try:
        value = parse(result)
    except BadRow:
        return {}
    return {"name": value["name"]} if isinstance(value, dict) and value.keys() == {"name", "content"} else {}


def _values(text: str) -> list[Any]:
    """Parse one value, a list, or one on each line; as JSON or as Python prints them."""
    try:
        value = _value(text)
    except BadRow:
        return [_value(line) for line in text.strip().splitlines() or [""]]
    return value if isinstance(value, list) else [value]


def _value(text: str) -> Any:
    try:
        return parse(text)
    except BadRow as fault:
        try:
            return parse(json.dumps(ast.literal_eval(text.strip())))
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise fault from None
