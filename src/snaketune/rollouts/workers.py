"""A process for each rollout that is under way, so that a step which hangs or crashes takes no other with it."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Collection, Iterable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import send_handle
from typing import Any

from snaketune.errors import UserError
from snaketune.scoring.metric import KILLED
from snaketune.scoring.scorer import START_SECONDS, TIMED_OUT
from snaketune.system import process_tree
from snaketune.system.deadline import LOOKS, Deadline

TRIES = 3
"""Of whatever the machine kills or fails to start."""
STALLED = "stalled"
"""It ran out of time while it waited for something, which may only have been busy with other episodes."""
STALLED_SHARE = 0.1
"""Of the time limit. With less waiting than this, a step used up its time by its own work."""


class CannotStart(Exception):
    """The machine has no room for another process now."""


class Worker:
    def __init__(self, pipe: Connection, pid: int, parent: subprocess.Popen[bytes]) -> None:
        self.pipe, self.pid, self.parent, self.is_new = pipe, pid, parent, True
        self.asked_at, self.overdue = 0.0, ""
        self.deadline: Deadline | None = None

    def answers_by(self, moment: float | None) -> bool:
        """Wait until then, or with None for as long as it takes. Its end or its deadline is an answer too."""
        return self.pipe.poll(None if moment is None else max(0, moment - time.monotonic()))

    def check_deadline(self) -> None:
        """If its time is up, shut its pipe, which wakes whoever waits for the answer."""
        if not self.deadline or self.pipe.poll() or not self.deadline.passed() or self.pipe.poll():
            return
        self.overdue = STALLED if self.deadline.blocked > STALLED_SHARE * self.deadline.seconds else TIMED_OUT
        with socket.socket(fileno=os.dup(self.pipe.fileno())) as end:
            end.shutdown(socket.SHUT_RDWR)


class Workers:
    """They are forks of one process that has imported the user's code, so a new one takes milliseconds.

    A thread keeps their time. So a step gets the same limit whether or not the caller is busy generating meanwhile.
    """

    def __init__(self, timeout: float) -> None:
        self.timeout, self.names = timeout, list[str]()
        self.process: subprocess.Popen[bytes] | None = None
        self.idle: list[Worker] = []
        self.alive: set[Worker] = set()
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._clock = threading.Thread(target=self._keep_time, daemon=True)

    def start(self, names: Iterable[str]) -> None:
        """Name the environments, which the first `take` imports."""
        if not self.names:
            self.names = sorted(names)
            self._clock.start()

    def take(self) -> Worker:
        if self.idle:
            return self.idle.pop()
        try:
            process = self.process or self._import()
            ours, theirs = Pipe()
            with theirs:
                self.pipe.send(None)
                send_handle(self.pipe, theirs.fileno(), process.pid)
            found = self.pipe.recv()
        except (EOFError, ConnectionError):
            self._end_parent()
            raise CannotStart("it was killed, often for lack of memory") from None
        except OSError as error:
            raise CannotStart(error.strerror) from None
        if isinstance(found, str):
            raise CannotStart(found)
        self.alive.add(worker := Worker(ours, found, process))
        return worker

    def ask(self, worker: Worker, *request: Any) -> None:
        worker.asked_at = time.monotonic()
        with suppress(ConnectionError):  # `answer` tells
            worker.pipe.send(request)
        worker.deadline = Deadline(worker.pid, self.timeout + START_SECONDS * worker.is_new)

    def answer(self, worker: Worker) -> tuple[str, Any]:
        """Return the kind of its answer, and the answer. After any kind but `done` and `busy` the worker is gone."""
        with self._lock:
            worker.deadline, worker.is_new = None, False
        kind, found = worker.overdue, None
        with suppress(EOFError, OSError):
            kind, found = (kind, found) if kind else worker.pipe.recv()
        if kind in ("done", "busy"):
            return kind, found
        status = self.discard(worker)
        if kind:
            return kind, found
        return (KILLED, None) if status == -signal.SIGKILL else ("fault", "ended its process, by a crash or an exit")

    def discard(self, worker: Worker, whole_tree: bool = True) -> int:
        """Kill a worker with its process group, or with all below it, and return its exit status."""
        self.alive.discard(worker)
        status = -signal.SIGKILL.value
        if worker.parent is self.process and worker.parent.poll() is None:
            process_tree.kill(worker.pid, whole_tree)
            with suppress(EOFError, ConnectionError):  # `take` starts the parent again
                self.pipe.send(worker.pid)
                status = self.pipe.recv()
        with self._lock:
            worker.deadline = None
            worker.pipe.close()
        return status

    def close(self) -> None:
        self._closed.set()
        if self._clock.is_alive():
            self._clock.join()
        self._end_parent()
        for worker in list(self.alive):
            self.discard(worker)
        self.idle.clear()

    def _import(self) -> subprocess.Popen[bytes]:
        self.pipe, theirs = Pipe()
        command = [sys.executable, "-P", "-u", "-m", "snaketune.rollouts.process"]
        with theirs:
            self.process = process = subprocess.Popen(
                [*command, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env={"PYTHONHASHSEED": "0"} | os.environ,  # a tool that lists a set gives one order in every run
            )
        self.pipe.send(self.names)
        try:
            in_time = Deadline(process.pid, START_SECONDS).wait(self.pipe)
            fault = self.pipe.recv() if in_time else f"took over {START_SECONDS} s to import."
        except (EOFError, ConnectionError):
            if process.wait() == -signal.SIGKILL:
                raise
            fault = "ended its process as it was imported."
        if fault:
            raise UserError(f"{', '.join(self.names)}: {fault}")
        return process

    def _end_parent(self) -> None:
        if self.process:
            if self.process.poll() is None:
                process_tree.kill(self.process.pid)
            self.process.wait()
            self.pipe.close()
            self.process = None

    def _keep_time(self) -> None:
        while not self._closed.wait(min(self.timeout / LOOKS / 4, 1)):
            for worker in list(self.alive):
                with self._lock:
                    worker.check_deadline()


def wait_for_any(workers: Collection[Worker]) -> None:
    wait([worker.pipe for worker in workers])
