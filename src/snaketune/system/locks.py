"""Locks that the kernel releases when their holder dies, so that none is ever left to remove by hand."""

import errno
import fcntl
import os
import socket
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from snaketune.errors import UserError
from snaketune.system.files import STATE

LOCKS = STATE / "locks"
GRACE_SECONDS = 3
"""The jobs of a killed run take a moment to notice."""
NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524)
"""524 is the kernel's own ENOTSUPP, which some cluster file systems let out."""


def _require_flock(folder: Path) -> None:
    """Stop on a file system without `flock`. filelock would turn to marker files, which a killed job leaves."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "probe").open("a+") as probe:
            fcntl.flock(probe, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in NO_LOCKS:
            raise UserError(
                f"{folder}: this file system has no file locks (flock: {error.strerror}), so two runs could overwrite "
                "each other. Move the workspace, or have it mounted with locks (Lustre: `flock`; NFS: no `nolock`)."
            ) from None


def attempt(path: Path, seconds: float = 0) -> ExitStack | None:
    """Take a lock, which is held until it is closed. Return None if another process has it."""
    _require_flock(LOCKS)
    held = ExitStack()
    try:
        held.enter_context(FileLock(path.absolute(), timeout=seconds, thread_local=False))
    except Timeout:
        return None
    return held


def hold(name: str, what: str, seconds: float = GRACE_SECONDS) -> ExitStack:
    """Take a named lock, or stop with the message `what` and the lock's holder."""
    holder, job = LOCKS / f"{name}.holder", os.environ.get("SLURM_JOB_ID")
    if (held := attempt(LOCKS / f"{name}.lock", seconds)) is None:
        raise UserError(f"{what}{holder.read_text() if holder.exists() else ''}. Wait for it to end, or stop it.")
    with suppress(OSError):  # `gc` must work on a full disk
        holder.write_text(f" (SLURM job {job})" if job else f" (process {os.getpid()} on {socket.gethostname()})")
    return held


def hold_workspace() -> ExitStack:
    return hold("workspace", "another run is at work in this workspace", seconds=0.5)


def hold_stage(stage: str) -> ExitStack:
    return hold(stage, f"a job of an earlier run is still working on {stage}")
