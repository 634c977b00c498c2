"""What a metric and a score are, and the built-in metrics by name."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from snaketune.data.records import Row
from snaketune.errors import Unscorable
from snaketune.rollouts.trajectory import Trajectory
from snaketune.scoring import set_metrics
from snaketune.scoring.set_metrics import Aggregate, Counts
from snaketune.system import plugins

Score = float | Counts | str
"""A number, the counts for a metric of a whole set, or the cause of there being neither."""

NOT_APPLICABLE = "not_applicable"
"""The cause for a row that a metric is not about, which needs no warning."""
NOT_FINITE = "not_finite"
"""The cause for NaN or an infinity. It stops training, and leaves an evaluation's metric without a value."""
TIMED_OUT, TOO_LARGE = "timed_out", "too_large"
"""The causes for a reply whose checking passed a limit on time, or on memory."""


@dataclass(frozen=True)
class Metric:
    """A built-in metric. One that gives each reply a number is a reward too."""

    score: Callable[..., Any]
    """Called with a `Trajectory`, then those of the evaluation's `options:` that it names."""
    needs: Literal["loss", "reply", "label", "margin"] = "reply"
    is_share: bool = True
    """Scores lie from 0 to 1."""
    lower_is_better: bool = False
    about: Callable[[Row], bool] | None = None
    """Whether it is about a row's last reply. An eval then looks at every such turn of a conversation, and no other."""
    trivially_met: bool = False
    """A fixed reply can get its best value whatever the rows are, so a gate does not ask a model to beat that."""
    version: int = 1
    """Raise it when verdicts were wrong: stored scores are made again, and models that it rewarded get a notice."""
    reward_version: int = 1
    """Raise it when only what it paid as a reward was wrong: models get the notice, and stored scores stay."""
    prepare: Callable[[], object] | None = None
    """Called once before the first row and outside its `timeout`, to import a large library."""
    aggregate: Aggregate | None = None
    """Makes it a metric of a whole set, whose `score` returns a row's counts."""
    needs_probability: bool = False
    """It reads the label's probability, which an endpoint does not give."""

    def reward(self, trajectory: Trajectory, weight: float, **options: Any) -> float:
        """Return its score as a reward of that weight, under which a reply that says nothing gets the worst."""
        score = self.score(trajectory, **options)
        if not trajectory.says_nothing:
            return score
        if weight < 0 and not self.is_share:
            raise Unscorable("said_nothing")  # no count is the worst, so it ties with the worst of its group
        return float(weight < 0)

    @property
    def options(self) -> list[str]:
        return list(inspect.signature(self.score).parameters)[1:]


class ScoreSpec(NamedTuple):
    """One of the names that a `Scorer` scores by, with its settings."""

    name: str
    """Of a built-in metric, `my_code.py:function`, `environment[.PART]`, a judge or a reward model."""
    options: dict[str, Any]
    timeout: float
    own_options: tuple[str, ...] = ()
    """Those of the options that are meant for no other metric, so that a user's function must take them."""
    weight: float = 1
    """Below 0 where lower is better."""
    is_reward: bool = False
    """A built-in metric then pays nothing for saying nothing."""


def built_in_metrics() -> dict[str, Metric]:
    return plugins.declared("METRICS")


def needs_of(metric: str) -> str:
    """Return what a metric reads. A reward model, a judge, an environment and a user's function all read a reply."""
    return built_in_metrics()[metric].needs if metric in built_in_metrics() else "reply"


def aggregate_of(metric: str, scores: Iterable[Score]) -> Aggregate | None:
    """Return how a metric of a whole set gets its value, or None for a mean. A user's is known by its scores."""
    if metric in built_in_metrics():
        return built_in_metrics()[metric].aggregate
    return set_metrics.of_user(metric) if any(isinstance(score, dict) for score in scores) else None


def score_or_cause(function: Callable[[Trajectory], Any], trajectory: Trajectory) -> Any:
    """Return what a function gives one trajectory, or the `Unscorable` that it raises."""
    try:
        return function(trajectory)
    except Unscorable as cause:
        return cause
