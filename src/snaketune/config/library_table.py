"""TRL's and PEFT's settings as a table, so that checking a config imports neither.

`make settings` writes the table again from the installed libraries.
"""

import dataclasses
import enum
import importlib
import json
import types
import typing
import warnings
from functools import cache
from pathlib import Path
from typing import Any

from snaketune.config.methods import METHODS

TABLE = Path(__file__).with_name("library_settings.json")
KINDS = {bool: "bool", int: "int", float: "float", str: "str", list: "list", dict: "dict", type(None): "null"}


@cache
def stored(name: str) -> dict[str, dict[str, Any]]:
    return json.loads(TABLE.read_text())[name]


def settings_class(method: str) -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*trl.experimental")  # the tests hold these to the pinned TRL
        return getattr(importlib.import_module(METHODS[method].module), METHODS[method].settings)


def from_installed() -> dict[str, dict[str, dict[str, Any]]]:
    from peft import LoraConfig

    return {name: _describe(settings_class(name)) for name in METHODS} | {"lora": _describe(LoraConfig)}


def _describe(settings: Any) -> dict[str, dict[str, Any]]:
    hints = typing.get_type_hints(settings)
    table = {}
    for field in dataclasses.fields(settings):
        hint = hints[field.name]
        options = typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)
        kinds, choices = set(), []
        for option in options:
            if typing.get_origin(option) is typing.Literal:
                kinds |= {KINDS[type(value)] for value in typing.get_args(option)}
            elif isinstance(option, enum.EnumMeta):
                choices += [member.value for member in option.__members__.values()]  # type: ignore[var-annotated]
            else:
                kinds.add(KINDS.get(typing.get_origin(option) or option, "dict"))
        default = field.default_factory() if callable(field.default_factory) else field.default
        table[field.name] = {"kinds": sorted(kinds), "default": default if type(default) in KINDS else None}
        if choices:
            table[field.name]["choices"] = choices
    return table


def write() -> None:
    sections = (
        f'"{name}": {{\n' + ",\n".join(f'  "{key}": {json.dumps(entry)}' for key, entry in table.items()) + "\n}"
        for name, table in from_installed().items()
    )
    TABLE.write_text("{" + ",\n".join(sections) + "}\n")
