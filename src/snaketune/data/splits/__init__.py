"""Train, test and validation splits, by hashes of rows.

A row's split depends on the seed and the row's input alone, so neither added rows nor mended labels move one.
"""

import heapq
import json
from collections.abc import Iterable
from hashlib import blake2b

from snaketune.data.images.content import as_text
from snaketune.data.messages import Message, is_trained
from snaketune.data.records import Row, cell
from snaketune.data.rows import FUNCTIONS, before_last_reply, has_turns
from snaketune.data.shapes import CONTENT, shape_of
from snaketune.errors import BadRow, nearest

DRAWN_BY = "_drawn_by"
"""A key by which a builder says what decides its group's split, where the group's name does not. It is not stored."""

BY_BYTES = "\0{}"
"""An image in a digest's text: its name, which is its hash."""

_canonical = json.JSONEncoder(sort_keys=True, default=str).encode


def digest(value: object) -> int:
    """Hash any JSON value to 64 bits."""
    return _hash(_canonical(value))


def content_digest(row: Row) -> int:
    """Digest a row so that duplicates are equal.

    Columns outside its shape count only for a bare prompt, whose meaning may lie in them.
    """
    return digest(row if shape_of(row) == "prompt" else {key: row[key] for key in CONTENT if key in row})


def input_digest(row: Row) -> int:
    """Digest all that a row gives the model, whatever its case and spacing, and no reply.

    That is its prompt, images and tools, and for a bare prompt its other columns; an episode's seed; or plain text.
    """
    origin = row.get("environment")
    if "episode" in row and "seed" in row and isinstance(origin, dict) and origin.get("name") != FUNCTIONS:
        return digest(["episode", row["seed"]])
    if "text" in row:
        return digest(["text", _plain(row["text"])])
    turns = [
        [each["role"], _plain(as_text(each, BY_BYTES)), [call["function"] for call in each.get("tool_calls", ())]]
        for each in given_turns(row)
    ]
    others = {key: value for key, value in row.items() if key not in CONTENT} if shape_of(row) == "prompt" else {}
    return digest([turns, row.get("tools") or [], others])


def prompt_digest(row: Row) -> int:
    """Digest a prompt's text, whatever its case and spacing, and its images. Equal ones in two splits are a leak."""
    turns = [as_text(message, BY_BYTES) for message in before_last_reply(row)] or [row.get("text", "")]
    text = _plain("\0".join(turns))
    if has_turns(row) and row["episode"]:  # two episodes may open alike, and differ in what the model must find out
        text += json.dumps(row["episode"], sort_keys=True)
    return _hash(text)


def given_turns(row: Row) -> list[Message]:
    """List the turns before a row's last reply, without earlier replies that are trained."""
    return [each for each in before_last_reply(row) if "messages" not in row or not is_trained(each)]


def _hash(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(), digest_size=8).digest())


def _plain(text: str) -> str:
    return " ".join(text.casefold().split())


def group_of(row: Row, column: str) -> str:
    """Return a row's `group_by` value, the same for `7`, `7.0` and ` 7`, and for `Acme` and `ACME`."""
    value = cell(row, column)
    if value is None or not str(value).strip():
        hint = f"fill it in. {nearest(column, row)}" if value is None else "fill it in"
        raise BadRow("the `group_by` column is missing or empty", column, hint)
    return str(value).strip().casefold().removesuffix(".0")


def sample(rows: Iterable[tuple[str, Row]], limit: int, seed: int) -> list[tuple[str, Row]]:
    """Draw `limit` placed rows, in their own order. A row's chance depends on the seed and the row alone."""
    chosen = heapq.nsmallest(limit, enumerate(rows), key=lambda item: digest([seed, content_digest(item[1][1])]))
    return [row for _, row in sorted(chosen, key=lambda item: item[0])]


def split_at(point: int, test: float, validation: float) -> str:
    """Return the split of a point. The shares lie at opposite ends, so neither moves a row of the other."""
    return "test" if point < test * 2**64 else "validation" if 2**64 - point <= validation * 2**64 else "train"


def point_of(identity: int | str, seed: int) -> int:
    """Place a row or group on the line from 0 to 2**64 that the shares divide."""
    return _hash(f"{seed}:{identity}")
