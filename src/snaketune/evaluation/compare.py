"""Pairs a model's rows with those of the model that a gate holds it against."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from snaketune.evaluation import table, turns
from snaketune.evaluation.table import Cell, Column
from snaketune.scoring import unscored

OF_LENGTH = ("stop_rate", "length", "word_count")


@dataclass
class Pairing:
    ours: Column
    pairs: list[tuple[Cell, Cell]] = field(default_factory=list)
    """The rows that both scored."""
    unsure: list[tuple[Cell, Cell]] = field(default_factory=list)
    """The rows that one of them missed, with the model at its worst there and a rival at its best."""
    rival_missing: Counter[str] = field(default_factory=Counter)
    rows: int = 0
    """All that either could have been scored on."""

    @property
    def difference(self) -> float | None:
        """The model's mean less the other's. None unless they share half of their rows."""
        return _difference(self.pairs) if 2 * len(self.pairs) >= self.rows else None

    @property
    def at_worst(self) -> float | None:
        return None if self.difference is None else _difference([*self.pairs, *self.unsure])

    @property
    def cut_off(self) -> int:
        """The rows on which the rival's reply was cut off, where that is not what the metric measures."""
        if self.ours.metric in OF_LENGTH or turns.needs_of(self.ours.metric) not in ("reply", "label"):
            return 0
        return sum(theirs.cut_off for _, theirs in self.pairs)

    @property
    def had_it_finished(self) -> float | None:
        """`at_worst`, had each of those replies got the best score: the metric's, or else the best of any row.

        Where the model's reply was cut off too, the rival only draws level.
        """
        direction = self.ours.direction
        seen = (float(cell.score) for pair in self.pairs for cell in pair)
        best = ends.best(direction) if (ends := self.ours.range) else max(seen, key=lambda score: score * direction)

        def finished(ours: Cell, theirs: Cell) -> Cell:
            level = max(ours, theirs, key=lambda cell: float(cell.score) * direction).score
            return theirs._replace(score=level if ours.cut_off else best) if theirs.cut_off else theirs

        return _difference([*((a, finished(a, b)) for a, b in self.pairs), *self.unsure])


def pair(ours: Column, theirs: Column, is_rival: bool) -> Pairing:
    """A row that only the model's own start missed is left out. For `loss`, a row must have as many tokens for both."""
    found, ends, direction = Pairing(ours), ours.range, ours.direction
    if ours.value is None or theirs.figures.get("value") is None:
        return found
    for a, b in zip(ours.cells, theirs.cells, strict=True):
        if a.leaked or not any(cell.is_scored or unscored.is_missing(cell.score) for cell in (a, b)):
            continue
        found.rows += 1
        if a.is_scored and b.is_scored:
            found.pairs += [(a, b)] * (a.weight == b.weight)
        elif a.is_scored and is_rival and unscored.is_missing(b.score):
            found.rival_missing[str(b.score)] += 1
            found.unsure += [(a, Cell(ends.best(direction)))] if ends else []
        elif b.is_scored and unscored.is_missing(a.score) and ends:
            found.unsure.append((Cell(ends.worst(direction)), b))
    return found


def _difference(pairs: Iterable[tuple[Cell, Cell]]) -> float | None:
    return table.mean(a._replace(score=float(a.score) - float(b.score)) for a, b in pairs)
