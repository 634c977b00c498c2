"""Reads a JSON schema off replies: the types and keys that they have, and no others.

No text becomes an `enum`, since rows cannot show that a list of values is complete.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import combinations
from typing import Any

MAX_FIELDS = 500
TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer", float: "number"}


def infer(replies: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Return the schema of values, each given with its place. It raises `ValueError` if they have none."""
    root, fields = _Field(), 0
    for place, value in replies:
        if (fields := fields + root.add(value)) > MAX_FIELDS:
            raise ValueError(
                f"by {place} the training rows have more than {MAX_FIELDS} different keys, so those are probably data, "
                "and no schema can be read off them"
            )
    if not root.types:
        raise ValueError("no training row has a reply to read a schema off")
    return root.schema()


def mixed_fields(schema: dict[str, Any], path: str = "") -> Iterator[str]:
    """Yield the paths at which an inferred schema has both text and another plain value, as after an `n/a`."""
    if isinstance(types := schema["type"], list) and "string" in types and {"integer", "number", "boolean"} & {*types}:
        yield path or "the whole reply"
    for key, inner in schema.get("properties", {}).items():
        yield from mixed_fields(inner, f"{path}.{key}" if path else key)
    if "items" in schema:
        yield from mixed_fields(schema["items"], f"{path}[]")


class _Field:
    """What has been seen at one place within the replies."""

    def __init__(self) -> None:
        self.types = Counter[str]()
        self.properties: dict[str, _Field] = {}
        self.items: _Field | None = None
        self.before = Counter[tuple[str, str]]()
        """How often one key came before another."""

    def add(self, value: Any) -> int:
        """Note a value, and return the number of its keys, at any depth, that are new."""
        self.types[next((name for kind, name in TYPES.items() if isinstance(value, kind)), "null")] += 1
        if isinstance(value, list) and value:
            self.items = self.items or _Field()
            return sum(map(self.items.add, value))
        if not isinstance(value, dict):
            return 0
        new = [key for key in value if key not in self.properties]
        self.properties |= {key: _Field() for key in new}
        self.before.update(combinations(list(value)[:MAX_FIELDS], 2))
        return len(new) + sum(self.properties[key].add(item) for key, item in value.items())

    def schema(self) -> dict[str, Any]:
        types = [name for name in (*TYPES.values(), "null") if name in self.types]
        if "number" in types and "integer" in types:
            types.remove("integer")
        found: dict[str, Any] = {"type": types if len(types) > 1 else types[0]}
        if "object" in types:
            keys = self._usual_order()
            found["properties"] = {key: self.properties[key].schema() for key in keys}
            found["required"] = [key for key in keys if self.properties[key].types.total() == self.types["object"]]
            found["additionalProperties"] = False
        if "array" in types:
            found |= {"items": self.items.schema()} if self.items else {"maxItems": 0}
        return found

    def _usual_order(self) -> list[str]:
        """Order the keys. The next is always the one that the fewest rows, on balance, put after one that is left."""

        def lead(first: str, second: str) -> int:
            return max(0, self.before[first, second] - self.before[second, first])

        waiting = {key: sum(lead(other, key) for other in self.properties) for key in sorted(self.properties)}
        order = []
        while waiting:
            order.append(taken := min(waiting, key=waiting.__getitem__))
            waiting = {key: behind - lead(taken, key) for key, behind in waiting.items() if key != taken}
        return order
