"""Keeps count of the rows that cannot be used, and stops a stage that may not skip them."""

import json
from collections import Counter
from pathlib import Path

from snaketune.data.records import Row
from snaketune.errors import BadRow, UserError
from snaketune.terminal import count

SHOWN = 20


class Faults:
    def __init__(self, file: Path) -> None:
        self.file = file
        self.causes: Counter[str] = Counter()
        self.first: list[str] = []

    def add(self, place: str, fault: BadRow, row: Row | None = None) -> None:
        self.causes[fault.cause] += 1
        if len(self.first) < SHOWN:
            self.first.append(f"{place}: {fault}")
        entry = {"place": place, "field": fault.field, "cause": fault.cause, "message": str(fault), "row": row}
        with self.file.open("a") as file:
            file.write(json.dumps(entry, default=repr) + "\n")

    def stop(self, fix: str) -> UserError:
        total = self.causes.total()
        lines = [f"{count(total, 'row')} cannot be used:", *(f"  {line}" for line in self.first)]
        if total > SHOWN:
            lines.append(f"  and {total - SHOWN:,} more, all listed in {self.file}")
        if total > 1:
            lines.append("By cause: " + "; ".join(f"{cause} ({n:,})" for cause, n in self.causes.most_common()))
        return UserError("\n".join([*lines, fix]))
