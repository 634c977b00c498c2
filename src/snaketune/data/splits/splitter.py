"""Assigns one dataset's rows to their splits, and notes their inputs for `leaks`."""

from array import array
from collections.abc import Iterable, Iterator
from itertools import groupby

import numpy as np

from snaketune.config.datasets import Dataset
from snaketune.data import splits
from snaketune.data.records import Record, Row
from snaketune.data.splits.leaks import NEARLY_ALL
from snaketune.data.splits.recorded_splits import Recorded
from snaketune.errors import UserError

ENOUGH_TO_TELL = 10
"""Rows. Fewer may share an input by chance."""


class Splitter:
    def __init__(
        self,
        name: str,
        dataset: Dataset,
        seed: int,
        shares: tuple[float, float],
        group_by: str | None,
        recorded: Recorded | None,
    ) -> None:
        """`shares` are those of the test and the validation rows."""
        self.at, self.dataset, self.seed, self.shares = f"datasets.{name}", dataset, seed, shares
        self.group_by, self.recorded = group_by, recorded
        self.by_input = not group_by and dataset.split.by == "input"
        self.trained, self.held_out, self.assigned = array("Q"), array("Q"), array("Q")
        """The inputs' digests: of training rows, of held-out ones, and of those whose split was chosen here."""
        self.conversations: dict[str, int] = {}
        """The point of each group that a builder has made."""

    def previewed(self, records: Iterable[Record]) -> Iterator[Record]:
        """Pass the rows on. For those that a builder made of one conversation, first find their common point."""
        if not self.group_by:
            yield from records
            return
        for _, made in groupby(records, key=lambda record: record.place):
            together = list(made)
            rows = [row for _, row, fault in together if not fault]
            drawn_by = [row.pop(splits.DRAWN_BY) for row in rows if splits.DRAWN_BY in row]
            if drawn_by and not self.dataset.split.group_by:
                group = splits.group_of(rows[0], self.group_by)
                former = splits.point_of(group, self.seed)
                point = self.recorded.point_of_conversation(rows, former) if self.recorded else None
                self.conversations.setdefault(
                    group, splits.point_of(drawn_by[0], self.seed) if point is None else point
                )
            yield from together

    def assign(self, as_given: Row, row: Row, content: int, source_split: str) -> tuple[str, int]:
        """Return a row's split, and the digest of its input. A row that the source has held out stays there.

        The split comes from the row `as_given`, without the dataset's `system` and `tools`, so editing those moves
        none.
        """
        given, point = splits.input_digest(row), None
        identity: int | str
        if self.group_by:
            identity = splits.group_of(row, self.group_by)
            point = self.conversations.get(identity)
        elif self.dataset.environment:
            identity = row["seed"]  # of the source's row alone
        elif self.by_input:
            identity = given if row is as_given else splits.input_digest(as_given)
            point = self.recorded.point(row, given, content) if self.recorded and source_split == "train" else None
        else:
            identity = content if row is as_given else splits.content_digest(as_given)
        if source_split != "train":
            return source_split, given
        return splits.split_at(splits.point_of(identity, self.seed) if point is None else point, *self.shares), given

    def keep(self, split: str, given: int, source_split: str) -> None:
        """Note a row that was written."""
        (self.trained if split == "train" else self.held_out).append(given)
        if source_split == "train":
            self.assigned.append(given)

    def require_distinct_inputs(self) -> None:
        """Stop if nearly all rows have one input, since no share of them could then be held out."""
        if self.by_input and any(self.shares) and self.shares[0] < 1 and len(self.assigned) >= ENOUGH_TO_TELL:
            most = int(np.unique(self.assigned, return_counts=True)[1].max())
            if most >= NEARLY_ALL * len(self.assigned):
                raise UserError(
                    f"{self.at}: {most:,} of {len(self.assigned):,} rows have the same input, so they would all be in "
                    "one split. If the input lies in another column, name it in `columns:`. If one prompt is meant to "
                    "have many replies, set `split: {by: row}`."
                )
