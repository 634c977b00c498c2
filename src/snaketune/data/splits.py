"""Which side a row is on depends on the seed and the row alone, so added rows move no old row across."""

import heapq
import json
from collections.abc import Iterable
from hashlib import blake2b

from snaketune.config.datasets import DEFAULT_TEST_SHARE as DEFAULT_TEST_SHARE
from snaketune.data.records import Row, cell
from snaketune.data.shapes import CONTENT, shape_of
from snaketune.errors import BadRow, nearest

_canonical = json.JSONEncoder(sort_keys=True, default=str).encode


def digest(value: object) -> int:
    return int.from_bytes(blake2b(_canonical(value).encode(), digest_size=8).digest())


def content_digest(row: Row) -> int:
    """Equal for duplicates. Other columns count only for bare prompts, whose meaning may lie in them."""
    return digest(row if shape_of(row) == "prompt" else {key: row[key] for key in CONTENT if key in row})


def group_of(row: Row, column: str) -> str:
    """The same for `7`, `7.0` and ` 7`, and for `Acme` and `ACME`."""
    value = cell(row, column)
    if value is None or not str(value).strip():
        hint = f"fill it in. {nearest(column, row)}" if value is None else "fill it in"
        raise BadRow("the `group_by` column is missing or empty", column, hint)
    return str(value).strip().casefold().removesuffix(".0")


def sample(rows: Iterable[tuple[str, Row]], limit: int, seed: int) -> list[tuple[str, Row]]:
    """In their own order. A row's place in the sample depends on the seed and the row alone."""
    drawn = heapq.nsmallest(limit, enumerate(rows), key=lambda item: digest([seed, content_digest(item[1][1])]))
    return [row for _, row in sorted(drawn, key=lambda item: item[0])]


def held_out(identity: int | str, seed: int, share: float) -> bool:
    return _drawn(identity, seed) < share * 2**64


def side_of(identity: int | str, seed: int, test: float, validation: float) -> str:
    """The two shares are taken from opposite ends, so neither moves a row of the other."""
    drawn = _drawn(identity, seed)
    return "test" if drawn < test * 2**64 else "validation" if 2**64 - drawn <= validation * 2**64 else "train"


def _drawn(identity: int | str, seed: int) -> int:
    return int.from_bytes(blake2b(f"{seed}:{identity}".encode(), digest_size=8).digest())
