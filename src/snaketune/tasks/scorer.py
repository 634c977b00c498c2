"""Scores replies with a metric or a reward, in a process of its own, which can be killed when it hangs."""

import os
import signal
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from multiprocessing import Pipe
from typing import Any, Self

from snaketune.config.references import user_function
from snaketune.errors import UserError
from snaketune.tasks.metric import Prediction
from snaketune.terminal import say

TIMED_OUT = "timed_out"
ROWS_IN_A_CALL = 256
HANGS_IN_A_ROW = 3
START_SECONDS = 300
"""A user's file may import a large library."""

Score = float | str
"""A number, or why there is none."""


class Scorer:
    def __init__(self, name: str, options: dict[str, Any], timeout: float, own_options: Iterable[str] = ()) -> None:
        """`own_options` are meant for no other metric, so a user's function must take them."""
        self.name, self.options, self.timeout, self.own_options = name, options, timeout, list(own_options)
        self.process: subprocess.Popen[bytes] | None = None
        self.hangs = 0
        self.logged: list[tuple[str, str, Any]] = []
        """What a user's function gave to `log_metric` and `log_extra`."""

    def __enter__(self) -> Self:
        self._start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.process:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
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
            scores += [self._alone(row, extras) for row in rows]
            if kind == "fault":
                raise self._error(f"{rows[0].place} and the {len(rows) - 1} replies after it", found)
        return scores

    def _alone(self, prediction: Prediction, extras: dict[str, Any]) -> Score:
        kind, found = self._call([prediction], extras)
        if kind == "fault":
            raise self._error(prediction.place, found)
        self.hangs = self.hangs + 1 if kind == TIMED_OUT else 0
        if self.hangs >= HANGS_IN_A_ROW:
            raise UserError(
                f"{prediction.place}: {self.name} took longer than its timeout of {self.timeout:g} s, "
                f"{self.hangs} times running. Mend it, or raise `timeout`."
            )
        if self.hangs:
            say(f"warning: {prediction.place}: {self.name} took longer than its timeout of {self.timeout:g} s")
        return TIMED_OUT if self.hangs else found[0]

    def _error(self, place: str, fault: str) -> UserError:
        return UserError(f"{place}: {self.name} {fault.rstrip('.')}.")

    def _start(self) -> None:
        self.pipe, theirs = Pipe()
        command = [sys.executable, "-P", "-m", "snaketune.tasks.scoring_process", str(theirs.fileno())]
        with theirs:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], start_new_session=True
            )
        kind, found = self._ask((self.name, self.options, self.own_options, self.timeout), START_SECONDS)
        if kind != "ready":
            self.__exit__()
            raise UserError(found or f"{self.name}: its file took over {START_SECONDS} s to import. Mend it.")

    def _call(self, predictions: list[Prediction], extras: dict[str, Any]) -> tuple[str, Any]:
        if not self.process:
            self._start()
        kind, found = self._ask((predictions, extras), self.timeout)
        if kind == "scores":
            found, logged = found
            self.logged += logged
        return kind, found

    def _ask(self, request: Any, seconds: float) -> tuple[str, Any]:
        try:
            self.pipe.send(request)
            if self.pipe.poll(seconds):
                return self.pipe.recv()
            answer: tuple[str, Any] = TIMED_OUT, None
        except (EOFError, ConnectionError):
            answer = "fault", "ended its process, by a crash, an exit or lack of memory. Mend it"
        self.__exit__()
        return answer
