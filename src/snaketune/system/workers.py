"""The supervisor of worker processes, in which rewards and environments run: it starts, times, kills and replaces them.

A hang or a crash ends one worker and takes no other with it. `worker_process.py` is the other end of the pipes.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from enum import Enum, auto
from multiprocessing import Pipe
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import send_handle
from typing import Any, NamedTuple, Self

from snaketune.errors import UserError
from snaketune.system import process_tree
from snaketune.system.deadline import LOOKS, Deadline

START_SECONDS = 300
"""A user's file may import a large library."""
STALLED_SHARE = 0.1
"""Of the time limit. With less waiting than this, a call used up its time by its own work."""
LONGEST_TICK = 0.25
"""Seconds between two rounds of the thread that keeps the workers' time."""


class Status(Enum):
    """How a call ended. After any but the first two, its worker is gone."""

    RETURNED = auto()
    RAISED = auto()
    CRASHED = auto()
    KILLED = auto()
    """By SIGKILL, which is how the machine ends a process for lack of memory."""
    TIMED_OUT = auto()
    STALLED = auto()
    """It ran out of time while it waited for something, such as a server, which may only have been busy."""


class CallResult(NamedTuple):
    status: Status
    value: Any = None
    """What the call returned, or the `UserError` or `BadRow` that it raised."""

    @property
    def is_late(self) -> bool:
        return self.status in (Status.TIMED_OUT, Status.STALLED)


class CannotStart(UserError):
    """The machine has no room for another process now."""

    def __init__(self, name: str, cause: str | None) -> None:
        super().__init__(f"{name}: no process could be started: {cause}. Free some memory or processes, and run again.")
        self.cause = cause


class Worker:
    """A process that holds one instance of its pool's service, and runs that instance's methods one at a time."""

    def __init__(self, pool: "WorkerPool", pipe: Connection, pid: int) -> None:
        self.pool, self.pipe, self.pid, self.server = pool, pipe, pid, pool.server
        self.is_new, self.sent_at = True, 0.0
        self._deadline: Deadline | None = None
        self._overdue: Status | None = None
        self._lock = threading.Lock()

    def call(self, method: str, *arguments: Any, seconds: float | None) -> CallResult:
        self.send(method, *arguments, seconds=seconds)
        return self.receive()

    def send(self, method: str, *arguments: Any, seconds: float | None) -> None:
        """Start a call. Its time limit is a `Deadline`, so no result depends on the load."""
        self.sent_at = time.monotonic()
        with suppress(ConnectionError):  # `receive` tells
            self.pipe.send((method, arguments))
        if seconds is not None:
            self._deadline = Deadline(self.pid, seconds)
            self.pool.tick = min(self.pool.tick, seconds / LOOKS / 4)

    def answers_by(self, moment: float | None) -> bool:
        """Wait for the call to end in any way, until that `time.monotonic()` or with None for as long as it takes."""
        return self.pipe.poll(None if moment is None else max(0, moment - time.monotonic()))

    def receive(self) -> CallResult:
        """Wait for the call to end, and say how it did."""
        self.answers_by(None)
        with self._lock:
            self._deadline, self.is_new = None, False
        if not self._overdue:
            with suppress(EOFError, OSError):
                return self.pipe.recv()
        exit_status = self.stop()
        return CallResult(self._overdue or (Status.KILLED if exit_status == -signal.SIGKILL else Status.CRASHED))

    def stop(self, whole_tree: bool = True) -> int:
        """Kill it with its process group, or with all below it, and return its exit status."""
        exit_status = self.pool.reap(self, whole_tree)
        with self._lock:
            self._deadline = None
            self.pipe.close()
        return exit_status

    def check_deadline(self) -> None:
        """If its time is up, shut its pipe, which wakes whoever waits for the answer."""
        with self._lock:
            deadline = self._deadline
            if not deadline or self.pipe.poll() or not deadline.passed() or self.pipe.poll():
                return
            self._overdue = Status.STALLED if deadline.blocked > STALLED_SHARE * deadline.seconds else Status.TIMED_OUT
            with socket.socket(fileno=os.dup(self.pipe.fileno())) as end:
                end.shutdown(socket.SHUT_RDWR)


class WorkerPool:
    """Workers for one class, the `service`. They are forks of one server process, so a new one takes milliseconds.

    A thread keeps their time, so a call gets the same limit whether or not the caller is busy generating meanwhile.
    Nothing that they start outlives the pool, or this process.
    """

    def __init__(self, name: str, service: type, preload: Callable[[], object] | None = None) -> None:
        """`preload` runs once in the server, to import what all workers share. `name` is for messages."""
        self.name, self.service, self.preload = name, service, preload
        self.server: subprocess.Popen[bytes] | None = None
        self.alive: set[Worker] = set()
        self.tick = LONGEST_TICK
        self._closed = threading.Event()
        self._clock = threading.Thread(target=self._keep_time, daemon=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        if self._clock.is_alive():
            self._clock.join()
        self._end_server()
        for worker in list(self.alive):
            worker.stop()

    def start_worker(self, *arguments: Any) -> Worker:
        """Fork a worker. It makes its `service(*arguments)` as part of its first call."""
        try:
            server = self.server or self._start_server()
            ours, theirs = Pipe()
            with theirs:
                self._pipe.send(arguments)
                send_handle(self._pipe, theirs.fileno(), server.pid)
            pid_or_cause = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._end_server()
            raise CannotStart(self.name, "it was killed, often for lack of memory") from None
        except OSError as error:
            raise CannotStart(self.name, error.strerror) from None
        if isinstance(pid_or_cause, str):
            raise CannotStart(self.name, pid_or_cause)
        self.alive.add(worker := Worker(self, ours, pid_or_cause))
        if not self._clock.is_alive():
            self._clock.start()
        return worker

    def reap(self, worker: Worker, whole_tree: bool) -> int:
        """Kill a worker, and get its exit status from the server. One whose server has died was killed with it."""
        was_alive = worker in self.alive
        self.alive.discard(worker)
        if was_alive and self.server and worker.server is self.server and self.server.poll() is None:
            process_tree.kill(worker.pid, whole_tree)
            with suppress(EOFError, ConnectionError):  # `start_worker` starts the server again
                self._pipe.send(worker.pid)
                return self._pipe.recv()
        return -signal.SIGKILL

    def _start_server(self) -> subprocess.Popen[bytes]:
        self._pipe, theirs = Pipe()
        command = [sys.executable, "-P", "-u", "-m", "snaketune.system.worker_process"]
        with theirs:
            self.server = server = subprocess.Popen(
                [*command, str(theirs.fileno()), str(os.getpid())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
                env={"PYTHONHASHSEED": "0"} | os.environ,  # a tool that lists a set gives one order in every run
            )
        self._pipe.send((self.service, self.preload))
        try:
            in_time = Deadline(server.pid, START_SECONDS).wait(self._pipe)
            fault = self._pipe.recv() if in_time else f"took over {START_SECONDS} s to import."
        except (EOFError, ConnectionError):
            if server.wait() == -signal.SIGKILL:
                raise
            fault = "ended its process as it was imported."
        if fault:
            raise UserError(f"{self.name}: {fault}")
        return server

    def _end_server(self) -> None:
        if self.server:
            if self.server.poll() is None:
                process_tree.kill(self.server.pid)
            self.server.wait()
            self._pipe.close()
            self.server = None

    def _keep_time(self) -> None:
        while not self._closed.wait(self.tick):
            for worker in list(self.alive):
                worker.check_deadline()


def wait_for_any(workers: Collection[Worker]) -> None:
    """Wait until the call of one of these workers has ended."""
    wait([worker.pipe for worker in workers])
