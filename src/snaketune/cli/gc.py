"""List displaced results and checkpoints that no stage will use, and free their space with --delete."""

import argparse
from pathlib import Path

from snaketune import workflow
from snaketune.stages import locks, store
from snaketune.stages.files import STATE, discard
from snaketune.stages.plan import Plan
from snaketune.terminal import size, table

DEPTH = {"baselines": 3, "evals": 3}
"""Folders from a stage's kind down to its key, where that is not 2."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    choice = parser.add_mutually_exclusive_group()
    choice.add_argument("--delete", "--yes", "-y", action="store_true", help="delete what is listed")
    choice.add_argument("--dry-run", "-n", action="store_true", help="only list, which is the default")
    parser.add_argument("--configfile", type=Path, action="append", default=[], help="in place of config/config.yaml")


def main(options: argparse.Namespace) -> None:
    plan = workflow.plan(options.configfile)
    with locks.hold_workspace():
        found = unused(plan)
        sizes = [sum(file.stat().st_size for file in folder.rglob("*") if file.is_file()) for folder in found]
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


def unused(plan: Plan) -> dict[Path, str]:
    """Never anything under results/, nor what a stale stage is about to bring back or may resume."""
    found = dict.fromkeys(sorted(store.CHECKPOINTS.glob("*/*")), "checkpoints of a finished run")
    for root, what in ((store.KEPT, "displaced result"), (store.WORK, "unfinished work")):
        for kind in sorted(root.glob("*")):
            for folder in sorted(kind.glob("/".join("*" * DEPTH.get(kind.name, 2)))):
                stage = folder.parent.relative_to(root).as_posix()
                verdict = plan.verdicts.get(stage)
                wanted = verdict and (folder.name == verdict.identity.key or verdict.identity.unknown)
                if not (wanted and verdict and (verdict.reason or root == store.WORK)):
                    locks.hold_stage(stage).close()
                    found[folder] = what
    return found | dict.fromkeys(STATE.glob(".deleting-*"), "half deleted")
