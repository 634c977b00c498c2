"""A row's side depends on the seed and the row's input alone, so neither added rows nor mended labels move one."""

import heapq
import json
from collections.abc import Iterable
from hashlib import blake2b

from snaketune.data.messages import Message, is_trained
from snaketune.data.records import Row, cell
from snaketune.data.rows import FUNCTIONS, before_last_reply
from snaketune.data.shapes import CONTENT, shape_of
from snaketune.errors import BadRow, nearest

DRAWN_BY = "_drawn_by"
"""A key by which a builder says what decides its group's side, where the group's name does not. It is not stored."""

_canonical = json.JSONEncoder(sort_keys=True, default=str).encode


def digest(value: object) -> int:
    return int.from_bytes(blake2b(_canonical(value).encode(), digest_size=8).digest())


def content_digest(row: Row) -> int:
    """Equal for duplicates. Other columns count only for bare prompts, whose meaning may lie in them."""
    return digest(row if shape_of(row) == "prompt" else {key: row[key] for key in CONTENT if key in row})


def input_digest(row: Row) -> int:
    """Gives the digest of all that a row gives the model, whatever its case and spacing, and of no reply.

    That is its prompt and tools, and for a bare prompt its other columns; an episode's seed; or plain text itself.
    """
    origin = row.get("environment")
    if "episode" in row and "seed" in row and isinstance(origin, dict) and origin.get("name") != FUNCTIONS:
        return digest(["episode", row["seed"]])
    if "text" in row:
        return digest(["text", _plain(row["text"])])
    turns = [
        [each["role"], _plain(each["content"]), [call["function"] for call in each.get("tool_calls", ())]]
        for each in given_turns(row)
    ]
    others = {key: value for key, value in row.items() if key not in CONTENT} if shape_of(row) == "prompt" else {}
    return digest([turns, row.get("tools") or [], others])


def given_turns(row: Row) -> list[Message]:
    """Lists the turns before a row's last reply, without earlier replies that are trained."""
    return [each for each in before_last_reply(row) if "messages" not in row or not is_trained(each)]


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())


def group_of(row: Row, column: str) -> str:
    """The same for `7`, `7.0` and ` 7`, and for `Acme` and `ACME`."""
    value = cell(row, column)
    if value is None or not str(value).strip():
        hint = f"fill it in. {nearest(column, row)}" if value is None else "fill it in"
        raise BadRow("the `group_by` column is missing or empty", column, hint)
    return str(value).strip().casefold().removesuffix(".0")


def sample(rows: Iterable[tuple[str, Row]], limit: int, seed: int) -> list[tuple[str, Row]]:
    """In their own order. A row's place in the sample depends on the seed and the row alone."""
    chosen = heapq.nsmallest(limit, enumerate(rows), key=lambda item: digest([seed, content_digest(item[1][1])]))
    return [row for _, row in sorted(chosen, key=lambda item: item[0])]


def held_out(identity: int | str, seed: int, share: float) -> bool:
    return drawn(identity, seed) < share * 2**64


def side_of(identity: int | str, seed: int, test: float, validation: float) -> str:
    return side_at(drawn(identity, seed), test, validation)


def side_at(point: int, test: float, validation: float) -> str:
    """Gives the side of a point below 2**64. The shares lie at opposite ends, so neither moves a row of the other."""
    return "test" if point < test * 2**64 else "validation" if 2**64 - point <= validation * 2**64 else "train"


def drawn(identity: int | str, seed: int) -> int:
    return int.from_bytes(blake2b(f"{seed}:{identity}".encode(), digest_size=8).digest())
