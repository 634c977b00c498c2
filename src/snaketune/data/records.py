"""A row on its way from a file, with the place that it came from."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

from snaketune.errors import BadRow

Row = dict[str, Any]

MAX_ROW_CHARACTERS = 16_000_000
MAX_NESTING = 64


class Record(NamedTuple):
    place: str
    """`file:line`, or `file:row N` for a format without lines."""
    row: Row
    fault: BadRow | None = None


def too_large() -> BadRow:
    return BadRow(f"the row is longer than {MAX_ROW_CHARACTERS:,} characters", detail="split it into several rows")


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """Return a column's name without the differences that people do not mean: case, and spaces or hyphens for `_`."""
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def cell(row: Row, name: str) -> Any:
    """Return the value of a column however its name is typed, or None."""
    if name in row:
        return row[name]
    return next((value for key, value in row.items() if fold(key) == fold(name)), None)


def each(records: Iterable[Record], convert: Callable[[Row], Iterable[Row]]) -> Iterator[Record]:
    """Turn every sound row into any number of rows. A `BadRow` marks that row and stops nothing."""
    for record in records:
        if record.fault:
            yield record
            continue
        try:
            rows = list(convert(record.row))
        except BadRow as fault:
            yield Record(record.place, record.row, fault)
        else:
            yield from (Record(record.place, row) for row in rows)
