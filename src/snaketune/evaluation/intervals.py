"""95% intervals. Rows of one group rise and fall together, so a group counts as one unit."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from snaketune.scoring.metric import built_in_metrics

Z = 1.959964


class Interval(NamedTuple):
    value: float
    low: float | None
    high: float | None

    def as_change(self) -> dict[str, Any]:
        """Return it as a stored difference, which is `noise` if its interval holds 0."""
        return self._asdict() | {"noise": self.low is None or self.high is None or self.low <= 0 <= self.high}


def are_shares(metric: str, scores: Sequence[float]) -> bool:
    """Whether each row is right, wrong or a tie. Users' functions and benchmarks declare nothing, so scores decide."""
    declared = built_in_metrics().get(metric)
    return (declared is None or declared.is_share) and all(score in (0, 0.5, 1) for score in scores)


def student(freedom: int) -> float:
    """Return the 97.5% point of Student's t."""
    from scipy.special import stdtrit

    return float(stdtrit(freedom, 0.975))


def _mean_and_variance(
    scores: Sequence[float], weights: Sequence[float], groups: Sequence[Hashable]
) -> tuple[float, float, int]:
    """The weighted mean, its variance by leaving out one group at a time, and the number of groups."""
    sums: dict[Hashable, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for score, weight, group in zip(scores, weights, groups, strict=True):
        sums[group][0] += score * weight
        sums[group][1] += weight
    total, mass, units = sum(s for s, _ in sums.values()), sum(w for _, w in sums.values()), len(sums)
    if units < 2:
        return total / mass, math.nan, units
    spread = sum(((total - s) / (mass - w) - total / mass) ** 2 for s, w in sums.values())
    return total / mass, spread * (units - 1) / units, units


def for_mean(scores: Sequence[float], weights: Sequence[float], groups: Sequence[Hashable]) -> Interval:
    """Return a weighted mean with its interval. One unit gives none.

    It is taken on a log scale for scores that cannot be negative, such as losses, which are skewed.
    """
    mean, variance, units = _mean_and_variance(scores, weights, groups)
    if units < 2:
        return Interval(mean, None, None)
    margin = student(units - 1) * math.sqrt(variance)
    if min(scores) >= 0 and mean > 0:
        factor = math.exp(min(margin / mean, 20))
        return Interval(mean, mean / factor, mean * factor)
    return Interval(mean, mean - margin, mean + margin)


def for_share(scores: Sequence[float], groups: Sequence[Hashable]) -> Interval:
    """Return a share with Wilson's interval, for the number of independent rows that the groups are worth."""
    share, variance, units = _mean_and_variance(scores, [1] * len(scores), groups)
    rows = float(len(scores))
    if units < rows:
        rows = min(rows, share * (1 - share) / variance * (Z / student(units - 1)) ** 2) if variance > 0 else units
    return Interval(share, *wilson(share, rows))


def wilson(share: float, rows: float) -> tuple[float, float]:
    """Return the ends of Wilson's interval."""
    centre = share + Z**2 / (2 * rows)
    margin = Z * math.sqrt(share * (1 - share) / rows + Z**2 / (4 * rows**2))
    low, high = ((centre + side * margin) / (1 + Z**2 / rows) for side in (-1, 1))
    return max(0.0, min(low, share)), min(1.0, max(high, share))


def for_difference(
    gaps: Sequence[float], weights: Sequence[float], groups: Sequence[Hashable], shares: bool
) -> Interval:
    """Return the interval of two results' mean difference, from each row's own: what the rows share has cancelled."""
    gap, variance, units = _mean_and_variance(gaps, weights, groups)
    if units < 2:
        return Interval(gap, None, None)
    # A few rows that all agree prove little, so shares get the doubt of one more row that could go either way.
    margin = student(units - 1) * math.sqrt(variance + shares / len(groups) ** 2)
    bound = 1.0 if shares else math.inf
    return Interval(gap, max(-bound, gap - margin), min(bound, gap + margin))
