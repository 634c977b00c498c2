"""What the user is told about a dataset's rows: columns and keys that are not read, and calls that break a schema."""

from collections.abc import Collection
from contextlib import ExitStack
from typing import Self

from snaketune.config.datasets import Dataset
from snaketune.data.checks.extra_columns import SpareColumns
from snaketune.data.messages import is_trained
from snaketune.data.records import Row
from snaketune.data.template_kwargs import template_kwargs
from snaketune.data.tools.validation import schema_violation
from snaketune.data.tracked_keys import UnreadKeys
from snaketune.data.unread_keys import listening
from snaketune.terminal import count


class Findings(ExitStack):
    """Entered while the rows are read, so that it hears of every key that a reader leaves."""

    def __init__(self, dataset: Dataset, are_built: bool) -> None:
        """Rows that `are_built`, by a builder or an environment, have the columns that their maker chose."""
        super().__init__()
        self.ignored: Collection[str] = dataset.ignore
        self.spare, self.keys = SpareColumns(dataset, are_built), UnreadKeys()
        self.paths: list[str] = []
        self.broken, self.first_broken = 0, ""

    def __enter__(self) -> Self:
        self.paths = self.enter_context(listening(self.ignored))
        return self

    def note_keys(self, place: str) -> None:
        """Count the keys that were left unread since the last call, as those of the row at `place`."""
        if self.paths:
            self.keys.add(self.paths, place)
            self.paths.clear()

    def require_usable(self, row: Row) -> None:
        """Raise `BadRow` for a shaped row whose other columns show that it would be trained wrongly."""
        self.spare.require_harmless(row)
        template_kwargs(row)

    def add(self, row: Row, place: str) -> None:
        """Look at a row that is kept. Calls that are given as bad examples may well break their schema."""
        self.spare.add(row)
        if "tools" not in row:
            return
        replies = row.get("messages") or row.get("chosen") or (row["completion"] if row.get("label") else [])
        for call in (call for reply in filter(is_trained, replies) for call in reply.get("tool_calls", ())):
            if breach := schema_violation(call, row["tools"]):
                self.broken += 1
                self.first_broken = self.first_broken or f"{place}: {breach}"

    def notes(self) -> list[str]:
        found = self.spare.notes()
        if named := self.keys.describe():
            found.append(
                f"warning: these keys are not read (with their numbers of rows): {named}. Move what the model should "
                "see into `content`, and list the rest in `ignore:`"
            )
        if self.broken:
            found.append(
                f"warning: the schemas of the tools do not allow {count(self.broken, 'call')}, which the model would "
                f"learn (first: {self.first_broken}). Mend the calls or the schemas"
            )
        return found
