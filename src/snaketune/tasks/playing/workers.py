"""A process for each rollout that is under way, so that a step which hangs or crashes takes no other with it."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import send_handle
from typing import Any

from snaketune.errors import UserError
from snaketune.tasks.scorer import START_SECONDS, TIMED_OUT


class Worker:
    def __init__(self, pipe: Connection, pid: int) -> None:
        self.pipe, self.pid, self.is_new = pipe, pid, True
        self.asked_at = self.deadline = 0.0

    def ask(self, seconds: float, *request: Any) -> None:
        self.asked_at = time.monotonic()
        self.deadline = self.asked_at + seconds
        with suppress(ConnectionError):  # `answer` tells
            self.pipe.send(request)

    def answers_by(self, moment: float) -> bool:
        """Its deadline is an answer too."""
        return (
            self.pipe.poll(max(0, min(moment, self.deadline) - time.monotonic())) or time.monotonic() >= self.deadline
        )

    def answer(self) -> tuple[str, Any]:
        self.is_new = False
        try:
            return self.pipe.recv() if self.pipe.poll() else (TIMED_OUT, None)
        except (EOFError, ConnectionError):
            return "fault", "ended its process, by a crash, an exit or lack of memory"


class Workers:
    """They are forks of one process that has imported the user's code, so a new one takes milliseconds."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.process: subprocess.Popen[bytes] | None = None
        self.idle: list[Worker] = []
        self.alive: set[Worker] = set()

    def start(self, names: Iterable[str]) -> None:
        if self.process:
            return
        self.pipe, theirs = Pipe()
        command = [sys.executable, "-P", "-u", "-m", "snaketune.tasks.playing.process", str(theirs.fileno())]
        with theirs:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], start_new_session=True
            )
        self.pipe.send((names := sorted(names), self.timeout))
        try:
            fault = self.pipe.recv() if self.pipe.poll(START_SECONDS) else f"took over {START_SECONDS} s to import."
        except EOFError:
            fault = "ended its process as it was imported."
        if fault:
            raise UserError(f"{', '.join(names)}: {fault}")

    def take(self) -> Worker:
        if self.idle:
            return self.idle.pop()
        assert self.process
        ours, theirs = Pipe()
        with theirs:
            send_handle(self.pipe, theirs.fileno(), self.process.pid)
        self.alive.add(worker := Worker(ours, self.pipe.recv()))
        return worker

    def discard(self, worker: Worker) -> None:
        """With whatever programs its tools have started."""
        for kill in (os.killpg, os.kill):
            with suppress(ProcessLookupError):
                kill(worker.pid, signal.SIGKILL)
        worker.pipe.close()
        self.alive.discard(worker)

    def close(self) -> None:
        for worker in list(self.alive):
            self.discard(worker)
        self.idle.clear()
        if self.process:
            self.process.kill()
            self.process.wait()
            self.pipe.close()
            self.process = None


def wait_for_any(workers: Collection[Worker]) -> None:
    wait([worker.pipe for worker in workers], max(0, min(worker.deadline for worker in workers) - time.monotonic()))
