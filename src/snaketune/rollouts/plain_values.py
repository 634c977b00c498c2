"""The values that another process can be given without the user's code: no connections, no objects of its own."""

from collections import deque
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

CONTAINERS = (dict, list, tuple, set, frozenset, deque)
MAX_DEPTH = 50


def is_plain(value: Any, depth: int = 0) -> bool:
    """Return whether a value is made of built-in types and NumPy's alone."""
    value = vars(value) if type(value) is SimpleNamespace else value
    if type(value).__module__ in ("builtins", "collections") and isinstance(value, CONTAINERS):
        parts = [*value, *value.values()] if isinstance(value, dict) else value
        known = getattr(value, "default_factory", None) in (None, int, float, *CONTAINERS)
        return depth < MAX_DEPTH and known and all(is_plain(part, depth + 1) for part in parts)
    return value is None or type(value) in (str, int, float, bool, bytes) or type(value).__module__ == "numpy"


def plain_parts(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in values.items() if is_plain(value)}
