"""One Snakemake run from start to end. It follows Snakemake's events, since a user's hooks would replace ours."""

import atexit
import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import ExitStack, chdir, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from snakemake.logging import logger

from snaketune.backends import slurm
from snaketune.backends.dvc import dvc_cache
from snaketune.build.graph import Stage
from snaketune.build.plan import Plan
from snaketune.config import inputs
from snaketune.errors import UserError
from snaketune.system import hashes, locks, signals
from snaketune.system.files import discard
from snaketune.workflow import closing, failures, frozen, gpus, job, markers, preflight


@contextmanager
def plainly() -> Iterator[None]:
    try:
        yield
    except (UserError, OSError) as error:
        sys.exit(f"error: {job.cause(error)}")


class WorkflowRun(logging.Filter):
    def __init__(self, workflow: Any, plan: Plan, lock: ExitStack | None, busy: UserError | None, in_dvc: bool) -> None:
        super().__init__()
        self.workflow, self.plan, self.lock, self.busy, self.in_dvc = workflow, plan, lock, busy, in_dvc
        self.forced: set[str] = set()
        self.started = self.broken = False
        logger.addFilter(self)

    def filter(self, record: logging.LogRecord) -> bool:
        event, real = getattr(record, "event", None), not self.workflow.output_settings.dryrun
        try:
            with plainly():
                if event == "workflow_started":
                    self._begin()
                elif event == "run_info" and real and not self.started:
                    self._start()
                elif event == "progress" and real and vars(record)["done"] == vars(record)["total"]:
                    self._commit()  # before the user's `onsuccess`, which may push
        except SystemExit:
            self.broken = not self.started  # later, the scheduler takes it for a failure, and `_end` says why
            raise
        return True

    @cached_property
    def by_rule(self) -> dict[str, Stage]:
        """By their outputs, since a `module` may rename the rules."""
        stages = {str(markers.marker_path(markers.DONE, stage.id)): stage for stage in self.plan.stages.values()}
        return {rule.name: stages[file] for rule in self.workflow.rules for file in rule.output if file in stages}

    @cached_property
    def _users_rules(self) -> list[Any]:
        return [rule for rule in self.workflow.rules if rule.name not in self.by_rule and not rule.norun]

    def outputs_for(self, named: str, files: list[Path]) -> list[str]:
        """What the user's rules make of a file, folder or glob that the config names."""
        fixed = (str(file) for rule in self._users_rules for file in rule.output if not file.contains_wildcard())
        found = [file for file in fixed if inputs.covers(named, Path(file))]
        patterns = [rule for rule in self._users_rules if rule.has_wildcards()]
        candidates = (list(map(str, files)) or [os.path.normpath(named)]) if patterns else []
        return sorted({*found, *(file for file in candidates if any(rule.is_producer(file) for rule in patterns))})

    def _begin(self) -> None:
        self.plan.require_files(lambda named: self.outputs_for(named, []))
        # The kernel's lock on the workspace stands for Snakemake's, which a kill would leave behind.
        self.workflow.execution_settings.lock = False
        self.workflow.dag_settings.force_incomplete = True
        if self.workflow.output_settings.dryrun:
            slurm.warn(self.plan.stale)
            return
        if self.busy:
            raise self.busy
        frozen.FILE.unlink(missing_ok=True)
        discard(frozen.FAILURES)
        self.failures = failures.JobFailures(self.workflow, self.by_rule)
        logger.addFilter(self.failures)
        for handler in logger.handlers:
            on_terminal = hasattr(handler, "stream") and not isinstance(handler, logging.FileHandler)
            if on_terminal and not self.workflow.output_settings.verbose:
                handler.addFilter(self.failures.worth_showing)
        atexit.register(self._end, Path.cwd())

    def _start(self) -> None:
        dag, local = self.workflow.dag, self.workflow.local_exec
        rules = {job.rule.name for job in dag.needrun_jobs()}
        running = [stage for rule, stage in self.by_rule.items() if rule in rules]
        granted, present = self.workflow.global_resources.get("gpu"), gpus.present() if local else []
        for stage in running:
            if granted is not None and granted.value is not None and stage.gpus > granted.value:
                raise UserError(
                    f"{stage.id} asks for `gpu: {stage.gpus}`, but --resources grants gpu={granted.value}. "
                    "Grant more, or lower its `resources.gpu`."
                )
            gpus.require(stage, present)
            locks.hold_stage(stage.id).close()
        slurm.prepare(self.workflow, running)
        preflight.require(self.plan.config, running)
        signals.STOP_ALL.unlink(missing_ok=True)
        if running:
            dvc_cache.UNCOMMITTED.touch()
        self.forced = {self.by_rule[rule.name].id for rule in dag.forcerules if rule.name in self.by_rule}
        frozen.Frozen(
            config=self.plan.config.model_dump(mode="json", exclude_unset=True),
            stale=[stage.id for stage in self.plan.stale],
            forced=sorted(self.forced),
            driver=os.getpid() if local else None,
            threads={name: os.environ[name] for name in frozen.THREAD_VARIABLES if name in os.environ},
        ).save()
        wind_down = signal.getsignal(signal.SIGTERM)

        def stop(*arguments: Any) -> None:
            signals.STOP_ALL.touch()
            print("Stopping, once the running jobs have saved their work.", file=sys.stderr)
            if callable(wind_down):
                wind_down(*arguments)

        signal.signal(signal.SIGTERM, stop)
        self.started = True

    def _commit(self) -> Plan:
        hashes.read_again()
        plan = Plan(self.plan.config, self.plan.document, lenient=True) if self.started else self.plan
        if self.in_dvc:
            closing.commit(plan)
        return plan

    def _end(self, workspace: Path) -> None:
        """After success or failure, whatever was built is recorded and shown. With nothing to do there is no event."""
        if self.broken or (self.failures.any_error and not self.started):
            return
        errors = []
        with chdir(workspace):
            self.failures.collect_the_rest()
            try:
                if not self.started:
                    print("Nothing to be done: all that was asked for is current.", file=sys.stderr)
                plan = self._commit()
                if not self.failures.real:
                    print(closing.summary(plan), file=sys.stderr)
                    rules = {job.rule.name for job in self.workflow.dag.jobs}
                    asked = {stage.id for rule, stage in self.by_rule.items() if rule in rules}
                    errors += closing.withheld_files(plan, asked)
            except (UserError, OSError) as error:
                errors.append(job.cause(error))
        for message in (*errors, *self.failures.messages.values()):
            print(f"error: {message}", file=sys.stderr, flush=True)
        if errors:
            sys.stdout.flush()
            os._exit(1)  # the only way left to change the exit status
