"""95% intervals for metrics of a whole set, by a seeded bootstrap over units.

These metrics are biased, and the percentiles of the resamples would double that bias. So the resamples only say how
far, and to which side, an estimate falls from the totals that it was drawn from.
"""

import math
from collections.abc import Hashable, Sequence
from functools import lru_cache

import numpy as np
from scipy import sparse

from snaketune.evaluation import distances
from snaketune.evaluation.intervals import Interval, Z, student, wilson
from snaketune.scoring.set_metrics import Aggregate, Counts

RESAMPLES = 1000
MOST_UNITS = 4000
"""More are dealt at random into this many bundles, whose totals vary as much. The width is then 1% less precise."""
MOST_UNDEFINED = 0.05
"""The share of resamples without a value, above which there is no interval."""
BLOCK = 10_000_000
"""The most resampled totals that are held at once."""


def for_value(aggregate: Aggregate, value: float, rows: Sequence[Counts], groups: Sequence[Hashable]) -> Interval:
    """Return the interval of the rows' `value`. It always holds that value. One unit gives none."""
    unit_of = _units(groups)
    if (units := unit_of.max() + 1) < 2:
        return Interval(value, None, None)
    totals = _Totals(aggregate, rows, unit_of)
    if aggregate.distances:
        found = totals.sum_of_distances()
        return _around(value, found.low, found.high, floor=0.0)
    bias, variance = _moments(totals.resampled() - value, units)
    if not aggregate.at_end:
        margin = student(units - 1) * math.sqrt(variance)
        return _around(value, value - bias - margin, value - bias + margin)
    # Wilson's, for the number of independent rows that would vary as much.
    share, worth = min(1.0, max(0.0, value - bias)), float(len(set(groups)))
    if variance > 1e-18 and 0 < share < 1:
        worth = share * (1 - share) / variance * (Z / student(units - 1)) ** 2
    return _around(value, *wilson(share, worth), floor=0.0)


def for_difference(
    aggregate: Aggregate, values: Sequence[float], sides: Sequence[Sequence[Counts]], groups: Sequence[Hashable]
) -> Interval:
    """Return the interval of the first of two `values` less the second. Each resample takes the same units of both."""
    unit_of, gap = _units(groups), values[0] - values[1]
    if (units := unit_of.max() + 1) < 2:
        return Interval(gap, None, None)
    ours, theirs = (_Totals(aggregate, rows, unit_of) for rows in sides)
    if aggregate.distances:
        return _around(gap, *distances.difference(ours.sum_of_distances(), theirs.sum_of_distances()), floor=-1.0)
    bias, variance = _moments(ours.resampled() - theirs.resampled() - gap, units)
    # A few rows that all agree prove little, so shares get the doubt of one more row that could go either way.
    margin = student(units - 1) * math.sqrt(variance + bool(aggregate.at_end) / len(groups) ** 2)
    return _around(gap, gap - bias - margin, gap - bias + margin, floor=-1.0 if aggregate.at_end else None)


def _units(groups: Sequence[Hashable]) -> np.ndarray:
    """Number each row's unit."""
    numbers = {group: n for n, group in enumerate(dict.fromkeys(groups))}
    dealt = np.random.default_rng(0).permutation(len(numbers)) % MOST_UNITS
    return dealt[[numbers[group] for group in groups]]


@lru_cache(maxsize=1)
def _times_taken(units: int) -> np.ndarray:
    """Return how often each unit is taken, with a column for each resample."""
    taken = np.random.default_rng(0).integers(units, size=(units, RESAMPLES)) * RESAMPLES + np.arange(RESAMPLES)
    return np.bincount(taken.ravel(), minlength=units * RESAMPLES).reshape(units, RESAMPLES).astype(float)


@lru_cache(maxsize=1)
def _signs(units: int) -> np.ndarray:
    """Return the weights of a wild bootstrap, which keeps the size of the noise in a bin of one or two rows."""
    signs = np.random.default_rng(0).choice([-1.0, 1.0], size=(units, RESAMPLES))
    return (signs - signs.mean(axis=0)) * math.sqrt(units / (units - 1)) * student(units - 1) / Z


def _moments(errors: np.ndarray, units: int) -> tuple[float, float]:
    """Return the bias and the variance. Both are NaN if too many resamples have no value."""
    known = errors[np.isfinite(errors)]
    if len(known) < (1 - MOST_UNDEFINED) * len(errors):
        return math.nan, math.nan
    return float(known.mean()), float(known.var() * units / (units - 1))


def _around(value: float, low: float, high: float, floor: float | None = None) -> Interval:
    """Widen the ends to hold the value. A metric with a `floor` reaches from there to 1."""
    if math.isnan(low):
        return Interval(value, None, None)
    if floor is not None:
        low, high = max(floor, low), min(1.0, high)
    return Interval(value, float(min(low, value)), float(max(high, value)))


class _Totals:
    """Some rows' counts, added up for each unit."""

    def __init__(self, aggregate: Aggregate, rows: Sequence[Counts], unit_of: np.ndarray) -> None:
        self.aggregate, self.units = aggregate, int(unit_of.max()) + 1
        self.names = {name: n for n, name in enumerate(sorted({name for counts in rows for name in counts}))}
        numbers = np.array([number for counts in rows for number in counts.values()], float)
        places = [self.names[name] for counts in rows for name in counts], unit_of.repeat(list(map(len, rows)))
        self.by_unit = sparse.csr_array((numbers, places), shape=(len(self.names), self.units))

    def resampled(self) -> np.ndarray:
        """Return the value of each resample."""
        parts = min(RESAMPLES, 1 + len(self.names) * RESAMPLES // BLOCK)
        blocks = np.array_split(_times_taken(self.units), parts, axis=1)
        return np.concatenate([self._values(self.by_unit @ block) for block in blocks])

    def _values(self, totals: np.ndarray) -> np.ndarray:
        """Return the value of each column of totals."""
        formula = self.aggregate.formula
        if not self.aggregate.takes_arrays:
            return np.array([formula(dict(zip(self.names, each.tolist(), strict=True))) for each in totals.T])
        return np.broadcast_to(formula(dict(zip(self.names, totals, strict=True))), totals.shape[1:])

    def sum_of_distances(self) -> distances.Estimate:
        is_gap = np.array([name.startswith(self.aggregate.distances) for name in self.names])
        gaps = self.by_unit[is_gap] / self.by_unit[~is_gap].sum()
        return distances.estimate(gaps.sum(axis=1), gaps @ _signs(self.units))
