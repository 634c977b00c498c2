"""Failures that reach the user as a message, never as a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(Exception):
    """A failure that the user can fix. The message names the place, the cause and the fix."""


class Interrupted(UserError):
    """The job was told to stop. Running it again continues the work."""


class BadRow(Exception):
    """One row cannot be used. `cause` is the same for every row with this fault, so rows can be counted by it."""

    def __init__(self, cause: str, field: str = "", detail: str = "") -> None:
        super().__init__(f"{field + ': ' if field else ''}{cause}{f' ({detail})' if detail else ''}")
        self.cause = cause
        self.field = field
        self.detail = detail


class LeftOut(BadRow):
    """A sound row that a builder has no use for. It is counted by its cause, and stops nothing."""


class Unscorable(Exception):
    """A metric or an environment has no score for this row. It is counted under the cause given."""


def nearest(word: str, known: Iterable[str]) -> str:
    """Return a sentence that points from a wrong name to the right one."""
    names = {name.casefold(): name for name in known}
    if close := get_close_matches(word.strip().casefold(), names, n=1):
        return f"Did you mean '{names[close[0]]}'?"
    if not names:
        return "None is defined."
    listed = sorted(names.values())
    return f"Choose from: {', '.join(listed[:20])}{', ...' if len(listed) > 20 else ''}."


def first_line(error: BaseException) -> str:
    """Return what a library's exception says, without its paragraphs of advice."""
    return next((line.strip() for line in str(error).splitlines() if line.strip()), type(error).__name__)
