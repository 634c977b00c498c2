"""Reads a prepared dataset."""

import json
from collections.abc import Iterator
from pathlib import Path

from snaketune.data.messages import Message, is_trained
from snaketune.data.records import Row
from snaketune.errors import UserError

VALIDATION = "validation"


def read_rows(file: Path) -> Iterator[Row]:
    with file.open(encoding="utf-8", newline="\n") as lines:
        yield from map(json.loads, lines)


def placed_rows(folder: Path, split: str) -> Iterator[tuple[str, Row]]:
    """Each row with the file and line of the source that it came from."""
    with (folder / f"{split}.places").open(encoding="utf-8") as places:
        yield from zip(map(str.rstrip, places), read_rows(folder / f"{split}.jsonl"), strict=True)


def held_out_sides(folder: Path) -> list[str]:
    return [side for side in ("test", VALIDATION) if (folder / f"{side}.jsonl").exists()]


def require_test_rows(evaluation: str, folder: Path, side: str = "test") -> None:
    if not json.loads((folder / "summary.json").read_bytes()).get(side):
        fix = f"Raise its `split.{side}`, or give `source.{side}`"
        raise UserError(f"evals.{evaluation}: '{folder.name}' has no {side} rows. {fix}.")


def last_reply(messages: list[Message]) -> int:
    return next(index for index in reversed(range(len(messages))) if is_trained(messages[index]))


def reference_message(row: Row) -> Message | None:
    """The reply that a row gives as the right one, if it gives any."""
    if "messages" in row:
        return row["messages"][last_reply(row["messages"])]
    reply = row.get("chosen") or (row.get("completion") if row.get("label") else None)
    return reply[0] if reply else None


def reference_reply(row: Row) -> str | None:
    return (reference_message(row) or {}).get("content")


def before_last_reply(row: Row) -> list[Message]:
    """What the model is asked, in a row of any shape."""
    return row["messages"][: last_reply(row["messages"])] if "messages" in row else row.get("prompt", [])
