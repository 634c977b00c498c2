"""Lets equal weights share their bytes: by a clone where the file system makes those, else by a read-only hard link."""

import fcntl
import os
import shutil
from pathlib import Path

from snaketune.system import hashes

WEIGHTS = (".safetensors", ".gguf")
SMALLEST = 2**20
FICLONE = 0x40049409
"""Linux's request for a copy-on-write clone. Python names it only from 3.12."""


def worth_sharing(file: Path) -> bool:
    """Tell whether a file holds large weights.

    An edit to a hard link changes all its names, so what people edit by hand, or is small, is never linked.
    """
    return file.suffix in WEIGHTS and file.stat().st_size >= SMALLEST


def copy(source: Path, target: Path) -> None:
    """Copy a file, sharing its bytes if it holds large weights."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if not worth_sharing(source) or not share(source, target):
        shutil.copyfile(source, target)


def share(source: Path, target: Path) -> bool:
    """Put the bytes of a finished result at `target` in one step, and tell whether the file system could."""
    digest, draft = hashes.of_file(source, ours=True), target.with_name(f".{target.name}.{os.getpid()}")
    try:
        if not _clone(source, draft):
            os.link(source, draft)
        draft.chmod(0o444)
        draft.replace(target)
    except OSError:
        return False
    finally:
        draft.unlink(missing_ok=True)
    hashes.remember(target, digest)
    return True


def _clone(source: Path, target: Path) -> bool:
    target.unlink(missing_ok=True)  # a killed run's draft may be a hard link, which must not be written through
    try:
        with source.open("rb") as original, target.open("xb") as clone:
            fcntl.ioctl(clone, FICLONE, original.fileno())
    except OSError:
        target.unlink(missing_ok=True)
        return False
    return True
