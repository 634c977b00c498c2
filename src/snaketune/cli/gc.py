"""List displaced results, checkpoints that no stage will use and encoded images. --delete frees their space."""

import argparse
import re
from pathlib import Path

from snaketune import workflow
from snaketune.build import store
from snaketune.build.migrations import trl_defaults
from snaketune.build.plan import Plan, StageStatus
from snaketune.inference import cache
from snaketune.system import locks
from snaketune.system.files import ENCODED_IMAGES, STATE, discard
from snaketune.terminal import size, table

NAMED_BY_KEY = re.compile(r"([0-9a-f]{32}|unstamped)(-[0-9a-f]{8})?")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--delete", "--yes", "-y", action="store_true", help="delete what is listed")
    choice.add_argument("--dry-run", "-n", action="store_true", help="only list, which is the default")
    parser.add_argument("--replies", action="store_true", help="also the cache of replies, which may have cost money")
    parser.add_argument("--configfile", type=Path, action="append", default=[], help="in place of config/config.yaml")


def main(options: argparse.Namespace) -> None:
    plan = workflow.plan(options.configfile)
    with locks.hold_workspace():
        found = unused(plan)
        if options.replies:
            found |= dict.fromkeys(sorted(cache.FOLDER.glob("[0-9a-f]*")), "cached replies")
        elif held := sum(file.stat().st_size for file in cache.FOLDER.glob("*/*")):
            print(f"The cache of replies holds {size(held)}, and stays unless you add --replies.")
        sizes = [sum(map(_freed, filter(Path.is_file, folder.rglob("*")))) for folder in found]
        if not found:
            print("Nothing to free.")
            return
        print(table([[size(n), what, str(folder)] for n, (folder, what) in zip(sizes, found.items(), strict=True)]))
        if not options.delete:
            print(f"`snaketune gc --delete` would free {size(sum(sizes))}. For DVC's own cache, see `dvc gc`.")
            return
        for folder in found:
            discard(folder)
        print(f"Freed {size(sum(sizes))}.")


def _freed(file: Path) -> int:
    """Return the bytes that deleting a file frees: none, if DVC's cache or another result has the same bytes."""
    return status.st_size if (status := file.stat()).st_nlink == 1 else 0


def unused(plan: Plan) -> dict[Path, str]:
    """Return the folders that may be deleted, each with what it is.

    Never anything under results/, what the config names, or what a stale stage is about to take or may resume.
    """
    found = dict.fromkeys(sorted(store.CHECKPOINTS.glob("*/*")), "checkpoints of a finished run")
    unfinished = {key for stage in plan.stale for key in trl_defaults.keys_for(plan.verdicts[stage.id].identity)}
    for root, what in ((store.KEPT, "displaced result"), (store.WORK, "unfinished work")):
        for folder in sorted(path for path in root.rglob("*") if NAMED_BY_KEY.fullmatch(path.name)):
            stage = folder.parent.relative_to(root).as_posix()
            verdict = plan.verdicts.get(stage)
            undecided = verdict and verdict.reason and verdict.identity.unknown
            if not undecided and not (root == store.WORK and folder.name in unfinished):
                locks.hold_stage(stage).close()
                found[folder] = what
    reached = {path for verdict in plan.verdicts.values() for path in _reached(verdict)}
    needed = {folder for path in reached for folder in (path, *path.parents)}
    found = {folder: what for folder, what in found.items() if folder.resolve() not in needed}
    found |= dict.fromkeys(sorted(ENCODED_IMAGES.glob("*")), "encoded images")
    return found | dict.fromkeys(STATE.glob(".deleting-*"), "half deleted")


def _reached(verdict: StageStatus) -> list[Path]:
    files = [file for each in verdict.identity.paths.values() for file in each]
    return [path.resolve() for path in (*files, verdict.found) if path]
