"""A YAML file as plain values, with the line of every key.

Scalars follow YAML 1.2, so `2e-5` is a number, and `no` and `2026-01-31` are text.
"""

import re
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

import yaml

from snaketune.config.spelling import WrittenFloat, WrittenInt
from snaketune.errors import UserError

MAX_BYTES = 5_000_000
MAX_VALUES = 500_000
MAX_DEPTH = 32
MAX_MERGES = 100
MAX_DIGITS = 100
LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

Key = tuple[str | int, ...]
Problem = tuple[Key, str]

INTEGER = re.compile(r"[-+]?\d+(_\d{3})*")
FLOAT = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
WORDS = {"": None, "~": None, "null": None, "true": True, "false": False}
ODD_SPACE = "[\u00a0\u2000-\u200b\u202f\u3000]"
RETYPE = "has a no-break or wide space. Retype it as a plain one."
SLIPS = {
    rf"^ *(-|[\w.-]+:)?{ODD_SPACE}|[{{,] *[\w.-]+:{ODD_SPACE}": RETYPE,
    r"^ *\t": "is indented with a tab. Indent with spaces.",
    r"^```": "is the fence of a Markdown block. Remove it.",
}
"""What is easily overlooked in a line. Inside a text each is allowed, so they are named only beside an error."""


@dataclass
class Document:
    """Settings from one or more files and the command line. Later ones override earlier ones."""

    values: dict[str, Any] = field(default_factory=dict)
    places: dict[Key, str] = field(default_factory=dict)
    size: int = 0
    """The values read so far, an alias counting each time that it is used, and text as one for 100 characters."""
    texts: dict[Path, bytes] = field(default_factory=dict)

    def read(self, path: Path) -> None:
        """Read a YAML file over the settings so far."""
        try:
            if path.stat().st_size > MAX_BYTES:
                raise UserError(f"{path}: a config may hold {MAX_BYTES:,} bytes at most. Keep data in its own file.")
            self.texts[path] = path.read_bytes()
            node = yaml.compose(self.texts[path], LOADER)
        except OSError as error:
            raise UserError(f"{path}: {error.strerror}. Run this in a workspace: `snaketune init DIR`.") from None
        except yaml.MarkedYAMLError as error:
            line = error.problem_mark.line + 1 if error.problem_mark else 1
            fix = self.slips() or " Line up the keys, close every bracket and quote, and quote text that contains ': '."
            raise UserError(f"{path}:{line}: not valid YAML: {error.problem}.{fix}") from None
        except yaml.YAMLError:
            raise UserError(f"{path}: not UTF-8 text. Save it as UTF-8.") from None
        self.places[()] = str(path)
        values = None if node is None else self._plain(node, (), path)
        if not isinstance(values, dict | None):
            raise UserError(f"{path}:1: expected sections such as `datasets:` and `models:`.{self.slips()}")
        _merge(self.values, values or {})

    def override(self, values: dict[str, Any], key: Key = ()) -> None:
        """Put the command line's settings over those of the files."""
        if not key:
            _merge(self.values, values)
        for name, value in values.items():
            self.places[(*key, name)] = "--config"
            if isinstance(value, dict):
                self.override(value, (*key, name))

    def describe(self, problem: Problem) -> str:
        """Word a problem, with the file and line of its key."""
        key, message = problem
        known = next(key[:length] for length in range(len(key), -1, -1) if key[:length] in self.places)
        return f"{self.places[known]}: {'.'.join(map(str, key))}: {message}"

    def slips(self) -> str:
        """List the first line with each kind of slip in typing, for the end of an error."""
        found = ""
        for (path, data), (pattern, words) in product(self.texts.items(), SLIPS.items()):
            if slip := re.search(pattern, text := data.decode("utf-8-sig", "replace"), re.MULTILINE):
                line = text.count("\n", 0, slip.start()) + 1
                found += f"\n{path}:{line}: this line {words}"
        return found

    def _plain(self, node: yaml.Node, key: Key, path: Path, merges: int = 0) -> Any:
        self.size += 1 + len(node.value) // 100
        if len(key) > MAX_DEPTH or self.size > MAX_VALUES:
            raise UserError(
                f"{self.places[key]}: a config may hold {MAX_VALUES:,} values, nested {MAX_DEPTH} deep, at most, "
                "with every alias written out. Use fewer aliases, or keep data in its own file."
            )
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else _scalar(node.value, self.places[key])
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                self.places[(*key, index)] = f"{path}:{item.start_mark.line + 1}"
            return [self._plain(item, (*key, index), path, merges) for index, item in enumerate(node.value)]
        inherited: dict[str, Any] = {}
        for name, value in (pair for pair in reversed(node.value) if pair[0].value == "<<"):
            for source in reversed(value.value) if isinstance(value, yaml.SequenceNode) else [value]:
                if not isinstance(source, yaml.MappingNode) or merges >= MAX_MERGES:
                    raise UserError(
                        f"{path}:{name.start_mark.line + 1}: `<<` takes the anchor of another mapping, "
                        f"in a chain of {MAX_MERGES} at most. Write its settings out."
                    )
                inherited |= self._plain(source, key, path, merges + 1)
        own: dict[str, Any] = {}
        for name, value in (pair for pair in node.value if pair[0].value != "<<"):
            place = f"{path}:{name.start_mark.line + 1}"
            if not isinstance(name, yaml.ScalarNode):
                raise UserError(f"{place}: a key must be plain text. Put quotes around text that starts with '{{'.")
            if not name.style and re.search(f"(^|:){ODD_SPACE}", name.value):
                raise UserError(f"{place}: this line {RETYPE}")
            if name.value in own:
                raise UserError(f"{place}: '{name.value}' is given twice, so one would be ignored. Remove one.")
            self.places[(*key, name.value)] = place
            self.size += len(name.value) // 100
            own[name.value] = self._plain(value, (*key, name.value), path, merges)
        return inherited | own


def _scalar(text: str, place: str) -> Any:
    if text.lower() in WORDS:
        return WORDS[text.lower()]
    kind = WrittenInt if INTEGER.fullmatch(text) else WrittenFloat if FLOAT.fullmatch(text) else None
    if kind is None:
        return text
    if len(text) > MAX_DIGITS:
        raise UserError(f"{place}: a number may have {MAX_DIGITS} digits at most. If it is text, put quotes round it.")
    number = kind(text)
    return number.real if str(number.real) == text else number


def _merge(values: dict[str, Any], newer: dict[str, Any]) -> None:
    for name, value in newer.items():
        if isinstance(value, dict) and isinstance(values.get(name), dict):
            _merge(values[name], value)
        else:
            values[name] = value
