"""Run one stage if it is stale. This is what dvc.yaml calls."""

import argparse
import os
from contextlib import suppress

import psutil

from snaketune import config, tasks, terminal, workflow
from snaketune.errors import UserError, nearest
from snaketune.stages import dvc_cache, dvc_file, graph, locks, pins, signals
from snaketune.stages.files import write_text
from snaketune.workflow import closing, job, preflight


def add_arguments(parser: argparse.ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("stage", nargs="?", help="as `snaketune check` lists them, such as models/sql")
    which.add_argument("--dvc-plan", action="store_true", help="the first stage of `dvc repro`")
    which.add_argument("--dvc-close", action="store_true", help="the last stage of `dvc repro`")
    parser.add_argument("--force", action="store_true", help="run it even if it is current")


def main(options: argparse.Namespace) -> None:
    settings, _ = config.load([config.DEFAULT_CONFIG], tasks.catalog())
    stages = graph.build(settings)
    with locks.hold_workspace():
        signals.STOP_ALL.unlink(missing_ok=True)
        if "DVC_STAGE" in os.environ:
            # DVC starts a stage through the user's shell, which may or may not stay in between.
            parents = psutil.Process().parents()
            signals.die_with(next(parent.pid for parent in parents if not parent.name().endswith("sh")))
        if options.dvc_plan:
            _plan_for_dvc(stages)
            return
        if options.dvc_close:
            _close_for_dvc()
            return
        if options.stage not in stages:
            raise UserError(f"there is no stage '{options.stage}'. {nearest(options.stage, stages)}")
        if options.force:
            write_text(dvc_cache.UNCOMMITTED, "")
        job.run(settings, stages[options.stage], options.force)
        if stages[options.stage].kind == "releases" and "DVC_STAGE" in os.environ:
            # DVC would stop for want of a withheld release's folder. The last stage removes it again.
            stages[options.stage].result.mkdir(parents=True, exist_ok=True)
        elif stages[options.stage].kind in ("releases", "pushes"):
            closing.require_released(workflow.plan(), {f"releases/{stages[options.stage].name}"})


def _plan_for_dvc(stages: dict[str, graph.Stage]) -> None:
    for stage in stages.values():
        if stage.ref:
            pins.commit_of(stage.ref)
    plan = workflow.plan()
    dvc_file.write_fingerprints(plan)
    if dvc_file.refresh(plan):
        raise UserError("the config's stages changed, so dvc.yaml was written anew. Run `dvc repro` again.")
    preflight.require(plan.config, plan.stale)


def _close_for_dvc() -> None:
    for stage in (plan := workflow.plan()).stale:
        if stage.kind == "pushes":
            job.run(plan.config, stage, force=False)
    plan = workflow.plan()
    for stage in plan.withheld:
        with suppress(OSError):  # it is not empty if it holds an earlier release
            stage.result.rmdir()
    print(closing.summary(plan), file=terminal.current())
    closing.require_released(plan)
