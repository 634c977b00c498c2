"""Values as people write them in a config."""

import json
import math
import re
from typing import Any

PADDED = r"0\d+"
"""Such as 007, which is a code and not an amount."""


class Written:
    """A number that Python would spell otherwise. Pydantic takes `str` of it for a text setting, so that gets 1.10."""

    def __init__(self, text: Any) -> None:
        self.text = str(text)

    def __str__(self) -> str:
        return self.text


class WrittenInt(Written, int):
    pass


class WrittenFloat(Written, float):
    pass


def as_text(value: Any) -> Any:
    """Return a number, or those of a list, as the text that was written."""
    if isinstance(value, list):
        return list(map(as_text, value))
    return str(value) if isinstance(value, int | float) and not isinstance(value, bool) else value


def plain(value: Any, text: str = PADDED) -> Any:
    """Return a value with ordinary numbers. Those written like the pattern `text`, or too large, become text."""
    if isinstance(value, dict):
        return {key: plain(item, text) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item, text) for item in value]
    if not isinstance(value, WrittenInt | WrittenFloat):
        return value
    return value.text if re.fullmatch(text, value.text) or math.isinf(value) else value.real


def spell(value: Any) -> str:
    """Write a value as a person would in a config: 2e-4, not 0.0002."""
    if isinstance(value, float) and 0 < abs(value) < 0.01:
        return re.sub(r"\.?0*e-0?", "e-", f"{value:.9e}")
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
