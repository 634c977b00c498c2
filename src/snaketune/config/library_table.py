"""The fields of TRL's and PEFT's settings classes as a table, so that checking a config imports neither.

`make settings` writes the table again from the installed libraries.
"""

import dataclasses
import enum
import json
import pkgutil
import types
import typing
import warnings
from functools import cache
from pathlib import Path
from typing import Any

from snaketune.config import methods

TABLE = Path(__file__).with_name("library_settings.json")
LORA = "peft.LoraConfig"
KINDS = {bool: "bool", int: "int", float: "float", str: "str", list: "list", dict: "dict", type(None): "null"}

Fields = dict[str, dict[str, Any]]
"""For each field its `kinds` of value, its `default` and, for an enum, its `choices`."""


@cache
def fields(class_name: str) -> Fields:
    """Look up a class's fields. One that the table lacks, as a new method's may, is imported, which takes seconds."""
    return stored().get(class_name) or _describe(class_name)


@cache
def stored() -> dict[str, Fields]:
    return json.loads(TABLE.read_text())


def import_class(class_name: str) -> Any:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*trl.experimental")  # the tests hold these to the pinned TRL
        return pkgutil.resolve_name(class_name)


def from_installed() -> dict[str, Fields]:
    """Describe the settings class of every method, and LoRA's."""
    return {name: _describe(name) for name in (*(methods.find(each).settings_class for each in methods.names()), LORA)}


def _describe(class_name: str) -> Fields:
    settings = import_class(class_name)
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
