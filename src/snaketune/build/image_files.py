"""The images that a dataset's rows name by path. Only reading the rows finds them, so they are in no key.

The stamp records each path that was tried with its hash, as `N:PATH` beside the Nth of the source's files, or as
`:PATH` in the workspace. So a source that moves with its images is still compared with them.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from snaketune.system import hashes
from snaketune.system.files import read_json, write_json

LISTING = "image-files.json"
"""In the work folder, on its way to the stamp."""


def record(work: Path, sources: Sequence[Path], read: dict[tuple[Path | None, str], str]) -> None:
    """List the paths that were tried beside these `sources`. One that was no file has no hash."""
    numbers = {file: str(number) for number, file in enumerate(sources)} | {None: ""}
    found = {f"{numbers[beside]}:{path}": digest for (beside, path), digest in read.items() if beside in numbers}
    write_json(work / LISTING, dict(sorted(found.items())))


def listed(work: Path) -> dict[str, str]:
    return read_json(work / LISTING) if (work / LISTING).exists() else {}


def _located(recorded: dict[str, str], sources: Sequence[Path]) -> Iterator[tuple[Path, str, bool]]:
    """Give each file with the hash that it had, and whether this machine has it."""
    for entry, digest in recorded.items():
        number, _, path = entry.partition(":")
        with suppress(IndexError, OSError, ValueError, RuntimeError):  # the source has changed, or that names no file
            file = (sources[int(number)].parent if number else Path()) / Path(path).expanduser()
            yield file, digest, file.is_file()


def present(recorded: dict[str, str], sources: Sequence[Path]) -> dict[Path, str]:
    """Return those of the files that this machine has, each with the hash that it had."""
    return {file: digest for file, digest, is_here in _located(recorded, sources) if is_here}


def changed(recorded: dict[str, str], sources: Sequence[Path]) -> dict[str, str]:
    """Return the files that were edited, deleted or added since, with their hashes.

    Where all are gone, as in a clone, none counts as deleted: the result has their copies.
    """
    files = list(_located(recorded, sources))
    has_any = any(digest and is_here for _, digest, is_here in files)
    now = (
        (file, digest, hashes.of_file(file) if is_here else "") for file, digest, is_here in files if is_here or has_any
    )
    return {file.as_posix(): new for file, old, new in now if new != old}
