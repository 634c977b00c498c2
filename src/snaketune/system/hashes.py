"""SHA-256 of files, remembered by inode, size, mtime and ctime.

An edit can keep a file's size and mtime but not its ctime, and a folder's rename changes none of them.
"""

import hashlib
import json
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from snaketune.errors import UserError
from snaketune.system.files import STATE

MEMORY = STATE / "hashes"
SETTLED_NS = 2_000_000_000
"""A file changed more recently could change again within one tick of its file system's clock."""


@cache
def _remembered(memory: Path) -> dict[str, str]:
    lines = memory.read_text(errors="replace").splitlines() if memory.exists() else []
    return {line[65:]: line[:64] for line in lines}


def read_again() -> None:
    """Forget the hashes that were read, so that those which other processes have added since are seen."""
    _remembered.cache_clear()


def of_file(path: Path, ours: bool = False) -> str:
    """Return a file's SHA-256. `ours` is a finished result, which nothing is still writing to."""
    known = _remembered(MEMORY.absolute())
    try:
        status = path.stat()
        if (mark := _mark(status)) in known:
            return known[mark]
        settled = ours or time.time_ns() - status.st_ctime_ns > SETTLED_NS
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}. Check the file and its permissions.") from None
    if settled:
        _note(mark, digest)
    return digest


def remember(path: Path, digest: str) -> None:
    """Record the known hash of a file that was just linked, which changes its ctime and not its bytes."""
    _note(_mark(path.stat()), digest)


def _mark(status: os.stat_result) -> str:
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns};"


def _note(mark: str, digest: str) -> None:
    _remembered(MEMORY.absolute())[mark] = digest
    with suppress(OSError):  # on a full or read-only disk the file is simply hashed again next time
        STATE.mkdir(exist_ok=True)
        descriptor = os.open(MEMORY, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
        with os.fdopen(descriptor, "w") as memory:
            memory.write(f"{digest} {mark}\n")


def of_files(paths: Iterable[Path]) -> dict[str, str]:
    return {path.as_posix(): of_file(path) for path in paths}


def of_value(value: Any) -> str:
    """Return the SHA-256 of a JSON value, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
