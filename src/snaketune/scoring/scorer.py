"""Scores replies with a metric or a reward, in a process of its own, which can be killed when it hangs."""

import os
import random
import subprocess
import sys
from collections.abc import Iterable
from multiprocessing import Pipe
from typing import Any, Self

from snaketune.errors import UserError
from snaketune.scoring.metric import TIMED_OUT, TOO_LARGE, Prediction
from snaketune.system import process_tree
from snaketune.system.deadline import Deadline
from snaketune.system.user_code import user_function
from snaketune.terminal import say

ROWS_IN_A_CALL = 256
HANGS_IN_A_ROW, OTHERS_TRIED = 3, 5
"""After that many hangs, up to that many other rows show whether the fault hits all."""
START_SECONDS = 300
"""A user's file may import a large library."""

Score = float | str
"""A number, or why there is none."""


class Scorer:
    """Gives each reply a number or a cause. Its `timeout` is a `Deadline`, so no score depends on the load."""

    def __init__(
        self,
        name: str,
        options: dict[str, Any],
        timeout: float,
        own_options: Iterable[str] = (),
        weight: float | None = None,
    ) -> None:
        """`own_options` are meant for no other metric, so a user's function must take them. A reward has a `weight`."""
        self.name, self.options, self.timeout, self.own_options = name, options, timeout, list(own_options)
        self.weight = weight
        self.process: subprocess.Popen[bytes] | None = None
        self.hangs = 0
        self.last_scored: Prediction | None = None
        self.logged: list[tuple[str, str, Any]] = []
        """What a user's function gave to `log_metric` and `log_extra`."""

    def __enter__(self) -> Self:
        self._start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.process:
            process_tree.kill(self.process.pid)
            self.process.wait()
            self.pipe.close()
            self.process = None

    def score(self, predictions: list[Prediction], **extras: Any) -> list[Score]:
        """A user's function gets many rows at once, as from TRL. If that call fails, each row goes alone to find it."""
        size = ROWS_IN_A_CALL if user_function(self.name) else 1
        scores: list[Score] = []
        for start in range(0, len(predictions), size):
            rows = predictions[start : start + size]
            kind, found = self._call(rows, extras) if len(rows) > 1 else ("alone", "")
            if kind == "scores":
                scores += list(found)
                continue
            if kind == TIMED_OUT:
                say(f"warning: {self.name} passed its `timeout` on {len(rows)} replies, which now go one at a time")
            for row in rows:
                scores.append(self._alone(row, extras))
                if self.hangs >= HANGS_IN_A_ROW:
                    self._stop_if_all_hang(row, predictions[len(scores) :], extras)
            if kind == "fault":
                raise self._error(f"{rows[0].place} and the {len(rows) - 1} replies after it", found)
        return scores

    def _alone(self, prediction: Prediction, extras: dict[str, Any]) -> Score:
        kind, found = self._call([prediction], extras)
        if kind == TIMED_OUT and found.was_blocked:  # it may have waited for a server, and so gets a second try
            kind, found = self._call([prediction], extras)
        if kind == "fault":
            raise self._error(prediction.place, found)
        if kind == TIMED_OUT:
            self.hangs += 1
            say(f"warning: {prediction.place}: {self.name} took longer than its timeout of {self.timeout:g} s")
            return TIMED_OUT
        if found[0] in (TIMED_OUT, TOO_LARGE):
            say(f"warning: {prediction.place}: {self.name} stopped the reply at one of its limits ({found[0]})")
        return found[0]

    def _stop_if_all_hang(self, row: Prediction, later: list[Prediction], extras: dict[str, Any]) -> None:
        """Raise unless another row can be scored: one that was before, or one drawn from those to come."""
        drawn = random.Random(0).sample(later, min(OTHERS_TRIED, len(later)))
        others, logged = [*filter(None, [self.last_scored]), *drawn][:OTHERS_TRIED], len(self.logged)
        if all(self._call([other], extras)[0] == TIMED_OUT for other in others):
            raise UserError(
                f"{row.place}: {self.name} took longer than its timeout of {self.timeout:g} s, "
                f"as on every other reply that was tried. Mend it, or raise `timeout`."
            )
        del self.logged[logged:]

    def _error(self, place: str, fault: str) -> UserError:
        return UserError(f"{place}: {self.name} {fault.rstrip('.')}.")

    def _start(self) -> None:
        self.pipe, theirs = Pipe()
        command = [
            sys.executable,
            "-P",
            "-m",
            "snaketune.scoring.scoring_process",
            str(theirs.fileno()),
            str(os.getpid()),
        ]
        with theirs:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], start_new_session=True
            )
        kind, found = self._ask((self.name, self.options, self.own_options, self.weight), START_SECONDS)
        if kind != "ready":
            self.__exit__()
            late = f"{self.name}: its file took over {START_SECONDS} s to import. Mend it."
            raise UserError(late if kind == TIMED_OUT else found)

    def _call(self, predictions: list[Prediction], extras: dict[str, Any]) -> tuple[str, Any]:
        if not self.process:
            self._start()
        kind, found = self._ask((predictions, extras), self.timeout)
        if kind == "scores":
            found, logged = found
            self.logged += logged
            self.hangs, self.last_scored = 0, predictions[-1]
        return kind, found

    def _ask(self, request: Any, seconds: float) -> tuple[str, Any]:
        """Return the kind of answer and its content, which for a call that timed out is its deadline."""
        assert self.process
        try:
            self.pipe.send(request)
            if (deadline := Deadline(self.process.pid, seconds)).wait(self.pipe):
                return self.pipe.recv()
            answer: tuple[str, Any] = TIMED_OUT, deadline
        except (EOFError, ConnectionError):
            answer = "fault", "ended its process, by a crash, an exit or lack of memory. Mend it"
        self.__exit__()
        return answer
