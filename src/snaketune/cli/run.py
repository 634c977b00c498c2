"""Run one stage if it is stale. This is what dvc.yaml calls."""

import argparse
import os
from pathlib import Path

from snaketune import config, tasks, terminal, workflow
from snaketune.backends.dvc import commit, dvc_file
from snaketune.build import dvc_cache, graph, preflight, store
from snaketune.config import inputs
from snaketune.errors import UserError, nearest
from snaketune.hub import pins
from snaketune.system import forking, locks, signals
from snaketune.workflow import end_of_run, fork_server, job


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
            signals.die_with(forking.dvc_process())
        if options.dvc_plan:
            _plan_for_dvc(stages)
            return
        if options.dvc_close:
            _close_for_dvc()
            return
        if options.stage not in stages:
            raise UserError(f"there is no stage '{options.stage}'. {nearest(options.stage, stages)}")
        stage = stages[options.stage]
        withheld = job.run(settings, stage, options.force)
        if stage.kind.gated and "DVC_STAGE" not in os.environ:
            end_of_run.require_released(workflow.plan(lenient=True), {stage.id, *stage.needs})
        if withheld:  # DVC would stop for want of its folder. The last stage removes it again.
            stage.result.mkdir(parents=True, exist_ok=True)


def _plan_for_dvc(stages: dict[str, graph.Stage]) -> None:
    for stage in stages.values():
        if stage.ref:
            pins.commit_of(stage.ref)
    plan, made = workflow.plan(lenient=True), dvc_file.users_outputs()
    plan.require_files(lambda named: any(inputs.covers(named, Path(file)) for file in made))
    dvc_cache.drop_altered()
    dvc_file.write_fingerprints(plan)
    before = dvc_file.order()
    if dvc_file.refresh(plan) and dvc_file.order() != before:
        raise UserError("the config's stages or files changed, so dvc.yaml was written anew. Run `dvc repro` again.")
    preflight.require_nodes(plan, plan.stale)
    preflight.require(plan.config, plan.stale)
    if "DVC_STAGE" in os.environ:
        fork_server.start(forking.dvc_process(), plan, plan.stale)


def _close_for_dvc() -> None:
    for stage in (plan := workflow.plan()).stale:
        if stage.kind.wanted and not stage.kind.in_dvc:
            job.run(plan.config, stage, force=False)
    plan = workflow.plan()
    print(end_of_run.summary(plan), file=terminal.current())
    if dvc_cache.lacking(done := [stage for stage in dvc_file.stored(plan) if plan.verdicts[stage.id].current]):
        store.UNCOMMITTED.touch()
        raise UserError("the results are whole, but DVC's cache lacks some. Free space there, and run `dvc commit`.")
    withheld = [stage for stage in plan.withheld if stage.kind.in_dvc]  # DVC made a copy of the earlier export
    dvc_cache.share(done + withheld)
    store.UNCOMMITTED.unlink(missing_ok=True)
    try:
        end_of_run.require_released(plan)
    except UserError as error:
        if "DVC_EXP_BASELINE_REV" not in os.environ:
            commit.remove_empty(plan.withheld)
            raise
        print(f"warning: {error}", file=terminal.current())  # DVC keeps no experiment whose command failed
