"""A row's values as text or as JSON, whichever a reader expects."""

from typing import Any

from snaketune.data.json_files import SpeltFloat, parse
from snaketune.errors import BadRow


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
