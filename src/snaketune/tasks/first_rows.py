"""The `first_rows` builder: the beginning of a source, by a count or a share."""

import math
import pickle
import tempfile
from collections.abc import Iterable, Iterator
from fractions import Fraction

from snaketune.data.builders import Builder
from snaketune.data.records import Record
from snaketune.errors import LeftOut, UserError

PAST = "past the first rows"


def first_rows(records: Iterable[Record], rows: int | None = None, share: float | None = None) -> Iterator[Record]:
    """Keep the first `rows`, or the first `share` of the rows, rounded up. The others are counted."""
    if (rows is None) == (share is None):
        raise UserError("options: first_rows takes either `rows` or `share`. Give one of the two.")
    if share is not None:
        if type(share) not in (int, float) or not 0 < share <= 1:
            raise UserError(f"options.share: should be above 0 and at most 1, not {share!r}.")
        yield from _first_share(records, share)
        return
    if type(rows) is not int or rows < 1:
        raise UserError(f"options.rows: should be a whole number above 0, not {rows!r}.")
    for number, record in enumerate(records):
        yield record if number < rows else record._replace(fault=LeftOut(PAST))


def _first_share(records: Iterable[Record], share: float) -> Iterator[Record]:
    """Count the rows while they wait on disk, since a source that is cut may be larger than the memory."""
    with tempfile.TemporaryFile() as waiting:
        total = 0
        for record in records:
            pickle.dump(record, waiting)
            total += 1
        waiting.seek(0)
        kept = math.ceil(total * Fraction(str(share)))
        yield from (pickle.load(waiting) for _ in range(kept))
    yield from (Record("", {}, LeftOut(PAST)) for _ in range(total - kept))


BUILDERS = {"first_rows": Builder(first_rows, reads_ahead=True, only_selects=True)}
