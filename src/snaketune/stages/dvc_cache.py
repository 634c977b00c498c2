"""Hands finished results to DVC, and takes a lost model back out of its cache."""

import shutil
import subprocess
import sys
from pathlib import Path

import yaml

from snaketune.errors import UserError
from snaketune.stages import dvc_file, stamps
from snaketune.stages.files import LOGS, STATE, discard, read_json
from snaketune.stages.graph import Stage
from snaketune.stages.plan import Plan

UNCOMMITTED = STATE / "uncommitted"
"""Exists from the start of a run until DVC has its results, so that a killed run's are committed by the next."""
LOG = LOGS / "dvc.log"


def commit(plan: Plan) -> None:
    """Only current stages: DVC would skip a stale one that it had on record."""
    dvc_file.write_fingerprints(plan)
    names = [dvc_file.stage_name(stage) for stage in dvc_file.stored(plan) if plan.verdicts[stage.id].current]
    LOG.parent.mkdir(exist_ok=True)
    with LOG.open("w") as log:
        command = [sys.executable, "-m", "dvc", "commit", "--force", "--no-relink", dvc_file.GUARD, *names]
        failed = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, check=False).returncode
    if failed:
        cause = next((line for line in LOG.read_text().splitlines() if line.startswith("ERROR")), "")
        raise UserError(f"the results are whole, but DVC could not record them: {cause} See {LOG}, then run again.")
    UNCOMMITTED.unlink(missing_ok=True)


def restore(stage: Stage, key: str, target: Path) -> bool:
    """Copies the result that dvc.lock names, if it has this key. It only reads, so it needs no lock of DVC's."""
    lock = dvc_file.FILE.with_suffix(".lock")
    entries = (yaml.safe_load(lock.read_bytes()) or {}).get("stages", {}) if lock.is_file() else {}
    if not dvc_file.in_use() or dvc_file.stage_name(stage) not in entries:
        return False
    from dvc.repo import Repo

    with Repo() as repo:
        locate = repo.cache.local.oid_to_path
        try:
            listing = read_json(Path(locate(entries[dvc_file.stage_name(stage)]["outs"][0]["md5"])))
            files = {entry["relpath"]: Path(locate(entry["md5"])) for entry in listing}
            if stamps.NAME not in files or read_json(files[stamps.NAME])["key"] != key:
                return False
            discard(target)
            for name, cached in files.items():
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(cached, target / name)
        except FileNotFoundError:
            return False
    return stamps.holds(target, key)
