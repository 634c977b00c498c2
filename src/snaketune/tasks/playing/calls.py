"""Checks a model's tool calls, and runs those whose tools are functions. What is wrong goes back as a message."""

import inspect
import json
from typing import Any

from snaketune.data.functions import EPISODE, Function
from snaketune.data.messages import Message
from snaketune.data.tool_schemas import as_json_schemas, with_json_types
from snaketune.errors import nearest
from snaketune.tasks.playing.forms import Episode, awaited

UNREADABLE: Message = {"role": "user", "content": "Error: that tool call is malformed. Write it again."}
NOT_RUN = "Error: not run, since another call of this reply is malformed."


def fault_of(call: dict[str, Any], tools: list[dict[str, Any]]) -> str:
    """Nothing, if it suits its tool's schema."""
    from jsonschema import Draft202012Validator, exceptions

    name, arguments = call["function"]["name"], call["function"]["arguments"]
    known = {tool["function"]["name"]: tool["function"] for tool in with_json_types(as_json_schemas(tools))}
    if name not in known:
        return f"Error: there is no tool '{name}'. {nearest(name, known)}"
    schema = known[name].get("parameters") or {}
    listed = schema.get("properties", {})
    if "properties" in schema and not schema.get("additionalProperties"):
        for key in (key for key in arguments if key not in listed):
            return f"Error: {name} has no argument '{key}'. {nearest(key, listed) if listed else 'It takes none.'}"
    nullable = [key for key, value in arguments.items() if value is None and listed.get(key, {}).get("nullable")]
    schema = schema | {"properties": listed | dict.fromkeys(nullable, True)}
    try:
        error = exceptions.best_match(Draft202012Validator(schema).iter_errors(arguments))
    except exceptions.UnknownType:
        return ""
    return f"Error: {'.'.join(map(str, [name, *error.absolute_path]))}: {error.message[:200]}" if error else ""


def run(function: Function, arguments: dict[str, Any], episode: Episode) -> str:
    own = {EPISODE: episode} if EPISODE in inspect.signature(function).parameters else {}
    found = awaited(function(**arguments | own))
    return json.dumps(found, ensure_ascii=False, default=str) if isinstance(found, dict | list) else str(found)


def result(call: dict[str, Any], text: str) -> Message:
    return {"role": "tool", "content": text, "name": call["function"]["name"]}
