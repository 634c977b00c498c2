"""The tools and calls of a model's rows, whose spelling Ollama loses on a request's way to the template."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from snaketune.data.records import Row
from snaketune.data.tools.json_schema import as_json_schemas

MOST = 256
"""Of schemas, and of orders of keys. Each is a branch that a request may have to try."""
CONVERSATIONS = ("messages", "prompt", "chosen", "rejected", "completion")
GO_ESCAPES = str.maketrans({each: f"\\u{ord(each):04x}" for each in "<>&\u2028\u2029"})


@dataclass(frozen=True)
class KnownTools:
    schemas: list[dict[str, Any]] = field(default_factory=list)
    key_orders: list[tuple[str, ...]] = field(default_factory=list)
    """For each set of keys in calls' arguments, its commonest order, unless that is the sorted one."""
    total: int = 0
    """The distinct schemas in the rows."""


def in_rows(rows: Iterable[Row]) -> KnownTools:
    """Collect the commonest schemas and orders of keys."""
    schemas, orders = Counter[str](), Counter[tuple[str, ...]]()
    for row in rows:
        schemas.update(json.dumps(tool) for tool in as_json_schemas(row.get("tools")) or ())
        messages = (message for key in CONVERSATIONS if isinstance(row.get(key), list) for message in row[key])
        for call in (call for message in messages for call in message.get("tool_calls", ())):
            orders.update(_key_orders(call["function"]["arguments"]))
    commonest: dict[frozenset[str], tuple[str, ...]] = {}
    for order, _ in orders.most_common():
        commonest.setdefault(frozenset(order), order)
    unsorted = [order for order in commonest.values() if list(order) != sorted(order)]
    return KnownTools([json.loads(text) for text, _ in schemas.most_common(MOST)], unsorted[:MOST], len(schemas))


def _key_orders(value: Any) -> Iterator[tuple[str, ...]]:
    if isinstance(value, dict):
        yield tuple(value)
    for each in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _key_orders(each)


def as_ollama_holds(tool: dict[str, Any]) -> list[str]:
    """Return the JSON that Ollama's template sees of a tool's function, in each form that its versions have had."""
    function = tool["function"]
    given = function["parameters"] if isinstance(function.get("parameters"), dict) else {}
    found = []
    for nested in (("properties", "required"), ("properties",), ()):
        properties = given.get("properties")
        parameters = {"type": given.get("type", "")} | _present(given, "$defs", "items", "required")
        parameters["properties"] = None
        if isinstance(properties, dict):
            parameters["properties"] = {name: _property(properties[name], nested) for name in sorted(properties)}
        held = {"name": function["name"], "description": function.get("description") or "", "parameters": parameters}
        found.append(json.dumps(held, ensure_ascii=False, separators=(",", ":")).translate(GO_ESCAPES))
    return list(dict.fromkeys(found))


def _property(given: Any, nested: tuple[str, ...]) -> dict[str, Any]:
    given = given if isinstance(given, dict) else {}
    others = [_property(each, nested) for each in given.get("anyOf") or ()]
    held: dict[str, Any] = {"anyOf": others} if others else {}
    held |= _present(given, "type", "items", "description", "enum")
    if "properties" in nested and isinstance(given.get("properties"), dict):
        held["properties"] = {name: _property(each, nested) for name, each in given["properties"].items()}
    return held | (_present(given, "required") if "required" in nested else {})


def _present(given: dict[str, Any], *keys: str) -> dict[str, Any]:
    """Go leaves out an empty field, sorts what it holds as a map, and writes 1.0 as 1."""

    def number(text: str) -> float:
        return int(value) if (value := float(text)).is_integer() else value

    wanted = [key for key in keys if given.get(key) not in (None, "", [])]
    return {key: json.loads(json.dumps(given[key], sort_keys=True), parse_float=number) for key in wanted}
