"""Snakemake's declared outputs: an empty file for each current stage.

Snakemake deletes a job's outputs before it runs and after it fails, and judges them by their times. So it gets these
instead of the results, and they are matched to the stamps at every start.
"""

import os
import shutil
from pathlib import Path

from snaketune.stages.files import STATE
from snaketune.stages.plan import Plan

DONE = STATE / "done"
PREVIEW = STATE / "preview"
"""For dry runs and drawings, which must not disturb a run that is at work."""
SAME_TIME = (1_000_000_000, 1_000_000_000)


def of(folder: Path, stage_id: str) -> Path:
    return folder / f"{stage_id}.done"


def match(folder: Path, plan: Plan) -> None:
    for stage_id, verdict in plan.verdicts.items():
        marker = of(folder, stage_id)
        if verdict.reason:
            marker.unlink(missing_ok=True)
        else:
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()
            os.utime(marker, SAME_TIME)


def forget_snakemakes_records() -> None:
    """Its locks, and its notes of unfinished jobs and earlier settings. The caller holds the workspace."""
    for name in ("locks", "incomplete", "metadata"):
        for entry in Path(".snakemake", name).glob("*"):
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
