"""Scores with a function in a worker process, under its time limit, and finds the row on which it hangs or fails."""

import random
from typing import Any

from snaketune.errors import UserError
from snaketune.rollouts.trajectory import Trajectory
from snaketune.scoring.metric import TIMED_OUT, TOO_LARGE, Score, ScoreSpec
from snaketune.scoring.user_rewards import Logged
from snaketune.system.user_code import user_function
from snaketune.system.workers import START_SECONDS, CallResult, Status, Worker, WorkerPool
from snaketune.terminal import say

ROWS_IN_A_CALL = 256
HANGS_IN_A_ROW, OTHERS_TRIED = 3, 5
"""After that many hangs, up to that many other rows show whether the fault hits all."""
CRASHED = "ended its process, by a crash, an exit or lack of memory. Mend it"


class TimedFunction:
    """A metric of replies, a user's reward or an environment's score. A worker that hangs or crashes is replaced."""

    def __init__(self, spec: ScoreSpec, pool: WorkerPool, logged: Logged) -> None:
        """What a user's function gives to `log_metric` and `log_extra` is added to `logged`."""
        self.spec, self.name, self.pool, self.logged = spec, spec.name, pool, logged
        self.worker: Worker | None = self._start()
        self.hangs = 0
        self.last_scored: Trajectory | None = None

    def stop(self) -> None:
        if self.worker:
            self.worker.stop()
            self.worker = None

    def score(self, trajectories: list[Trajectory], extras: dict[str, Any]) -> list[Score]:
        """Give each trajectory a number or a cause.

        A user's function gets many rows at once, as from TRL. If that call fails, each row goes alone to find it.
        """
        size = ROWS_IN_A_CALL if user_function(self.name) else 1
        scores: list[Score] = []
        for start in range(0, len(trajectories), size):
            rows = trajectories[start : start + size]
            together = self._call(rows, extras) if len(rows) > 1 else None
            if together and together.status is Status.RETURNED:
                scores += together.value
                continue
            if together and together.is_late:
                say(f"warning: {self.name} passed its `timeout` on {len(rows)} replies, which now go one at a time")
            for row in rows:
                scores.append(self._alone(row, extras))
                if self.hangs >= HANGS_IN_A_ROW:
                    self._stop_if_all_hang(row, trajectories[len(scores) :], extras)
            if together and not together.is_late:
                raise self._error(f"{rows[0].place} and the {len(rows) - 1} replies after it", together)
        return scores

    def _alone(self, row: Trajectory, extras: dict[str, Any]) -> Score:
        result = self._call([row], extras)
        if result.status is Status.STALLED:  # it may have waited for a server, and so gets a second try
            result = self._call([row], extras)
        if result.is_late:
            self.hangs += 1
            say(f"warning: {row.place}: {self.name} took longer than its timeout of {self.spec.timeout:g} s")
            return TIMED_OUT
        if result.status is not Status.RETURNED:
            raise self._error(row.place, result)
        if (score := result.value[0]) in (TIMED_OUT, TOO_LARGE):
            say(f"warning: {row.place}: {self.name} stopped the reply at one of its limits ({score})")
        return score

    def _stop_if_all_hang(self, row: Trajectory, later: list[Trajectory], extras: dict[str, Any]) -> None:
        """Raise unless another row can be scored: one that was before, or one drawn from those to come."""
        drawn = random.Random(0).sample(later, min(OTHERS_TRIED, len(later)))
        others, logged = [*filter(None, [self.last_scored]), *drawn][:OTHERS_TRIED], len(self.logged)
        if all(self._call([other], extras).is_late for other in others):
            raise UserError(
                f"{row.place}: {self.name} took longer than its timeout of {self.spec.timeout:g} s, "
                f"as on every other reply that was tried. Mend it, or raise `timeout`."
            )
        del self.logged[logged:]

    def _error(self, place: str, result: CallResult) -> UserError:
        return UserError(f"{place}: {self.name} {str(result.value or CRASHED).rstrip('.')}.")

    def _start(self) -> Worker:
        worker = self.pool.start_worker(self.spec)
        result = worker.call("load", seconds=START_SECONDS)
        if result.is_late:
            raise UserError(f"{self.name}: its file took over {START_SECONDS} s to import. Mend it.")
        if result.status is not Status.RETURNED:
            raise result.value or UserError(f"{self.name}: its file {CRASHED}.")
        return worker

    def _call(self, rows: list[Trajectory], extras: dict[str, Any]) -> CallResult:
        self.worker = self.worker or self._start()
        result = self.worker.call(
            "score", [row.without_prompt_ids() for row in rows], extras, seconds=self.spec.timeout
        )
        if result.status is Status.RETURNED:
            scores, logged = result.value
            self.logged += logged
            self.hangs, self.last_scored = 0, rows[-1]
            return result._replace(value=scores)
        if result.status is not Status.RAISED:
            self.worker = None
        return result
