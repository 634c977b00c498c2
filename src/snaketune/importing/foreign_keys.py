"""Reads another tool's config so that no key goes unread, and collects what the user must be told."""

from collections.abc import Iterator
from typing import Any

from snaketune.config.document import Document, Key
from snaketune.config.foreign.rules import Differs, LeftOut, Refused, Table, Translated
from snaketune.config.section import listed
from snaketune.config.spelling import as_text, plain, spell
from snaketune.errors import nearest

SWITCHES = {"yes": True, "on": True, "no": False, "off": False}
"""Both tools read YAML 1.1, in which these words are true and false."""


class Findings:
    """The refusals and notes of one import, each under its key."""

    def __init__(self, document: Document) -> None:
        self.document = document
        self.refusals: dict[Key, str] = {}
        self.notes: dict[str, list[Key]] = {}
        self.differing: set[Key] = set()

    def refused(self) -> list[str]:
        """Word the refusals, in the order of the file."""
        return [self.document.describe((key, self.refusals[key])) for key in sorted(self.refusals, key=self._line)]

    def noted(self) -> list[str]:
        """Word the notes, with one line for all keys that share one. What differs comes last, where it is seen."""
        lines = []
        for text, keys in self.notes.items():
            first, *others = sorted(set(keys), key=lambda key: (self._line(key), str(key)))
            names = ", ".join(".".join(map(str, key)) for key in (first, *others))
            lines.append((first in self.differing, self._line(first), f"{self._place(first)}: {names}: {text}"))
        return [line for *_, line in sorted(lines)]

    def _place(self, key: Key) -> str:
        places = self.document.places
        return next(places[key[:length]] for length in range(len(key), -1, -1) if key[:length] in places)

    def _line(self, key: Key) -> int:
        line = self._place(key).rpartition(":")[2]
        return int(line) if line.isdigit() else 0


class ForeignKeys:
    """One mapping of that config. A translator takes what it knows, and `settle` gives every other key its rule.

    A value of the wrong type is refused, and reads as absent.
    """

    def __init__(self, values: dict[str, Any], table: Table, findings: Findings, at: Key = ()) -> None:
        self.values, self.table, self.findings, self.at = values, table, findings, at
        self._taken: set[str] = set()
        self._children: list[ForeignKeys] = []

    def has(self, name: str) -> bool:
        return self.values.get(name) not in (None, "", [], {})

    def take(self, name: str, default: Any = None) -> Any:
        """Take a value of any type."""
        if not self.has(name):
            return default
        self._taken.add(name)
        return self.values[name]

    def text(self, name: str, default: str = "") -> str:
        return self._typed(name, as_text(self.take(name, default)), (str,), "text", default)

    def texts(self, name: str) -> list[str]:
        """Take a list of texts, or a single one."""
        values = as_text(listed(self.take(name, [])))
        return self._typed(name, values if all(isinstance(each, str) for each in values) else None, (list,), "text", [])

    def number(self, name: str, default: Any = None) -> Any:
        value = plain(self.take(name), text="")
        return default if value is None else self._typed(name, value, (int, float), "a number", default)

    def switch(self, name: str, default: bool = False) -> bool:
        return self._typed(name, _as_switch(self.take(name, default)), (bool,), "true or false", default)

    def child(self, name: str, table: Table) -> "ForeignKeys":
        """Take a mapping, whose keys are settled with these."""
        return self.adopt(self._typed(name, self.take(name, {}), (dict,), "a mapping", {}), table, (*self.at, name))

    def children(self, name: str, table: Table) -> Iterator["ForeignKeys"]:
        """Take a list of mappings."""
        values = self.take(name, [])
        is_sound = isinstance(values, list) and all(isinstance(each, dict) for each in values)
        for index, each in enumerate(self._typed(name, values if is_sound else None, (list,), "a list of entries", [])):
            yield self.adopt(each, table, (*self.at, name, index))

    def adopt(self, values: dict[str, Any], table: Table, at: Key) -> "ForeignKeys":
        """Return the keys of another mapping, which are settled with these."""
        self._children.append(ForeignKeys(values, table, self.findings, at))
        return self._children[-1]

    def require(self, *names: str) -> None:
        """Refuse the absence of keys that the tool has no default for."""
        for name in names:
            if not self.has(name):
                self.refuse(name, f"is missing, and {self.table.tool} has no default for it. Add it.")

    def refuse(self, name: str, reason: str) -> None:
        self._taken.add(name)
        self.findings.refusals.setdefault((*self.at, name), reason)

    def leave_out(self, name: str, reason: str) -> None:
        self._note(name, f"left out: {reason}")

    def differs(self, name: str, how: str) -> None:
        """Tell the user that a key, or its default, has an effect on the model that is not quite the same here."""
        self.findings.differing.add((*self.at, name))
        self._note(name, f"differs: {how}")

    def settle(self) -> None:
        """Note or refuse each key that was not taken, as its rule says."""
        for name in [name for name in self.values if name not in self._taken]:
            rule, value = self.table.find(name), _as_switch(self.values[name])
            if not self.has(name):
                self.leave_out(name, "no value is given.")
            elif rule is None:
                known = [each for each in self.table.names if "*" not in each]
                close = nearest(name, known)
                guess = close if close.startswith("Did") else "Remove it, if it does not change what is learnt."
                self.refuse(name, f"snaketune does not know this key of {self.table.tool}. {guess}")
            elif isinstance(rule, Refused) and value not in rule.harmless:
                self.refuse(name, rule.advice)
            elif isinstance(rule, Differs) and value not in rule.harmless:
                self.differs(name, rule.advice)
            elif isinstance(rule, LeftOut):
                self.leave_out(name, rule.advice)
            elif isinstance(rule, Translated):
                self.leave_out(name, "without effect beside the other settings.")
            else:
                self.leave_out(name, "the value asks for what snaketune does anyway.")
        for child in self._children:
            child.settle()

    def _note(self, name: str, text: str) -> None:
        self._taken.add(name)
        self.findings.notes.setdefault(text, []).append((*self.at, name))

    def _typed(self, name: str, value: Any, kinds: tuple[type, ...], noun: str, default: Any) -> Any:
        if type(value) in kinds:
            return value
        self.refuse(name, f"should be {noun}, not {spell(self.values[name]):.60}.")
        return default


def _as_switch(value: Any) -> Any:
    return SWITCHES.get(value.lower(), value) if isinstance(value, str) else value
