"""Compares two results by one metric, row by row: a model with its start, with a rival or with a trivial reply."""

from collections import Counter
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from snaketune.evaluation import intervals, rivals, slices
from snaketune.evaluation.table import ABSENT, Cell, Column, ResultTable, RowId, join, mean
from snaketune.scoring.metric import needs_of

LENGTH_METRICS = ("stop_rate", "length", "word_count")

Pair = tuple[Cell, ...]
"""Our cell and theirs."""


@dataclass(frozen=True)
class Comparison:
    """Ours less theirs."""

    ours: Column
    theirs: Column

    @cached_property
    def rows(self) -> list[Pair]:
        """The rows that either could have been scored on."""
        return list(filter(self._counts, join(self.ours.cells, self.theirs.cells, absent=ABSENT)))

    def _counts(self, row: Pair) -> bool:
        return any(cell.is_scored or cell.is_missing for cell in row if cell is not ABSENT)

    @cached_property
    def pairs(self) -> list[Pair]:
        """The rows that both scored, and for `loss` over as many tokens. There are none if either has no value."""
        if self.ours.reported is None or self.theirs.reported is None:
            return []
        return [(a, b) for a, b in self.rows if a.is_scored and b.is_scored and a.weight == b.weight]

    def change(self) -> dict[str, Any] | None:
        """Return the difference over the pairs, its interval, and whether it is noise. None without a pair."""
        if not self.pairs or self.ours.rows_behind is not None:
            return None
        if self.ours.aggregate:
            return self._change_of_set()
        shares = intervals.are_shares(self.ours.metric, [float(cell.score) for pair in self.pairs for cell in pair])
        gaps, weights, groups = zip(*((gap.score, gap.weight, gap.group) for gap in _gaps(self.pairs)), strict=True)
        return intervals.for_difference(gaps, weights, groups, shares).as_change()

    def _change_of_set(self) -> dict[str, Any] | None:
        from snaketune.evaluation import bootstrap

        if not (values := self._values(self.pairs)) or not self.ours.aggregate:
            return None
        sides = [[pair[side].score for pair in self.pairs] for side in (0, 1)]
        groups = [ours.group for ours, _ in self.pairs]
        return bootstrap.for_difference(self.ours.aggregate, values, sides, groups).as_change()

    def _values(self, pairs: Sequence[Pair]) -> tuple[float, float] | None:
        ours, theirs = self.ours.over(a for a, _ in pairs), self.theirs.over(b for _, b in pairs)
        return None if ours is None or theirs is None else (ours, theirs)

    def gap(self, pairs: Sequence[Pair]) -> float | None:
        """Return our value less theirs, over these pairs."""
        if not self.ours.aggregate:
            return mean(_gaps(pairs))
        return values[0] - values[1] if (values := self._values(pairs)) else None

    def change_if_comparable(self) -> dict[str, Any] | None:
        """Return `change`, unless the pairs are fewer than half of the rows that either scored."""
        scored = max(sum(row[side].is_scored for row in self.rows) for side in (0, 1))
        return self.change() if 2 * len(self.pairs) >= scored else None


@dataclass(frozen=True)
class GateComparison(Comparison):
    """A comparison as a gate reads it: without the rows that our model trained on, and with every doubt against it."""

    is_rival: bool = True
    """False for the model's own start. A row that only the start missed is left out."""
    seen_by_rival: int = 0
    """The number of rows that both columns lack, since a previous version trained on them."""

    @classmethod
    def with_rival(cls, ours: ResultTable, rival: ResultTable, metric: str) -> "GateComparison":
        """Pair two results. With a previous version, each value is over the rows that neither model trained on."""
        own, other = ours.column(metric), rival.column(metric)
        if rivals.ABOUT not in rival.summary:
            return cls(own, other)
        seen, leaked = own.cells.keys() - other.cells.keys(), {row for row, cell in own.cells.items() if cell.leaked}
        return cls(_without(own, seen), _without(other, leaked), seen_by_rival=len(seen))

    def _counts(self, row: Pair) -> bool:
        return not row[0].leaked and super()._counts(row)

    @cached_property
    def difference(self) -> float | None:
        """The difference over the pairs. None unless they are half of the rows."""
        return self.gap(self.pairs) if 2 * len(self.pairs) >= len(self.rows) else None

    @property
    def ours_missing(self) -> Counter[str]:
        """Why our model has no score, on the rows that it missed or that only the other result has."""
        return Counter(str(a.score) for a, _ in self.rows if a.is_missing)

    @property
    def rival_missing(self) -> Counter[str]:
        """Why the rival has no score, on the rows where ours has one."""
        return Counter(str(b.score) for a, b in self.rows if self.is_rival and a.is_scored and b.is_missing)

    @property
    def unsure(self) -> list[Pair]:
        """The rows that one of them missed, with our model at its worst there and a rival at its best."""
        if not (ends := self.ours.range):
            return []
        at, worst, best = self.ours.at_end, ends.worst(self.ours.direction), ends.best(self.ours.direction)
        by_us: list[Pair] = [(at((a, b), worst), b) for a, b in self.rows if a.is_missing and b.is_scored]
        return by_us + [(a, at((a, b), best)) for a, b in self.rows if self.is_rival and a.is_scored and b.is_missing]

    @property
    def at_worst(self) -> float | None:
        return None if self.difference is None else self.gap([*self.pairs, *self.unsure])

    @property
    def cut_off(self) -> int:
        """The number of pairs in which the rival's reply was cut off, where that is not what the metric measures."""
        if self.ours.metric in LENGTH_METRICS or needs_of(self.ours.metric) not in ("reply", "label"):
            return 0
        return sum(theirs.cut_off for _, theirs in self.pairs)

    @property
    def had_it_finished(self) -> float | None:
        """`at_worst`, had each of those replies got the best score: the metric's, or else the best of any row.

        Where our model's reply was cut off too, the rival only draws level, as it does for a user's metric of a set.
        """
        ours, ends = self.ours, self.ours.range

        def best_of(cells: Iterable[Cell]) -> Cell:
            return max(cells, key=lambda cell: (ours.over([cell]) or 0) * ours.direction)

        of_all = None if ends or ours.aggregate else best_of(cell for pair in self.pairs for cell in pair)

        def finished(a: Cell, b: Cell) -> Cell:
            if ends and not a.cut_off:
                return ours.at_end((a, b), ends.best(ours.direction))
            return best_of((a, b)) if a.cut_off else of_all or a

        return self.gap([*((a, finished(a, b) if b.cut_off else b) for a, b in self.pairs), *self.unsure])


def changes_for_gates(ours: ResultTable, rival: ResultTable) -> dict[str, dict[str, Any] | None]:
    """Return each metric's change from the rival, on all rows and on each slice, by its `slices.subject`.

    They are stored, since planning cannot compute an interval without numpy.
    """
    found = {}
    for where in () if rivals.is_absent(rival) else (None, *ours.slices):
        own, other = ours.sliced(where), rival.sliced(where)
        for metric in ours.metrics:
            compared = GateComparison.with_rival(own, other, metric)
            found[slices.subject(metric, where)] = compared.change_if_comparable()
    return found


def _without(column: Column, rows: Container[RowId]) -> Column:
    cells = {row: cell for row, cell in column.cells.items() if row not in rows}
    if len(cells) == len(column.cells):
        return column
    return replace(column, cells=cells, reported=None if column.reported is None else column.over(cells.values()))


def _gaps(pairs: Sequence[Pair]) -> list[Cell]:
    return [a._replace(score=float(a.score) - float(b.score)) for a, b in pairs]
