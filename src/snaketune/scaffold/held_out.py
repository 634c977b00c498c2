"""Chooses how many rows are held out for testing, and which belong together."""

import re
from typing import Any, NamedTuple

from snaketune.data.images.content import images_of
from snaketune.data.records import Row, fold

GROUPS = re.compile(r"(task|conversation|dialogue|thread|session|doc|document|db|user|customer|patient)_?id")
FEWEST_GROUPS = 50
"""With fewer, the test rows would be of too few groups for a gate."""
SMALL, MOST_TESTED = 150, 1000
SAFELY_GATED = 15
"""Expected test rows. A hash decides each row's split, and so leaves the 10 that a gate needs 19 times in 20."""


class Split(NamedTuple):
    setting: dict[str, Any]
    """The dataset's `split`."""
    tested: float
    """The test rows, or groups, that are expected."""

    @property
    def is_enough(self) -> bool:
        return self.tested >= SAFELY_GATED


def split_of(rows: list[Row], images: str | None) -> Split:
    """Keep rows together that have an image or a case in common, by which a model could score from memory."""
    groups = {images: len({hash(str(images_of(row))) for row in rows})} if images else {}
    for name in (name for name in rows[0] if GROUPS.fullmatch(fold(name))):
        values = {str(row.get(name, "")) for row in rows}
        if len(values) >= FEWEST_GROUPS and values.isdisjoint(("", "None")):
            groups[name] = len(values)
    column = next((name for name, number in groups.items() if number < 0.9 * len(rows)), None)
    units = groups[column] if column else len(rows)
    share = 0.3 if units < SMALL else min(0.2, round(MOST_TESTED / units, 2))
    return Split({"test": share} | ({"group_by": column} if column else {}), share * units)
