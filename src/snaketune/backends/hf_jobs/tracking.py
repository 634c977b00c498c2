"""What a job's trackers record must outlive its machine, and stay private. Those that write files write into logs/."""

import os
import shutil
import sqlite3
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from pathlib import Path

from huggingface_hub import HfApi
from huggingface_hub.errors import RepositoryNotFoundError

from snaketune.build.plan import Plan
from snaketune.config.section import listed
from snaketune.system.files import LOGS, files_under

TRACKIO = LOGS / "trackio"
SERVERS = {
    "wandb": "WANDB_API_KEY",
    "comet_ml": "COMET_API_KEY",
    "clearml": "CLEARML_API_ACCESS_KEY",
    "swanlab": "SWANLAB_API_KEY",
    "mlflow": "MLFLOW_TRACKING_URI",
}
"""What each tracker needs to reach its server."""


def notices(plan: Plan, secrets: Collection[str], user: str) -> Iterator[str]:
    """Say which trackers' records a job would lose or make public, and where to find the others."""
    for stage in (stage for stage in plan.stale if stage.kind_name == "models"):
        train, at = plan.config.models[stage.name].train, f"models.{stage.name}.train"
        space = train.get("trackio_space_id")
        for tracker in listed(train.get("report_to")):
            if tracker in SERVERS and SERVERS[tracker] not in secrets:
                yield f"warning: {at}.report_to: a job cannot reach {tracker} without --secret {SERVERS[tracker]}."
            elif tracker == "dvclive":
                yield f"warning: {at}.report_to: dvclive's files stay on the job's machine. Use trackio or tensorboard."
            elif tracker == "trackio" and not space:
                yield f"trackio's runs come home with the logs: TRACKIO_DIR={TRACKIO} trackio show"
            elif tracker == "trackio" and space and _is_public(space if "/" in space else f"{user}/{space}"):
                yield f"warning: {at}.trackio_space_id: {space} exists and is public, so anyone can see this run."


def _is_public(space: str) -> bool:
    try:
        return not HfApi().space_info(space).private
    except RepositoryNotFoundError:
        return False


def state_of(path: Path) -> os.stat_result | None:
    """Return a file's status, or None if it has just been deleted."""
    with suppress(FileNotFoundError):
        return path.stat()
    return None


def still_copies(folder: Path) -> dict[str, Path]:
    """Copy the logs, and return the copies by name. A file that grows while it is sent would not match its hash."""
    copies: dict[str, Path] = {}
    for path in (path for path in files_under(LOGS) if not path.name.endswith((".db-wal", ".db-journal", ".lock"))):
        copy = folder / str(len(copies))
        with suppress(FileNotFoundError):
            (_copy_database if path.suffix == ".db" and TRACKIO in path.parents else shutil.copyfile)(path, copy)
            copies[str(path)] = copy
    return copies


def _copy_database(path: Path, copy: Path) -> None:
    """Copy a database with its newest rows, which lie in a journal beside it."""
    with closing(sqlite3.connect(path, timeout=60)) as source, closing(sqlite3.connect(copy)) as target:
        source.backup(target)
