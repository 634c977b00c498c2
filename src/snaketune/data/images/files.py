"""Keeps images under their names, and finds them again: in any prepared dataset, or where this process has put them."""

import hashlib
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from snaketune.data.images import pixels
from snaketune.errors import UserError
from snaketune.system.files import RESULTS

FOLDER = "images"
"""Of a prepared dataset."""
NAME = re.compile(r"[0-9a-f]{64}\.[a-z]{3,4}")

_folders: list[Path] = []
_in_memory: dict[str, bytes] = {}


def name_of(data: bytes) -> str:
    return f"{hashlib.sha256(data).hexdigest()}.{pixels.ending(data)}"


def is_name(value: Any) -> bool:
    return isinstance(value, str) and NAME.fullmatch(value) is not None


def place(folder: Path, name: str) -> Path:
    """Return where a folder keeps an image. It has subfolders, since a Hub repo's folder holds 10,000 files at most."""
    return folder / name[:2] / name


class ImageFolder:
    """A folder of images that decode whole, each once. If `linked`, one that comes from a file is not copied."""

    def __init__(self, path: Path, linked: bool = False) -> None:
        self.path, self.linked = path, linked

    def add(self, data: bytes, file: Path | None = None) -> str:
        """Keep an image, and return its name. It raises `BadRow` for a broken one."""
        if not (target := place(self.path, name_of(data))).exists():
            pixels.decoded(data)
            target.parent.mkdir(parents=True, exist_ok=True)
            if file and self.linked:
                target.symlink_to(file.absolute())
            else:
                target.write_bytes(data)
        return target.name


@contextmanager
def temporary_folder() -> Iterator[ImageFolder]:
    """Give a folder for images that belong to no dataset. They are found within this block."""
    with tempfile.TemporaryDirectory() as folder:
        _folders.append(Path(folder))
        try:
            yield ImageFolder(Path(folder), linked=True)
        finally:
            _folders.remove(Path(folder))


def hold(data: bytes) -> str:
    """Keep an image in memory alone, until `release`, and return its name."""
    pixels.decoded(data)
    _in_memory[name := name_of(data)] = data
    return name


def is_passing(name: str) -> bool:
    """Tell whether an image is here for this command alone, so that nothing made of it is worth keeping."""
    return name in _in_memory or any(place(folder, name).exists() for folder in _folders)


def release() -> None:
    _in_memory.clear()


def find(name: str) -> Path:
    """Return an image's file. Its name is its hash, so any dataset's copy will do."""
    folders = (*_folders, *RESULTS.glob(f"datasets/*/{FOLDER}")) if is_name(name) else ()
    if not (found := next(filter(Path.is_file, (place(folder, name) for folder in folders)), None)):
        raise UserError(f"no dataset in {RESULTS} has the image {name}. Run the workflow, or `dvc pull`.")
    return found


def read(name: str) -> bytes:
    return _in_memory.get(name) or find(name).read_bytes()
