"""Snakemake's declared outputs: a small file for each stage, matched to the stamps at every start.

Snakemake deletes a job's outputs before it runs and after it fails, so it gets these instead of the results. It judges
them by their times. A stale stage's marker is older than START, which every rule takes as an input. A current one's
has its result's time and hash, so that a user's rule which reads it reruns when the result has changed.
"""

import os
import time
import uuid
from pathlib import Path

from snaketune.build import stamps
from snaketune.build.plan import Plan
from snaketune.system import hashes
from snaketune.system.files import STATE

DONE = STATE / "done"
START = DONE / "start"
STALE, STARTED, CURRENT = (day * 86_400 * 10**9 for day in (10_000, 10_001, 10_002))


def marker(stage_id: str) -> Path:
    return DONE / f"{stage_id}.done"


def match(plan: Plan) -> None:
    """Write every stage's marker, so that Snakemake runs exactly those that the plan calls stale."""
    _write(START, uuid.uuid4().hex, STARTED)  # Snakemake ignores the time of a file that is the same
    times: dict[str, int] = {}
    now = time.time_ns()
    for stage in plan.stages.values():
        own = stage.result.stat().st_mtime_ns if stage.result.exists() else CURRENT
        needs = [*stage.needs, *filter(None, [plan.twins.get(stage.id)])]
        read = (file.stat().st_mtime_ns for files in plan.verdicts[stage.id].identity.paths.values() for file in files)
        times[stage.id] = min(now, max(CURRENT, own, *read, *map(times.__getitem__, needs)))
        content = hashes.of_value((stamps.read(stage.result) or {}).get("files", own))
        _write(marker(stage.id), content, times[stage.id] if plan.verdicts[stage.id].current else STALE)
        _write(marker(stage.id).with_suffix(".ready"), "", times[stage.id])


def _write(file: Path, content: str, when: int) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(content)
    os.utime(file, ns=(when, when))
