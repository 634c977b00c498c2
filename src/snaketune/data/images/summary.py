"""Counts the images of a prepared dataset, and deletes those of rows that were left out."""

from pathlib import Path
from typing import Any

from snaketune.data.images import content, files
from snaketune.data.rows import read_rows
from snaketune.system.files import read_json


def finish(folder: Path, splits: list[str]) -> dict[str, Any]:
    """Return what summary.json says of images: each split's distinct ones, and the held-out ones in training too."""
    if not (folder / files.FOLDER).exists():
        return {}
    used = {
        split: {name for row in read_rows(folder / f"{split}.jsonl") for name in content.images_of(row)}
        for split in splits
    }
    for file in (folder / files.FOLDER).glob("*/*"):
        if not any(file.name in names for names in used.values()):
            file.unlink()
    return {
        "images": {split: len(names) for split, names in used.items()},
        "images_in_training_too": {split: len(used[split] & used["train"]) for split in splits if split != "train"},
    }


def has_images(folder: Path) -> bool:
    return any(content.FEATURE in each for each in read_json(folder / "summary.json")["features"].values())


def describe(summary: dict[str, Any]) -> list[str]:
    """Put that into lines for the user."""
    if not (counts := summary.get("images")):
        return []
    lines = ["distinct images: " + ", ".join(f"{number:,} {split}" for split, number in counts.items())]
    return lines + [
        f"warning: {number:,} of the {counts[split]:,} {split} images are in training too, with other questions. "
        "To score on new images, set `split.group_by` to their column."
        for split, number in summary["images_in_training_too"].items()
        if number
    ]
