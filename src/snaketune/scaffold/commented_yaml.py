"""Writes a config as a person would, with comments. PyYAML has none."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml


class Setting(NamedTuple):
    """A value that takes one line."""

    value: Any
    comment: str = ""


def written(sections: dict[str, Any]) -> str:
    """Write nested mappings, whose ends are settings or lists of them."""
    return "\n".join("".join(f"{line}\n" for line in _lines({name: each}, "")) for name, each in sections.items())


def _lines(mapping: dict[str, Any], indent: str) -> Iterator[str]:
    for name, value in mapping.items():
        start = f"{indent}{_inline(name)}:"
        if isinstance(value, Setting):
            yield f"{start} {_inline(value.value)}{f'  # {value.comment}' if value.comment else ''}"
            continue
        yield start
        if isinstance(value, dict):
            yield from _lines(value, f"{indent}  ")
        else:
            for item in value:
                yield from (f"{indent}  # {item.comment}", f"{indent}  - {_inline(item.value)}")


def _inline(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_inline(key)}: {_inline(each)}' for key, each in value.items())}}}"
    if isinstance(value, list):
        return f"[{', '.join(map(_inline, value))}]"
    if not isinstance(value, str):
        return json.dumps(value)
    if re.fullmatch(r"[A-Za-z_/][\w./-]*", value) and yaml.safe_load(value) == value:
        return value
    return yaml.safe_dump(value, default_style='"', allow_unicode=True, width=float("inf")).strip()
