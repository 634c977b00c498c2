"""Locks that the kernel releases when their holder dies, so that none is ever left to remove by hand."""

import fcntl
import os
import socket
import time
from pathlib import Path
from typing import TextIO

from snaketune.errors import UserError
from snaketune.stages.files import STATE

LOCKS = STATE / "locks"
GRACE_SECONDS = 3
"""The jobs of a killed run take a moment to notice."""


def attempt(path: Path) -> TextIO | None:
    """The lock, held until the file is closed; or None if another process has it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    file = path.open("a+")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


def hold(name: str, what: str, seconds: float = GRACE_SECONDS) -> TextIO:
    path, deadline = LOCKS / f"{name}.lock", time.monotonic() + seconds
    while (file := attempt(path)) is None:
        if time.monotonic() > deadline:
            raise UserError(f"{what} ({path.read_text().strip()}). Wait for it to end, or stop it.")
        time.sleep(0.05)
    job = os.environ.get("SLURM_JOB_ID")
    file.truncate(0)
    os.write(
        file.fileno(), (f"SLURM job {job}" if job else f"process {os.getpid()} on {socket.gethostname()}").encode()
    )
    return file


def hold_workspace() -> TextIO:
    return hold("workspace", "another run is at work in this workspace", seconds=0.5)


def hold_stage(stage: str) -> TextIO:
    return hold(stage, f"a job of an earlier run is still working on {stage}")
