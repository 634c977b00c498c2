"""The images that a dataset's rows name by path. Only reading the rows finds them, so they are in no key.

The stamp records each path that was tried with its hash, as `N:PATH` beside the Nth of the source's files, or as
`:PATH` in the workspace. So a source that moves with its images is still compared with them.
"""

from collections.abc import Sequence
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


def present(recorded: dict[str, str], sources: Sequence[Path]) -> dict[Path, str]:
    """Return those of the files that this machine has, each with the hash that it had."""
    found = {}
    for entry, digest in recorded.items():
        number, _, path = entry.partition(":")
        try:
            if (file := (sources[int(number)].parent if number else Path()) / Path(path).expanduser()).is_file():
                found[file] = digest
        except (IndexError, OSError, ValueError, RuntimeError):  # the source has changed, or that is no file's name
            continue
    return found


def changed(recorded: dict[str, str], sources: Sequence[Path]) -> dict[str, str]:
    """Return the files that were edited or have appeared since, with their hashes.

    One that is gone is no reason to run again, since the result has its copy.
    """
    files = present(recorded, sources).items()
    return {file.as_posix(): now for file, digest in files if (now := hashes.of_file(file)) != digest}
