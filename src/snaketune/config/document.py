"""A YAML file as plain values, with the line of every key.

Scalars follow YAML 1.2, so `2e-5` is a number, and `no` and `2026-01-31` are text.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from snaketune.errors import UserError

MAX_BYTES = 5_000_000
MAX_VALUES = 500_000
MAX_DEPTH = 32

Key = tuple[str | int, ...]
Problem = tuple[Key, str]

INTEGER = re.compile(r"[-+]?\d+(_\d{3})*")
FLOAT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}


@dataclass
class Document:
    """Settings from one or more files and the command line. Later ones override earlier ones."""

    values: dict[str, Any] = field(default_factory=dict)
    places: dict[Key, str] = field(default_factory=dict)

    def read(self, path: Path) -> None:
        try:
            if path.stat().st_size > MAX_BYTES:
                raise UserError(f"{path}: a config may hold {MAX_BYTES:,} bytes at most. Keep data in its own file.")
            node = yaml.compose(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        except OSError as error:
            raise UserError(f"{path}: {error.strerror}. Run this in a workspace: `snaketune init DIR`.") from None
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            raise UserError(
                f"{path}:{line}: not valid YAML: {error.problem}. "
                "Indent with spaces, close every bracket and quote, and quote text that contains ': '."
            ) from None
        except yaml.YAMLError:
            raise UserError(f"{path}: not UTF-8 text. Save it as UTF-8.") from None
        self.places[()] = str(path)
        values = None if node is None else self._plain(node, (), path)
        if not isinstance(values, dict | None):
            raise UserError(f"{path}:1: expected sections such as `datasets:` and `models:`.")
        _merge(self.values, values or {})

    def override(self, values: dict[str, Any], key: Key = ()) -> None:
        if not key:
            _merge(self.values, values)
        for name, value in values.items():
            self.places[(*key, name)] = "--config"
            if isinstance(value, dict):
                self.override(value, (*key, name))

    def describe(self, problem: Problem) -> str:
        key, message = problem
        known = next(key[:length] for length in range(len(key), -1, -1) if key[:length] in self.places)
        return f"{self.places[known]}: {'.'.join(map(str, key))}: {message}"

    def _plain(self, node: yaml.Node, key: Key, path: Path) -> Any:
        if len(key) > MAX_DEPTH or len(self.places) > MAX_VALUES:
            raise UserError(f"{path}: a config may hold {MAX_VALUES:,} values, nested {MAX_DEPTH} deep, at most.")
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else _scalar(node.value)
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                self.places[(*key, index)] = f"{path}:{item.start_mark.line + 1}"
            return [self._plain(item, (*key, index), path) for index, item in enumerate(node.value)]
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for name, value in node.value:
            place = f"{path}:{name.start_mark.line + 1}"
            if not isinstance(name, yaml.ScalarNode):
                raise UserError(f"{place}: a key must be plain text. Put quotes around text that starts with '{{'.")
            if name.value == "<<":
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(source, yaml.MappingNode) or source is node:
                        raise UserError(f"{place}: `<<` takes the anchor of another mapping.")
                    inherited = self._plain(source, key, path) | inherited
                continue
            if name.value in own:
                raise UserError(f"{place}: '{name.value}' is given twice, so one would be ignored. Remove one.")
            self.places[(*key, name.value)] = place
            own[name.value] = self._plain(value, (*key, name.value), path)
        return inherited | own


def _scalar(text: str) -> Any:
    if text.lower() in WORDS:
        return WORDS[text.lower()]
    if INTEGER.fullmatch(text):
        return int(text)
    return float(text) if FLOAT.fullmatch(text) else text


def _merge(values: dict[str, Any], newer: dict[str, Any]) -> None:
    for name, value in newer.items():
        if isinstance(value, dict) and isinstance(values.get(name), dict):
            _merge(values[name], value)
        else:
            values[name] = value
