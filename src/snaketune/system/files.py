"""Where a workspace keeps things, and writes that a crash or a full disk cannot leave half done.

Paths are relative to the workspace, which is the working directory.
"""

import json
import os
import shutil
import uuid
from pathlib import Path
from typing import Any

RESULTS = Path("results")
LOGS = Path("logs")
STATE = Path(".snaketune")
REPLIES = STATE / "replies"
ENCODED_IMAGES = STATE / "encoded-images"


def write_text(path: Path, text: str) -> None:
    """Write a file in one step, by renaming a draft."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def files_under(folder: Path) -> list[Path]:
    """List every file below a folder, but for hidden ones and what Python or SQLite leave lying about."""
    found = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__pycache__"))]
        found += [Path(parent, name) for name in names if not name.startswith(".") and not name.endswith("-shm")]
    return sorted(found)


def flush(folder: Path) -> None:
    """Have the folder's files on disk before a rename declares them whole."""
    for path in files_under(folder):
        with path.open("rb") as file:
            os.fsync(file.fileno())


def discard(folder: Path) -> None:
    """Delete a folder so that no part of it is ever seen under its name."""
    if folder.exists():
        doomed = folder.with_name(f".deleting-{uuid.uuid4().hex}")
        folder.rename(doomed)
        shutil.rmtree(doomed, ignore_errors=True)
