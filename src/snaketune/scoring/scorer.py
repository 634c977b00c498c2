"""The one `Scorer`, behind evals, early stopping, GRPO's rewards and `generate`."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from snaketune.config.rewards import Reward
from snaketune.errors import Unscorable
from snaketune.models.resolved import ResolvedModel
from snaketune.rollouts.trajectory import Trajectory
from snaketune.scoring.function_service import FunctionService
from snaketune.scoring.functions import TimedFunction
from snaketune.scoring.judges import Grader, grader
from snaketune.scoring.metric import NOT_FINITE, Score, ScoreSpec, built_in_metrics, needs_of, score_or_cause
from snaketune.scoring.unscored import ScoreColumn
from snaketune.scoring.user_rewards import Logged
from snaketune.system.workers import WorkerPool


class Scorer:
    """Scores trajectories by name: with functions, judges and reward models. Each gets a number, or why it has none.

    Whatever a name stands for is loaded at its first use, and stays until `unload` or the end of the `with` block.
    """

    def __init__(self, specs: Iterable[ScoreSpec], judges: Mapping[str, ResolvedModel]) -> None:
        """`judges` has the model behind each name that is a judge's or a reward model's."""
        self.specs, self.judges = {spec.name: spec for spec in specs}, judges
        self.logged: Logged = []
        """What users' functions gave to `log_metric` and `log_extra`. Whoever reads it clears it."""
        self._pool = WorkerPool(", ".join(self.specs), FunctionService, preload=built_in_metrics)
        self._functions: dict[str, TimedFunction] = {}
        self._graders: dict[str, Grader] = {}

    @classmethod
    def for_rewards(cls, rewards: Iterable[Reward], judges: Mapping[str, ResolvedModel]) -> Self:
        """Make the scorer of a GRPO model's `rewards`, or of the `scores` of `generate`."""
        specs = (ScoreSpec(r.name, r.options, r.timeout, tuple(r.options), r.weight, is_reward=True) for r in rewards)
        return cls(specs, judges)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._pool.__exit__(*error)
        self._graders.clear()

    def load(self, *names: str) -> None:
        """Load these, or with none given all, so that a fault in one shows before any reply is paid for."""
        for name in names or self.specs:
            if name in self.judges and name not in self._graders:
                self._graders[name] = grader(self.judges[name])
            elif name not in self.judges and name not in self._functions and needs_of(name) == "reply":
                self._functions[name] = TimedFunction(self.specs[name], self._pool, self.logged)

    def unload(self, name: str) -> None:
        """Free its model or its process."""
        self._graders.pop(name, None)
        if function := self._functions.pop(name, None):
            function.stop()

    def score(
        self, trajectories: Sequence[Trajectory], causes: Sequence[str] = (), **extras: Any
    ) -> dict[str, ScoreColumn]:
        """Return a `column` for each of its names."""
        return {name: self.column(name, trajectories, causes, **extras) for name in self.specs}

    def column(
        self, name: str, trajectories: Sequence[Trajectory], causes: Sequence[str] = (), **extras: Any
    ) -> ScoreColumn:
        """Score each trajectory by one name. `extras` are further keywords for a user's function.

        One that has a cause in `causes` is not scored, and keeps that cause. Nor are the replies of a failed episode.
        """
        reads_replies = needs_of(name) in ("reply", "label")
        causes = [
            cause or (each.ended if each.failed and reads_replies else "")
            for each, cause in zip(trajectories, causes or [""] * len(trajectories), strict=True)
        ]
        usable = [each for each, cause in zip(trajectories, causes, strict=True) if not cause]
        found = map(_finite, self._scores(name, usable, extras))
        rubric = self.judges[name].rubric if name in self.judges else None
        return ScoreColumn(self.specs[name], rubric, trajectories, [cause or next(found) for cause in causes])

    def _scores(
        self, name: str, trajectories: list[Trajectory], extras: dict[str, Any]
    ) -> Iterable[Score | Unscorable]:
        self.load(name)
        if model := self._graders.get(name):
            return model.score([t.row_for_judge for t in trajectories], [t.reply_with_calls for t in trajectories])
        if function := self._functions.get(name):
            return function.score(trajectories, extras)
        # A metric of log-probabilities reads no text that could make it hang, and so needs no process.
        return (score_or_cause(built_in_metrics()[name].score, each) for each in trajectories)


def _finite(score: Score | Unscorable) -> Score:
    if isinstance(score, str | Unscorable):
        return str(score)
    if isinstance(score, dict):
        return score if all(map(math.isfinite, score.values())) else NOT_FINITE
    return float(score) if math.isfinite(score) else NOT_FINITE
