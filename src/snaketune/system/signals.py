"""Requests to save or stop. Outside the training loop a stop is at once; inside, it waits for a checkpoint."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from snaketune.system import process_tree
from snaketune.system.files import STATE

STOP_ALL = STATE / "stop"
"""The driver's way to pass SIGTERM on to its local jobs."""

ECHO_SECONDS = 0.5
"""A forked stage gets Ctrl-C twice: from the terminal, and from the command that it stands in for."""

_asked: set[str] = set()
_relay: Callable[[str], None] | None = None


def listen() -> None:
    """Install the handlers: SIGTERM and Ctrl-C ask to stop; SIGUSR1, SLURM's time warning, to save and go on."""

    latest = -ECHO_SECONDS

    def stop(*_: object) -> None:
        nonlocal latest
        if _relay is None:
            if (now := time.monotonic()) - latest < ECHO_SECONDS:
                return
            latest = now
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the driver passes on what the whole group may have had
            # Not an Exception, which a library or a user's builder could catch and take for a fault in the data.
            raise KeyboardInterrupt
        _relay("stop")

    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGUSR1, lambda *_: _relay and _relay("save"))


@contextmanager
def deferred(relay: Callable[[str], None] = _asked.add) -> Iterator[None]:
    """Hand requests to `relay` within this block, in place of stopping at once."""
    global _relay
    _relay = relay
    try:
        yield
    finally:
        _relay = None


def asked(request: str, folder: Path) -> bool:
    """Tell whether this process was signalled, or the job that launched it left a file in the work folder."""
    return request in _asked or (folder / request).exists()


def answered(request: str, folder: Path) -> None:
    """Clear a request that has been met."""
    _asked.discard(request)
    (folder / request).unlink(missing_ok=True)


def die_with(pid: int) -> None:
    """End this process and its children when that one is gone, however it went."""

    def watch() -> None:
        passed_on = False
        with suppress(psutil.NoSuchProcess):
            leader = psutil.Process(pid)
            while process_tree.is_alive(leader):
                if not passed_on and (passed_on := STOP_ALL.exists()):
                    os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(0.1)
        process_tree.kill_descendants(os.getpid())
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
