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

from snaketune.backends import slurm
from snaketune.build import preflight, store
from snaketune.build.graph import Stage
from snaketune.build.plan import Plan
from snaketune.config import inputs
from snaketune.errors import UserError
from snaketune.system import forking, hashes, locks, signals
from snaketune.system.files import discard
from snaketune.upstream import snakemake
from snaketune.upstream.snakemake import SnakemakeWorkflow
from snaketune.workflow import end_of_run, failures, fork_server, frozen_config, gpus, job, markers


@contextmanager
def plainly() -> Iterator[None]:
    """Exit with one message, and no traceback, for an error that the user can mend."""
    try:
        yield
    except (UserError, OSError) as error:
        sys.exit(f"error: {job.cause(error)}")


class WorkflowRun:
    """Checks and freezes the plan before the first job, and commits and shows the results after the last."""

    def __init__(
        self, workflow: SnakemakeWorkflow, plan: Plan, lock: ExitStack | None, busy: UserError | None, in_dvc: bool
    ) -> None:
        """`lock` is the workspace's, and `busy` says who else holds it. Without `in_dvc`, nothing is committed."""
        self.workflow, self.plan, self.lock, self.busy, self.in_dvc = workflow, plan, lock, busy, in_dvc
        self.forced: set[str] = set()
        self.started = self.broken = False
        self.committed: Plan | None = None
        """The plan that was committed, unless a job has started since."""
        snakemake.listen(self._follow)

    def _follow(self, record: logging.LogRecord) -> None:
        event, real = snakemake.event_in(record), not self.workflow.is_dry_run
        try:
            with plainly():
                if event.name == "workflow_started":
                    self._begin()
                elif event.name == "run_info" and real and not self.started:
                    self._start()
                elif event.name == "job_started":  # `result()` may add jobs after all that were known are done
                    self.committed = None
                elif event.is_all_done and real:
                    self.committed = self._commit()  # before the user's `onsuccess`, which may push
        except SystemExit:
            self.broken = not self.started  # later, the scheduler takes it for a failure, and `_end` says why
            raise

    @cached_property
    def by_rule(self) -> dict[str, Stage]:
        """The stage of each of our rules. They are known by their outputs, since a `module` may rename them."""
        stages = {str(markers.marker(stage.id)): stage for stage in self.plan.stages.values()}
        outputs = self.workflow.outputs().items()
        return {rule: stages[file] for rule, files in outputs for file in files if file in stages}

    @cached_property
    def _users_outputs(self) -> list[str]:
        return [file for rule, files in self.workflow.outputs().items() if rule not in self.by_rule for file in files]

    @cached_property
    def _users_patterns(self) -> list[str]:
        return self.workflow.rules_with_wildcards()

    def outputs_for(self, named: str, files: list[Path]) -> list[str]:
        """List what the user's rules make of a file, folder or glob that the config names."""
        found = {file for file in self._users_outputs if inputs.covers(named, Path(file))}
        candidates = list(map(str, files)) or [os.path.normpath(named)]
        found |= {file for rule in self._users_patterns for file in candidates if self.workflow.can_make(rule, file)}
        return sorted(found)

    def _begin(self) -> None:
        self.plan.require_files(lambda named: self.outputs_for(named, []))
        self.workflow.outlive_kills()  # the kernel's lock on the workspace stands for Snakemake's
        if self.workflow.is_dry_run:
            slurm.warn(self.plan.stale)
            return
        if self.busy:
            raise self.busy
        frozen_config.FILE.unlink(missing_ok=True)
        discard(frozen_config.FAILURES)
        self.failures = failures.JobFailures(self.workflow, self.by_rule)
        snakemake.listen(self.failures.follow)
        if not self.workflow.is_verbose:
            snakemake.filter_terminal(self.failures.worth_showing)
        atexit.register(self._end, Path.cwd())

    def _stages(self, rules: set[str]) -> list[Stage]:
        return [stage for rule, stage in self.by_rule.items() if rule in rules]

    def _start(self) -> None:
        running, local = self._stages(self.workflow.rules_to_run()), self.workflow.runs_jobs_here
        granted, present = self.workflow.granted("gpu"), gpus.present() if local else []
        for stage in running:
            if granted is not None and stage.gpus > granted:
                raise UserError(
                    f"{stage.id} asks for `gpu: {stage.gpus}`, but --resources grants gpu={granted}. "
                    "Grant more, or lower its `resources.gpu`."
                )
            gpus.require(stage, present)
            locks.hold_stage(stage.id).close()
        preflight.require_nodes(self.plan, running if local else ())
        slurm.prepare(self.workflow, running)
        preflight.require(self.plan.config, running)
        signals.STOP_ALL.unlink(missing_ok=True)
        if running:
            store.UNCOMMITTED.touch()
        self.forced = {stage.id for stage in self._stages(self.workflow.rules_forced())}
        frozen_config.Frozen(
            config=self.plan.config.model_dump(mode="json", exclude_unset=True),
            forced=sorted(self.forced),
            driver=os.getpid() if local else None,
            threads={name: os.environ[name] for name in frozen_config.THREAD_VARIABLES if name in os.environ},
        ).save()
        if local:
            os.environ[forking.ENGINE] = str(os.getpid())
            fork_server.start(os.getpid(), self.plan, running)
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
        plan = self.plan.anew() if self.started else self.plan
        if self.in_dvc:
            end_of_run.commit(plan)
        return plan

    def _end(self, workspace: Path) -> None:
        """Record and show whatever was built, as the process exits. A run with nothing to do has no event for that."""
        if self.broken or (self.failures.any_error and not self.started):
            return
        errors = []
        with chdir(workspace):
            self.failures.collect_the_rest()
            try:
                if not self.started:
                    print("Nothing to be done: all that was asked for is current.", file=sys.stderr)
                plan = self.committed or self._commit()
                if not self.failures.real:
                    print(end_of_run.summary(plan), file=sys.stderr)
                    asked = {stage.id for stage in self._stages(self.workflow.rules_asked_for())}
                    errors += end_of_run.withheld_files(plan, asked)
            except (UserError, OSError) as error:
                errors.append(job.cause(error))
        for message in (*errors, *self.failures.messages.values()):
            print(f"error: {message}", file=sys.stderr, flush=True)
        if errors:
            sys.stdout.flush()
            os._exit(1)  # the only way left to change the exit status
