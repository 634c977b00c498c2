"""A time limit on another process that a busy machine cannot trip: time spent waiting for a core is not counted."""

import os
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NamedTuple

import psutil

LOOKS = 20
"""How often a process is looked at within its limit. A call that ends before the first look costs nothing to time."""


class Usage(NamedTuple):
    """What a process and its descendants have used, at one moment."""

    threads: dict[tuple[int, int], float]
    """The CPU seconds of each live thread, by its process and its own id."""
    total: float
    """All CPU seconds, with those of threads and children that have ended."""
    runnable: bool
    """Whether any thread is on a core or waiting for one."""


class Deadline:
    """Passes once a process, with the programs that it starts, has worked or been blocked for `seconds`.

    Work is the CPU time of its busiest thread, or of all threads spread over the machine's cores if that is more: what
    the call would take at least on an idle machine. Blocked time (sleep, a lock, the network) is sampled, so call
    `passed` at each `next_look`. Looking late only makes the deadline later. Only Linux tells whether a thread waits
    for a core; elsewhere this is a limit on wall time.
    """

    def __init__(self, pid: int, seconds: float) -> None:
        self.pid, self.seconds = pid, seconds
        self._started, self._interval = time.monotonic(), min(seconds / LOOKS, 60)
        self.next_look = self._started + self._interval
        """The `time.monotonic()` before which `passed` cannot change."""
        self._first: Usage | None = None
        self._worked = self.blocked = 0.0
        """Seconds so far. What a process is `blocked` on, such as a server, may itself be slowed by the load."""
        self._passed = False

    def passed(self) -> bool:
        """Return whether the time is used up. It never waits, and does nothing before `next_look`."""
        if not self._passed and (now := time.monotonic()) >= self.next_look:
            usage = _usage(self.pid)
            first = self._first = self._first or usage
            by_thread = (used - first.threads.get(thread, 0) for thread, used in usage.threads.items())
            self._worked = max(self._worked, (usage.total - first.total) / (os.cpu_count() or 1), *by_thread)
            self.blocked += 0 if usage.runnable else self._interval
            self._passed = min(self._worked + self.blocked, now - self._started) >= self.seconds
            self.next_look = now if self._passed else time.monotonic() + self._interval
        return self._passed

    def wait(self, pipe: Connection) -> bool:
        """Wait until the pipe can be read, and return True, or until the deadline has passed."""
        while not pipe.poll(max(0, self.next_look - time.monotonic())):
            if self.passed():
                return pipe.poll()
        return True


def _usage(pid: int) -> Usage:
    threads: dict[tuple[int, int], float] = {}
    total, runnable, family = 0.0, False, []
    with suppress(psutil.Error):
        family = [process := psutil.Process(pid), *process.children(recursive=True)]
    for member in family:
        with suppress(psutil.Error):  # it has ended meanwhile
            total += sum(member.cpu_times()[:4])
            for thread in member.threads():
                threads[member.pid, thread.id] = thread.user_time + thread.system_time
                runnable = runnable or _is_runnable(thread.id)
    return Usage(threads, total, runnable)


def _is_runnable(thread: int) -> bool:
    with suppress(psutil.Error):
        return psutil.LINUX and psutil.Process(thread).status() == psutil.STATUS_RUNNING
    return False
