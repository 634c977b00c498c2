"""Keeps count of the rows that cannot be used, and stops a stage that may not skip them."""

import json
from collections import Counter
from pathlib import Path

from snaketune.data.records import Row
from snaketune.data.unread_keys import without_indexes
from snaketune.errors import BadRow, UserError
from snaketune.terminal import count

SHOWN = 20
LISTED = 3
"""A fault that more rows have gets one line, with their number."""


class BadRows:
    def __init__(self, file: Path) -> None:
        self.file = file
        self.causes: Counter[str] = Counter()
        self.first: list[str] = []
        self.alike: dict[tuple[str, str], list[str]] = {}
        self.times: Counter[tuple[str, str]] = Counter()

    def add(self, place: str, fault: BadRow, row: Row | None = None) -> None:
        """Count a row, and append it to the file."""
        self.causes[fault.cause] += 1
        self.first = self.first or [f"{place}: {fault}"]
        kind = fault.cause, without_indexes(fault.field)
        self.times[kind] += 1
        if self.times[kind] <= LISTED and (kind in self.alike or len(self.alike) < SHOWN):
            self.alike.setdefault(kind, []).append(f"{place}: {fault}")
        entry = {"place": place, "field": fault.field, "cause": fault.cause, "message": str(fault), "row": row}
        with self.file.open("a") as file:
            file.write(json.dumps(entry, default=repr) + "\n")

    def stop(self, fix: str) -> UserError:
        """Return the error that lists the rows, and ends with `fix`."""
        total, shown = self.causes.total(), list[tuple[str, int]]()
        for kind, faults in self.alike.items():
            if (times := self.times[kind]) > LISTED:
                shown.append((f"{faults[0]}, and likewise in {times - 1:,} more rows", times))
            else:
                shown += [(fault, 1) for fault in faults]
        lines = [f"{count(total, 'row')} cannot be used:", *(f"  {line}" for line, _ in shown[:SHOWN])]
        if others := total - sum(rows for _, rows in shown[:SHOWN]):
            lines.append(f"  and {others:,} more")
        if len(self.causes) > 1:
            lines.append(f"By cause: {by_cause(self.causes)}")
        if total > len(shown[:SHOWN]):
            lines.append(f"All are listed in {self.file}.")
        return UserError("\n".join([*lines, fix]))


def by_cause(causes: Counter[str]) -> str:
    """List causes with their numbers of rows, the commonest first."""
    return "; ".join(f"{cause} ({rows:,})" for cause, rows in causes.most_common())
