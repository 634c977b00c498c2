"""Puts results into place by renames alone, and keeps what they displace.

A finished result first joins the kept ones and is then brought back like any other. So wherever a crash falls,
the old and the new result both exist whole, and the next run finishes the exchange.
"""

import errno
import uuid
from pathlib import Path

from snaketune.errors import UserError
from snaketune.stages import stamps
from snaketune.stages.files import RESULTS, STATE, discard
from snaketune.stages.graph import Stage

WORK = STATE / "work"
KEPT = STATE / "displaced"
CHECKPOINTS = STATE / "checkpoints"
KEEP_CHECKPOINTS = "keep-checkpoints"
"""A file in a work folder: once the run is done, its checkpoints move to CHECKPOINTS."""


def work_folder(stage: Stage, key: str) -> Path:
    """Checkpoints live here, so a run resumes only those of its own key."""
    return WORK / stage.id / key


def kept_folder(stage: Stage, key: str) -> Path:
    return KEPT / stage.id / key


def install(stage: Stage, key: str, finished: Path) -> None:
    kept = kept_folder(stage, key)
    kept.parent.mkdir(parents=True, exist_ok=True)
    discard(kept)
    finished.rename(kept)
    bring_back(stage, key)


def bring_back(stage: Stage, key: str) -> None:
    stage.result.parent.mkdir(parents=True, exist_ok=True)
    try:
        if stage.result.exists():
            stamp = stamps.read(stage.result)
            name = stamp["key"] if stamp else "unstamped"
            if stamp is None or kept_folder(stage, name).exists():
                name += f"-{uuid.uuid4().hex[:8]}"
            stage.result.rename(kept_folder(stage, name))
        kept_folder(stage, key).rename(stage.result)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        raise UserError(
            f"{RESULTS} and {STATE} are on different file systems, so results cannot be renamed into place. "
            f"Move {STATE} beside the results and link it too; the finished result is kept in it."
        ) from None
