"""Metrics of a whole set, such as F1, which are no mean of rows. Each row gives counts, and their totals a value."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

from snaketune.errors import UserError, first_line
from snaketune.system.user_code import load_function, user_function, where

Counts = dict[str, float]
"""A row's numbers by name. A name that it lacks counts 0."""
ATTRIBUTE = "aggregate"
"""Of a user's function, which makes it a metric of a whole set."""


@dataclass(frozen=True)
class Aggregate:
    """How the rows' counts become a value."""

    formula: Callable[[Mapping[str, Any]], Any]
    """Takes the totals, and gives NaN where it is undefined."""
    at_end: Callable[[str, float], Counts] | None = None
    """Gives the counts of a row with this reference that scores 0, or 1. They stand in for a missing row's."""
    takes_arrays: bool = True
    """Each total may be an array, with a number for every resample of a bootstrap."""
    distances: str = ""
    """If it adds up absolute values of some totals, and divides by the only other one: how the former's names begin."""

    def value(self, totals: Mapping[str, float]) -> float | None:
        """Return the value of these totals, if they have one."""
        found = float(self.formula(totals))
        return found if math.isfinite(found) else None


def add_up(rows: Iterable[Counts]) -> Counter[str]:
    totals: Any = Counter()
    for counts in rows:
        for name, number in counts.items():
            totals[name] += number
    return totals


def f1(right: Any, wrong: Any) -> Any:
    """Return the F1 of true positives, and of false positives and misses together. With none of either it is 1."""
    nothing = right + wrong == 0
    return (2 * right + nothing) / (2 * right + wrong + nothing)


def of_user(metric: str) -> Aggregate:
    """Return the aggregate of a user's function. Its file is loaded only once a value is asked for."""
    return Aggregate(partial(_users_value, metric, cache(partial(_load, metric))), takes_arrays=False)


def _users_value(metric: str, load: Callable[[], Callable[..., Any]], totals: Mapping[str, float]) -> float:
    formula, at = load(), f"{metric}.{ATTRIBUTE}"
    try:
        found = formula(Counter({name: total for name, total in totals.items() if total}))
    except ZeroDivisionError:
        return math.nan
    except Exception as error:
        place = where(error, Path(metric.rpartition(":")[0]))
        raise UserError(f"{at} raised {type(error).__name__} at {place}: {first_line(error)}. Mend it.") from None
    if found is not None and not hasattr(found, "__float__"):
        raise UserError(f"{at} returned {found!r:.40}. Return a number, or None where there is none.")
    return math.nan if found is None else float(found)


def _load(metric: str) -> Callable[..., Any]:
    file, name = user_function(metric) or (Path(), "")
    return _loaded(file, name, file.resolve(), file.read_bytes())


@cache
def _loaded(file: Path, name: str, *_state: object) -> Callable[..., Any]:
    return getattr(load_function(file, name), ATTRIBUTE)
