"""The rules by which `datasets` sorts a repo's files into splits. It does not document them as functions."""

import tempfile
from pathlib import Path
from typing import Any


def rules(data_files: Any) -> dict[str, list[str]]:
    """Return each split's file patterns, from any form that a dataset card's `data_files` may have."""
    from datasets.data_files import sanitize_patterns

    return sanitize_patterns(data_files)


def by_split(names: list[str], patterns: dict[str, list[str]], folder: str = "") -> dict[str, list[str]]:
    """Sort file names into splits, by `patterns` within `folder`, or with none by their usual names.

    The rules look at a file system, so they get empty stand-ins and nothing downloads. It raises `FileNotFoundError`
    if they name a file that is not there.
    """
    from datasets.data_files import DataFilesDict, get_data_patterns

    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch).resolve()
        for name in names:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).touch()
        base = str(root / folder)
        splits = DataFilesDict.from_patterns(patterns or get_data_patterns(base), base_path=base)
        return {str(split): [str(Path(file).relative_to(root)) for file in files] for split, files in splits.items()}
