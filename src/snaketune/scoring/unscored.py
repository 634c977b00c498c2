"""The one rule for rows without a score, in evals, gates, choices, early stopping and rewards.

A row that no model could score leaves the count. Any other is missing, and stands at the metric's worst value. A metric
that has no worst value may miss 5% of its rows.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import starmap
from typing import NamedTuple

from snaketune.config.judges import Judge
from snaketune.config.rewards import is_environments
from snaketune.data.records import Row
from snaketune.errors import UserError
from snaketune.rollouts.environments import built_in_environments
from snaketune.rollouts.trajectory import FAILED, KILLED, Trajectory
from snaketune.scoring.metric import (
    NOT_APPLICABLE,
    NOT_FINITE,
    TIMED_OUT,
    TOO_LARGE,
    Score,
    ScoreSpec,
    aggregate_of,
    built_in_metrics,
)

NO_MODEL_COULD = (NOT_APPLICABLE, "no_reference", "no_prompt", "no_pair", "gold_failed", "reference_not_json")
LIMITS = (TIMED_OUT, TOO_LARGE)
"""A reply that passes one of these is itself at fault, so an eval gives it the worst score where there is one."""
MOST_MISSING = 0.05
REAL = (int, float)
CURES = {
    "too_long": "Raise `train.max_length`, or use a model or judge with a longer context",
    "skipped": "Mend those rows",
    TIMED_OUT: "Raise `timeout`, or for a query `options.seconds`",
    KILLED: "See why the machine kills the environment's process, as for lack of memory",
    "unreadable": "Reword judges.{metric}.rubric, or give that judge another model",
    "verdict_cut_off": "Raise judges.{metric}.max_new_tokens",
    "no_probability": "Raise `max_new_tokens` if a label was cut off. A reply under `output: json` has none",
    "rejected": "The stage's log has the server's words",
}


class Range(NamedTuple):
    """The scores that a metric can give."""

    low: float
    high: float

    def worst(self, direction: float) -> float:
        """Return its worst end. `direction` is above 0 where higher is better."""
        return self.low if direction >= 0 else self.high

    def best(self, direction: float) -> float:
        return self.high if direction >= 0 else self.low


@dataclass(frozen=True)
class ScoreColumn:
    """One scorer's scores of some trajectories, and what stands in for those that are missing."""

    spec: ScoreSpec
    rubric: Judge | None
    trajectories: Sequence[Trajectory]
    scores: list[Score]

    @property
    def range(self) -> Range | None:
        return range_of(self.spec.name, self.rubric, [each.row for each in self.trajectories])

    def require_finite(self) -> None:
        """Raise if a score was NaN or an infinity, by which nothing can be trained or selected."""
        if NOT_FINITE in self.scores:
            raise UserError(
                f"{self.trajectories[self.scores.index(NOT_FINITE)].place}: {self.spec.name} returned NaN or an "
                "infinity. Return a finite number, or None where it does not apply."
            )

    def with_missing_at_worst(self) -> list[Score]:
        """Return the scores with the worst value for each missing one, if the metric has a worst value."""
        return self._at_worst(self.range, is_missing)

    def with_faults_at_worst(self) -> list[Score]:
        """Return the scores as an eval stores them: a reply that passed a limit or broke its environment has the worst.

        Other causes stay, for gates to weigh. For a failed episode, a metric whose ends are not known is taken to reach
        from 0 to 1, and as far as any of these scores, unless it is of a whole set.
        """
        if (ends := self.range) or aggregate_of(self.spec.name, self.scores):
            return self._at_worst(ends, (FAILED + LIMITS).__contains__)
        return self._at_worst(self._seen(0.0, 1.0), FAILED.__contains__)

    def _at_worst(self, ends: Range | None, applies: Callable[[Score], bool]) -> list[Score]:
        def worst(index: int, score: Score) -> Score:
            if not ends or not applies(score):
                return score
            reference = self.trajectories[index].reference if self.trajectories else None
            return at_end(self.spec.name, reference, ends.worst(self.spec.weight))

        return list(starmap(worst, enumerate(self.scores)))

    def as_rewards(self, group_size: int) -> list[float]:
        """Return GRPO's rewards: a reply that could not be scored has the worst value, or else the worst of its group.

        So defeating a reward never pays. It is NaN where the reward does not apply, and in a group with no score.
        """
        rewards = []
        for first in range(0, len(self.scores), group_size):
            part = slice(first, first + group_size)
            group, worst = replace(self, trajectories=self.trajectories[part], scores=self.scores[part]), math.nan
            if not all(isinstance(score, str) for score in group.scores):
                worst = (group.range or group._seen()).worst(self.spec.weight)
            rewards += [math.nan if s == NOT_APPLICABLE else s if isinstance(s, REAL) else worst for s in group.scores]
        return rewards

    def _seen(self, *others: float) -> Range:
        numbers = [*others, *(score for score in self.scores if isinstance(score, REAL))]
        return Range(min(numbers), max(numbers))


def at_end(metric: str, reference: str | None, end: float) -> Score:
    """Return the score of a row that stands at one end of the metric's range: that number, or counts that give it."""
    aggregate = aggregate_of(metric, ())
    return aggregate.at_end(reference or "", end) if aggregate and aggregate.at_end else end


def weighted_sum(columns: Mapping[str, ScoreColumn], index: int) -> float | None:
    """Return one trajectory's total for `generate`, or None unless every score that applies to it gave a number."""
    parts = [(column.spec.weight, column.scores[index]) for column in columns.values()]
    parts = [(weight, score) for weight, score in parts if score != NOT_APPLICABLE]
    numbers = [weight * score for weight, score in parts if isinstance(score, REAL)]
    return round(float(sum(numbers)), 12) if parts and len(numbers) == len(parts) else None


def range_of(metric: str, judge: Judge | None = None, rows: Sequence[Row] = ()) -> Range | None:
    """Return a judge's scale, 0 to 1 for a built-in share, and None for a metric whose ends are not known.

    The score of a built-in environment needs the `rows` that name it.
    """
    if judge:
        return Range(*map(float, judge.scale))
    if is_environments(metric):
        names = [origin["name"] if isinstance(origin := row.get("environment"), dict) else "" for row in rows]
        is_share = bool(names) and all(getattr(built_in_environments().get(n), "is_share", False) for n in names)
    else:
        is_share = metric in built_in_metrics() and built_in_metrics()[metric].is_share
    return Range(0.0, 1.0) if is_share else None


def is_missing(score: Score) -> bool:
    """Return whether a row lacks a score that another model, or another reply, could have had."""
    return isinstance(score, str) and score not in NO_MODEL_COULD


def too_many(missing: float, rows: float) -> bool:
    """Return whether more rows are missing than a metric with no worst value may miss."""
    return missing > MOST_MISSING * rows


def in_words(causes: dict[str, int]) -> str:
    """List the causes with their counts."""
    return ", ".join(f"{number:,} {cause}" for cause, number in causes.items())


def cure(causes: dict[str, int], metric: str) -> str:
    """Say what to do about the commonest of these causes that has a cure."""
    known = (cause for cause in sorted(causes, key=lambda each: -causes[each]) if cause in CURES)
    return CURES.get(next(known, ""), "").format(metric=metric)
