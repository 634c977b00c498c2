"""The rows that an audit goes through, and what a check says of one."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from snaketune.data.images.content import as_text
from snaketune.data.records import Row
from snaketune.data.rows import before_last_reply, has_turns, held_out_splits, placed_rows, reference_message


class AuditRow(NamedTuple):
    number: int
    """Among the rows of all splits."""
    split: str
    place: str
    row: Row

    @property
    def prompt(self) -> str:
        """The turns before its last reply, without the system message; or its plain text."""
        turns = [as_text(each) for each in before_last_reply(self.row) if each["role"] != "system"]
        return "\n".join(turns) or self.row.get("text", "")

    @property
    def reply(self) -> str | None:
        """The one reply that it gives as right, with any calls. An episode has none, since many ways may be right."""
        if has_turns(self.row) or not (message := reference_message(self.row)):
            return None
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
        return "\n".join(filter(None, [message["content"], *calls]))


@dataclass
class Finding:
    number: int
    """Of its row."""
    reason: str
    details: dict[str, Any] = field(default_factory=dict)
    """Further keys of the row's entry."""


def audit_rows(folder: Path) -> Iterator[AuditRow]:
    """Yield the rows of every split of a prepared dataset."""
    numbers = count()
    for split in ("train", *held_out_splits(folder)):
        yield from (AuditRow(next(numbers), split, *placed) for placed in placed_rows(folder, split))
