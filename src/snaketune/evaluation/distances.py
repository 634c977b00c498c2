"""95% intervals for a sum of absolute gaps, such as the calibration error.

Noise alone makes such a sum positive: a perfectly calibrated model gets about 0.01 on 3,000 rows. How much it adds
depends on the true gaps. So true values are tried in turn, and those under which the estimate is no surprise are kept.
"""

import math
from typing import NamedTuple

import numpy as np

SHIFTS = np.r_[-1e15, -np.geomspace(400, 7, 20), np.linspace(-6, 4, 51)]
"""By which the sum is moved, in standard deviations. Each gap takes its share of the variance, and stops at 0."""


class Estimate(NamedTuple):
    centre: float
    """The true value that gives this estimate on average."""
    low: float
    high: float
    resampled: np.ndarray
    """The estimates that it gives, for the correlation with another model's."""


def estimate(gaps: np.ndarray, noise: np.ndarray) -> Estimate:
    """Estimate the sum of the absolute true gaps. `noise` has a row for each gap, and a column for each resample."""
    value, spread = abs(gaps).sum(), noise.std(axis=1) + 1e-12
    # Noise also makes the gaps more unequal than they are. That part of their variance is taken out.
    sizes = abs(gaps) / spread
    mean = np.average(sizes, weights=spread)
    variance = np.average((sizes - mean) ** 2, weights=spread)
    sizes = mean + (sizes - mean) * math.sqrt(1 - 1 / max(1, variance))
    tried = (spread * sizes + SHIFTS[:, None] * spread**2 / np.linalg.norm(spread)).clip(min=0)
    truths, first = np.unique(tried.sum(axis=1), return_index=True)
    resampled = abs(np.copysign(tried[first], gaps)[:, :, None] + noise).sum(axis=1)
    curves = np.maximum.accumulate([resampled.mean(axis=1), *np.quantile(resampled, [0.975, 0.025], axis=1)], axis=1)
    centre, low, high = (float(np.interp(value, curve, truths)) for curve in curves)
    return Estimate(centre, low, max(high, value), resampled[abs(truths - centre).argmin()])


def difference(ours: Estimate, theirs: Estimate) -> tuple[float, float]:
    """Return the ends for ours less theirs, from their own ends and their correlation (Zou and Donner's MOVER)."""
    with np.errstate(all="ignore"):
        alike = float(np.nan_to_num(np.corrcoef(ours.resampled, theirs.resampled)[0, 1]))

    def margin(first: float, second: float) -> float:
        return math.sqrt(max(0, first**2 + second**2 - 2 * alike * first * second))

    gap = ours.centre - theirs.centre
    below = margin(ours.centre - ours.low, theirs.high - theirs.centre)
    return gap - below, gap + margin(ours.high - ours.centre, theirs.centre - theirs.low)
