"""Lets equal weights share their bytes: by a clone where the file system makes those, else by a read-only hard link."""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from snaketune.system import hashes

WEIGHTS = (".safetensors", ".gguf")
SMALLEST = 2**20


def worth_sharing(file: Path) -> bool:
    """An edit to a hard link changes all its names, so what people edit by hand, or is small, is never linked."""
    return file.suffix in WEIGHTS and file.stat().st_size >= SMALLEST


def copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if not worth_sharing(source) or not share(source, target):
        shutil.copyfile(source, target)


def share(source: Path, target: Path) -> bool:
    """Puts the bytes of a finished result at `target` in one step, and says whether the file system could."""
    from dvc.fs import system

    digest, draft = hashes.of_file(source, ours=True), target.with_name(f".{target.name}.{os.getpid()}")
    try:
        with suppress(OSError):
            system.reflink(str(source), str(draft))
        if not draft.exists():
            os.link(source, draft)
        draft.chmod(0o444)
        draft.replace(target)
    except OSError:
        return False
    finally:
        draft.unlink(missing_ok=True)
    hashes.remember(target, digest)
    return True
