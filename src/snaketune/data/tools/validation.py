"""Checks a tool call against its tool's schema."""

import re
from typing import Any

from snaketune.data.tools.json_schema import as_json_schemas, with_json_types
from snaketune.errors import nearest


def schema_violation(call: dict[str, Any], tools: list[dict[str, Any]]) -> str:
    """Say how a call breaks its tool's schema. Return "" if it does not, or if the schema cannot be applied."""
    from jsonschema import Draft202012Validator, exceptions
    from referencing import Registry
    from referencing.exceptions import Unresolvable

    name, arguments = call["function"]["name"], call["function"]["arguments"]
    known = {tool["function"]["name"]: tool for tool in tools}
    if name not in known:
        return f"there is no tool '{name}'. {nearest(name, known)}"
    try:
        schema = with_json_types(as_json_schemas([known[name]]))[0]["function"].get("parameters") or {}
        listed = schema.get("properties", {})
        if "properties" in schema and not schema.get("additionalProperties"):
            for key in (key for key in arguments if key not in listed):
                return f"{name} has no argument '{key}'. {nearest(key, listed) if listed else 'It takes none.'}"
        nullable = [key for key, value in arguments.items() if value is None and listed.get(key, {}).get("nullable")]
        schema = schema | {"properties": listed | dict.fromkeys(nullable, True)}
        # With a registry of its own, the validator fetches no `$ref` from the network.
        error = exceptions.best_match(Draft202012Validator(schema, registry=Registry()).iter_errors(arguments))
    except (exceptions.UnknownType, Unresolvable, re.error, TypeError, AttributeError, ArithmeticError, RecursionError):
        return ""
    return f"{'.'.join(map(str, [name, *error.absolute_path]))}: {error.message[:200]}" if error else ""
