"""Parses JSON with no type guessed, and reads a row's values as text or as JSON, whichever a reader expects."""

import json
from typing import Any, Self

from snaketune.data.records import MAX_NESTING
from snaketune.errors import BadRow


class SpeltFloat(float):
    """A number that remembers how it was written, so that a reply of 1.50 is not trained as 1.5."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        names = [name for name, _ in pairs]
        raise BadRow("a key is given twice", next(name for name in values if names.count(name) > 1), "remove one")
    return values


# pandas writes NaN for an empty cell.
_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=SpeltFloat, parse_constant=lambda _: None)
TOO_DEEP = f"the row is nested more than {MAX_NESTING} levels deep"


def parse(text: str, field: str = "") -> Any:
    """Parse JSON text. It raises `BadRow` for invalid JSON, a key that is given twice, or too deep a nesting."""
    try:
        value = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, " * (error.lineno > 1) + f"column {error.colno}"
        raise BadRow("not valid JSON", field, f"{error.msg.removesuffix(' at')} at {place}") from None
    except ValueError:
        raise BadRow("a number has too many digits", field, "write it as text") from None
    except RecursionError:
        raise BadRow(TOO_DEEP, field) from None
    if text.count("[") + text.count("{") > MAX_NESTING:
        level = [value]
        for _ in range(MAX_NESTING):
            level = [
                child
                for item in level
                if isinstance(item, dict | list)
                for child in (item.values() if isinstance(item, dict) else item)
            ]
        if level:
            raise BadRow(TOO_DEEP, field)
    return value


def text_of(value: Any, field: str) -> str:
    """Return a scalar as the text that was typed, and null as the empty text."""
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
    """Return a value that may be stored as a JSON string, parsed once."""
    return parse(value, field) if isinstance(value, str) else value
