"""The one rule for rows without a score, in evals, gates, choices, early stopping and rewards.

A row that no model could score leaves the count. Any other is missing, and stands at the metric's worst value. A metric
that has no worst value may miss 5% of its rows.
"""

from typing import NamedTuple

from snaketune import tasks
from snaketune.config.judges import Judge
from snaketune.config.rewards import is_environments
from snaketune.data.records import Row
from snaketune.scoring.metric import KILLED, NOT_APPLICABLE, TIMED_OUT, TOO_LARGE

NO_MODEL_COULD = (NOT_APPLICABLE, "no_reference", "no_prompt", "no_pair", "gold_failed")
LIMITS = (TIMED_OUT, TOO_LARGE)
"""A reply that passes one of these is itself at fault, so an eval gives it the worst score where there is one."""
MOST_MISSING = 0.05
CURES = {
    "too_long": "Raise `train.max_length`, or use a model or judge with a longer context",
    "skipped": "Mend those rows",
    TIMED_OUT: "Raise `timeout`, or for a query `options.seconds`",
    KILLED: "See why the machine kills the environment's process, as for lack of memory",
    "unreadable": "Reword judges.{metric}.rubric, or give that judge another model",
    "verdict_cut_off": "Raise judges.{metric}.max_new_tokens",
    "rejected": "The stage's log has the server's words",
}


class Range(NamedTuple):
    """The scores that a metric can give."""

    low: float
    high: float

    def worst(self, direction: float) -> float:
        """`direction` is above 0 where higher is better."""
        return self.low if direction >= 0 else self.high

    def best(self, direction: float) -> float:
        return self.high if direction >= 0 else self.low


def range_of(metric: str, judge: Judge | None = None, row: Row | None = None) -> Range | None:
    """Returns a judge's scale, 0 to 1 for a built-in share, and None for a metric whose ends are not known.

    The score of a built-in environment needs a `row` that names it.
    """
    if judge:
        return Range(*map(float, judge.scale))
    if is_environments(metric) and isinstance(origin := (row or {}).get("environment"), dict):
        return Range(0.0, 1.0) if getattr(tasks.environments().get(origin["name"]), "is_share", False) else None
    known = tasks.metrics().get(metric)
    return Range(0.0, 1.0) if known and known.is_share else None


def is_missing(score: float | str) -> bool:
    """Whether a row lacks a score that another model, or another reply, could have had."""
    return isinstance(score, str) and score not in NO_MODEL_COULD


def too_many(missing: float, rows: float) -> bool:
    return missing > MOST_MISSING * rows


def in_words(causes: dict[str, int]) -> str:
    return ", ".join(f"{number:,} {cause}" for cause, number in causes.items())


def cure(causes: dict[str, int], metric: str) -> str:
    """Says what to do about the commonest of these causes that has a cure."""
    known = (cause for cause in sorted(causes, key=lambda each: -causes[each]) if cause in CURES)
    return CURES.get(next(known, ""), "").format(metric=metric)
