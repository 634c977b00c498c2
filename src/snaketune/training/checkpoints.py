"""Folders named checkpoint-STEP. One gets that name only once it is whole, and lists its files to prove it."""

from pathlib import Path
from typing import Any

from snaketune.system.files import discard, files_under, flush, read_json, write_json

LISTING = "checkpoint.json"
MODEL_FILES = "model_files"


def under(folder: Path) -> list[Path]:
    """List a folder's checkpoints, oldest first."""
    found = [path for path in folder.glob("checkpoint-*") if path.name.partition("-")[2].isdigit()]
    return sorted(found, key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.partition("-")[2])


def listing(checkpoint: Path) -> dict[str, Any] | None:
    """Read a checkpoint's listing, or give None if it is not whole."""
    try:
        found = read_json(checkpoint / LISTING)
        return found if all((checkpoint / name).stat().st_size == n for name, n in found["sizes"].items()) else None
    except (OSError, ValueError, KeyError):
        return None


def has_model(checkpoint: Path) -> bool:
    """Say whether a checkpoint holds the model's own files. If not, its weights are among its shards."""
    return bool(read_json(checkpoint / LISTING)[MODEL_FILES])


def newest(folder: Path) -> Path | None:
    """Find the newest whole checkpoint."""
    return next((checkpoint for checkpoint in reversed(under(folder)) if listing(checkpoint)), None)


def draft(folder: Path, step: int) -> Path:
    """Give the folder in which a checkpoint is written. On NFS a used name could lead a node to the last one."""
    return folder / f"saving-{step}"


def begin(folder: Path, step: int) -> None:
    """Make the draft, and delete those that a kill has left."""
    for leftover in list(folder.glob("saving*")):
        discard(leftover)
    draft(folder, step).mkdir()


def finish(folder: Path, step: int, details: dict[str, Any]) -> None:
    """List the draft's files, flush them to the disk, and give the draft its name."""
    written = draft(folder, step)
    sizes = {path.relative_to(written).as_posix(): path.stat().st_size for path in files_under(written)}
    write_json(written / LISTING, {"format": 1, **details, "sizes": sizes})
    flush(written)
    discard(folder / f"checkpoint-{step}")
    written.rename(folder / f"checkpoint-{step}")


def rotate(folder: Path, limit: int | None, best: int | None) -> None:
    """Delete all checkpoints but the newest, the best, and the last `limit` of those that the config asked for."""
    found = under(folder)
    asked = [checkpoint for checkpoint in found if (listing(checkpoint) or {}).get("asked")]
    for checkpoint in found[:-1]:
        if checkpoint not in asked[-(limit or 0) :] and step_of(checkpoint) != best:
            discard(checkpoint)
