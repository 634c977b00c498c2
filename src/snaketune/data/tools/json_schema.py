"""Rewrites tools' parameters as strict JSON Schema, for the templates, parsers and validators that need it."""

import re
from typing import Any

TYPES = {
    **{"str": "string", "int": "integer", "float": "number", "bool": "boolean", "dict": "object"},
    **dict.fromkeys(("list", "tuple", "set"), "array"),
}


def as_json_schemas(tools: list[dict[str, Any]] | None) -> list[dict[str, Any]] | None:
    """Rewrite parameters that are listed by name, with Python's types, as a JSON schema."""
    return tools and [tool | {"function": _function(tool["function"])} for tool in tools]


def completed(tools: list[dict[str, Any]] | None) -> list[dict[str, Any]] | None:
    """Spell out an empty description and empty parameters for each tool that has none."""
    empty = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return tools and [
        tool | {"function": tool["function"] | {key: tool["function"].get(key) or empty[key] for key in empty}}
        for tool in tools
    ]


def with_json_types(value: Any) -> Any:
    """Replace Python's names of types by JSON's, by which a parser tells the number 2 from the text."""
    if isinstance(value, list):
        return list(map(with_json_types, value))
    if not isinstance(value, dict):
        return value
    return {
        key: TYPES.get(part.lower(), part) if key == "type" and isinstance(part, str) else with_json_types(part)
        for key, part in value.items()
    }


def _function(function: dict[str, Any]) -> dict[str, Any]:
    listed = function.get("parameters")
    if not isinstance(listed, dict) or not listed or not all(isinstance(each, dict) for each in listed.values()):
        return function
    if "properties" in listed and not isinstance(listed["properties"].get("type"), str):
        return function
    properties, required = {}, []
    for name, parameter in listed.items():
        spelt = str(parameter.get("type", "str")).lower()
        kind = re.split(r"\W", spelt.removeprefix("optional["))[0]
        properties[name] = {key: value for key, value in parameter.items() if key != "required"}
        properties[name]["type"] = TYPES.get(kind, kind)
        if parameter.get("required", "optional" not in spelt and "default" not in parameter):
            required.append(name)
    return function | {"parameters": {"type": "object", "properties": properties, "required": required}}
