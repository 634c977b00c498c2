"""What can become of another tool's key, and a table of them."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any


@dataclass(frozen=True)
class Rule:
    advice: str
    """What stands for the key here, or why nothing does."""


@dataclass(frozen=True)
class Translated(Rule):
    """It has a counterpart."""

    to: str = ""
    """The model's setting that takes the value as it is. Without one, the tool's module in `importing` reads it."""


@dataclass(frozen=True)
class LeftOut(Rule):
    """snaketune does that job another way, which changes speed, memory or files, and not what is learnt."""


@dataclass(frozen=True)
class Differs(Rule):
    """snaketune does that job another way, and the weights do not come out quite the same."""

    harmless: tuple[Any, ...] = (False,)
    """The values with which they do."""


@dataclass(frozen=True)
class Refused(Rule):
    """It changes the loss, the rows, the weights that train or the rule of their updates, and has no counterpart."""

    harmless: tuple[Any, ...] = (False,)
    """The values with which it changes nothing."""


def copied(setting: str) -> Translated:
    """Make the rule for a key whose value goes to a model's setting as it is."""
    return Translated(f"here it is a model's `{setting}`.", setting)


def no_such(feature: str) -> Refused:
    """Make the rule for a key that turns on something which snaketune lacks."""
    return Refused(f"snaketune has no {feature}.")


class Table:
    """The rules for one mapping of a tool's config. An entry lists names, or patterns with `*`."""

    def __init__(self, tool: str, entries: dict[str, Rule]) -> None:
        self.tool = tool
        self.names = {name: rule for names, rule in entries.items() for name in names.split()}

    def find(self, key: str) -> Rule | None:
        """Return the rule of that name, or else of the first pattern that matches."""
        matching = (rule for name, rule in self.names.items() if "*" in name and fnmatchcase(key, name))
        return self.names.get(key) or next(matching, None)
