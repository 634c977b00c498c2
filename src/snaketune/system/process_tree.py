"""Ends a process together with all that it started, also after its owner was killed with `kill -9`."""

import ctypes
import os
import signal
import sys
from contextlib import suppress
from typing import NoReturn

import psutil

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36


def is_alive(process: psutil.Process) -> bool:
    """Return whether a process still runs. One that has ended and is not reaped yet does not."""
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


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
