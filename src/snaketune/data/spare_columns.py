"""Names the columns of long text that reach no message, since a model never sees them."""

import json
from collections import Counter

from snaketune.data.records import Row, fold
from snaketune.data.shapes import CONTENT, messages_of
from snaketune.terminal import count

WORDS = 4
CHARACTERS = 12
"""For scripts that put no spaces between words."""
SHARE = 0.05
"""Of the rows. A column that is long more rarely holds names or labels."""
REASONING = ("reason", "think", "thought", "cot", "rationale", "explanation", "solution")


class SpareColumns:
    def __init__(self) -> None:
        self.rows, self.long = 0, Counter[str]()

    def add(self, row: Row) -> None:
        self.rows += 1
        for column, value in row.items():
            if column not in CONTENT and _is_long(value) and not _is_shown(value, row):
                self.long[column] += 1

    def notes(self) -> list[str]:
        return [
            f"warning: the column '{column}' has long text in {count(rows, 'row')} and reaches no message. If the "
            f"model should see it, add it to `columns:`, as in {{{_part(column)}: {json.dumps(column)}}}"
            for name, rows in self.long.items()
            if rows >= SHARE * self.rows
            for column in [name.removeprefix("source_") if name.removeprefix("source_") in CONTENT else name]
        ]


def _is_long(value: object) -> bool:
    if isinstance(value, list):
        return any(isinstance(item, str) and _is_long(item) for item in value)
    if not isinstance(value, str):
        return False
    return len(value.split(maxsplit=WORDS)) >= WORDS or (len(value) >= CHARACTERS and not value.isascii())


def _is_shown(value: str | list[object], row: Row) -> bool:
    texts = [row.get("text", "")]
    texts += [message.get(key, "") for message in messages_of(row) for key in ("content", "reasoning_content")]
    parts = [value] if isinstance(value, str) else [item for item in value if isinstance(item, str)]
    return all(any(part.strip() in text for text in texts) for part in parts)


def _part(column: str) -> str:
    if "call" in fold(column):
        return "tool_calls"
    return "reasoning" if any(word in fold(column) for word in REASONING) else "context"
