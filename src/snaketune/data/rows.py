"""Reads a prepared dataset, and finds the prompt and the reply in its rows."""

import json
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

from snaketune.data.messages import Message, is_trained
from snaketune.data.records import Row
from snaketune.errors import UserError

VALIDATION = "validation"
FUNCTIONS = "functions"
"""The environment of rows whose dataset has Python functions for `tools`."""


def read_rows(file: Path) -> Iterator[Row]:
    with file.open(encoding="utf-8", newline="\n") as lines:
        yield from map(json.loads, lines)


def placed_rows(folder: Path, split: str) -> Iterator[tuple[str, Row]]:
    """Yield each row of a split with the file and line of the source that it came from."""
    with (folder / f"{split}.places").open(encoding="utf-8") as places:
        yield from zip(map(str.rstrip, places), read_rows(folder / f"{split}.jsonl"), strict=True)


def held_out_splits(folder: Path) -> list[str]:
    """List the held-out splits that a prepared dataset has."""
    return [side for side in ("test", VALIDATION) if (folder / f"{side}.jsonl").exists()]


def require_test_rows(evaluation: str, folder: Path, side: str = "test") -> None:
    if not json.loads((folder / "summary.json").read_bytes()).get(side):
        fix = f"Raise its `split.{side}`, or give `source.{side}`"
        raise UserError(f"evals.{evaluation}: '{folder.name}' has no {side} rows. {fix}.")


def has_turns(row: Row) -> bool:
    """Tell whether a row is an episode whose environment answers the model."""
    return isinstance(origin := row.get("environment"), dict) and origin.get("turns") is True and "episode" in row


def holds_turns(folder: Path, side: str) -> bool:
    """Tell whether a split's rows are such episodes."""
    return any(map(has_turns, islice(read_rows(folder / f"{side}.jsonl"), 1)))


def refuse_playing(at: str, settings: Iterable[str]) -> None:
    """Refuse any of these settings for episodes with turns, since the environment has only one."""
    for key in settings:
        raise UserError(f"{at}.{key}: the environment has no `step` and no tools, so it has one turn. Remove this.")


def last_reply(messages: list[Message]) -> int:
    """Return the index of the last trained reply."""
    return next(index for index in reversed(range(len(messages))) if is_trained(messages[index]))


def reference_message(row: Row) -> Message | None:
    """Return the reply that a row gives as the right one, if it gives any."""
    if "messages" in row:
        return row["messages"][last_reply(row["messages"])]
    reply = row.get("chosen") or (row.get("completion") if row.get("label") else None)
    return reply[-1 if has_turns(row) else 0] if reply else None


def reference_reply(row: Row) -> str | None:
    return (reference_message(row) or {}).get("content")


def before_last_reply(row: Row) -> list[Message]:
    """Return the prompt of a row of any shape. That of an episode with turns is its opening."""
    if "messages" in row and has_turns(row):
        messages = row["messages"]
        if row["environment"]["name"] != FUNCTIONS:
            return messages[: next(index for index, message in enumerate(messages) if is_trained(message))]
        asked = [index for index in range(last_reply(messages)) if messages[index]["role"] == "user"]
        return messages[: max(asked, default=0) + 1]
    return row["messages"][: last_reply(row["messages"])] if "messages" in row else row.get("prompt", [])
