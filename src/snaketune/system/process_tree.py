"""Ends a process together with all that it started, also after its owner was killed with `kill -9`."""

import ctypes
import os
import select
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

import psutil

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
WATCH_SECONDS = 0.2


def kill_descendants(pid: int) -> None:
    """Kill everything below a process. Each is stopped first, so that none can start another and escape."""
    stopped: set[psutil.Process] = set()
    with suppress(psutil.NoSuchProcess):
        while found := set(psutil.Process(pid).children(recursive=True)) - stopped:
            for process in found:
                with suppress(psutil.Error):
                    process.suspend()
            stopped |= found
    for process in stopped:
        with suppress(psutil.Error):
            process.kill()


def kill(pid: int, whole_tree: bool = True) -> None:
    """Kill a process that is not reaped yet, the group that it leads, and with `whole_tree` everything below it."""
    if whole_tree:
        kill_descendants(pid)
    for send in (os.killpg, os.kill):
        with suppress(ProcessLookupError, PermissionError):
            send(pid, signal.SIGKILL)


def fork_under_keeper(owner: int) -> None:
    """Go on in a child, while this process stays behind to end everything below it once `owner` or that child ends.

    `owner` is the parent. The keeper runs none of the user's code, so nothing can block it, and it adopts orphans, so
    that a daemon which a tool starts is still below it. It exits as the child did. This needs Linux.
    """
    if sys.platform != "linux":
        return
    prctl = ctypes.CDLL(None).prctl
    prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    prctl(PR_SET_PDEATHSIG, signal.SIGCHLD, 0, 0, 0)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    if child := os.fork():
        _keep(owner, child)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _keep(owner: int, child: int) -> NoReturn:
    os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # or the owner would not see the child's pipe close
    status = None
    while status is None and os.getppid() == owner:
        ended, how = os.waitpid(-1, os.WNOHANG)
        if ended == child:
            status = os.waitstatus_to_exitcode(how)
        elif not ended:
            signal.sigwait({signal.SIGCHLD})
    kill_descendants(os.getpid())
    if status == -signal.SIGKILL:
        os.kill(os.getpid(), signal.SIGKILL)
    os._exit(1 if status is None else abs(status))


@contextmanager
def watched() -> Iterator[None]:
    """Kill the programs that this process starts within the block, at its end or when this process dies.

    This is for a user's code that runs in the stage itself, and so has no keeper above it. A watcher beside it notes
    its descendants every `WATCH_SECONDS`.
    """
    if sys.platform != "linux":
        yield
        return
    prctl, earlier = ctypes.CDLL(None).prctl, (str(each.pid) for each in psutil.Process().children())
    command = [sys.executable, "-P", "-m", __name__, str(os.getpid()), *earlier]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True) as watcher:
        prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        try:
            assert watcher.stdout
            watcher.stdout.readline()
            yield
        finally:
            watcher.communicate(b"end")  # closing the pipe is not enough, since a fork may hold it
            prctl(PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def _watch(owner: int, spared: set[int]) -> None:
    for number in (signal.SIGTERM, signal.SIGUSR1):  # a cluster signals every process
        signal.signal(number, signal.SIG_IGN)
    known: set[psutil.Process] = set()
    print(flush=True)
    is_over = False
    while not is_over:
        is_over = bool(select.select([sys.stdin], [], [], WATCH_SECONDS)[0]) or os.getppid() != owner
        with suppress(psutil.NoSuchProcess):
            known |= {each for each in psutil.Process(owner).children() if each.pid not in spared}
        known = set(filter(psutil.Process.is_running, known))
    for process in known:
        kill(process.pid)


if __name__ == "__main__":
    _watch(int(sys.argv[1]), {os.getpid(), *map(int, sys.argv[2:])})
