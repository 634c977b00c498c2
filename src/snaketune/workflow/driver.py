"""What the Snakefile asks of the package. Snakemake schedules; the plan decides what is stale."""

import logging
import os
import shlex
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
from snakemake.logging import logger

from snaketune import workflow as workflows
from snaketune.config import DEFAULT_CONFIG, Config
from snaketune.errors import UserError
from snaketune.stages import dvc_cache, dvc_file, graph, locks, signals
from snaketune.stages.files import discard, write_text
from snaketune.stages.graph import Stage
from snaketune.stages.plan import Plan
from snaketune.workflow import cards, closing, failures, frozen, job, markers, preflight

ONLY_LOOKING = ("--dag", "--rulegraph", "--filegraph", "--d3dag", "--list", "--summary", "--lint", "--detailed-summary")
WARNING_SECONDS = 300


@contextmanager
def _plainly() -> Iterator[None]:
    try:
        yield
    except (UserError, OSError) as error:
        sys.exit(f"error: {job.cause(error)}")


class Driver:
    def __init__(self, workflow: Any) -> None:
        self.workflow, self.markers = workflow, markers.DONE
        if workflow.is_main_process:
            with _plainly():
                self._plan()
            self.stages, self.stale = self.plan.stages, {stage.id for stage in self.plan.stale}
        else:  # a cluster job, which reads the Snakefile again
            plan = frozen.Frozen.load()
            self.stages, self.stale = graph.build(Config.model_validate(plan.config)), set(plan.stale)
            signal.signal(signal.SIGUSR1, _pass_warning_on)

    def _plan(self) -> None:
        settings, output = self.workflow.config_settings, self.workflow.output_settings
        paths, overrides = list(map(Path, settings.configfiles)), dict(settings.config)
        self.is_dvcs_config = not overrides and [p.resolve() for p in paths] in ([], [DEFAULT_CONFIG.resolve()])
        if output.dryrun or any(word.startswith(ONLY_LOOKING) for word in sys.argv):
            self.plan, self.markers = workflows.plan(paths, overrides), markers.PREVIEW
            markers.match(self.markers, self.plan)
            return
        self.lock = locks.hold_workspace()
        self.plan = workflows.plan(paths, overrides)
        markers.forget_snakemakes_records()
        markers.match(self.markers, self.plan)
        if self.is_dvcs_config and dvc_file.in_use() and dvc_file.refresh(self.plan):
            write_text(dvc_cache.UNCOMMITTED, "")
        self.failures = failures.Failures(self.workflow, self.plan.stages)
        logger.addFilter(self.failures)
        logger.addFilter(self._close_if_idle)
        for handler in logger.handlers:
            if not output.verbose and not isinstance(handler, logging.FileHandler) and hasattr(handler, "stream"):
                handler.addFilter(failures.worth_showing)

    def of(self, kind: str) -> list[Stage]:
        return [stage for stage in self.stages.values() if stage.kind == kind]

    def done(self, stage: Stage) -> str:
        return str(markers.of(self.markers, stage.id))

    def all_done(self, *kinds: str) -> list[str]:
        return [self.done(stage) for kind in kinds for stage in self.of(kind)]

    def inputs(self, stage: Stage) -> list[str]:
        """A download that another stage needs must not make a current one look stale."""
        needs = [need for need in stage.needs if stage.id in self.stale or need not in self.stale]
        return [self.done(self.stages[need]) for need in needs]

    def reason(self, stage: Stage) -> str:
        reason = self.plan.verdicts[stage.id].reason if self.workflow.is_main_process else ""
        return f"{stage.id}: {reason or 'forced'}".replace("{", "{{").replace("}", "}}")

    def resources(self, stage: Stage) -> dict[str, Any]:
        """Under the names of Snakemake's SLURM plugin. What the config leaves out, the profile's defaults give."""
        asked = stage.resources
        # A stage that only brings back its earlier result must not wait in the queue for a card.
        renames = self.workflow.is_main_process and self.plan.verdicts[stage.id].kept and not _forcing()
        gpus = 0 if renames else stage.gpus
        found = {
            "gpu": gpus,
            "gpu_model": gpus and getattr(asked, "gpu_model", None),
            "cpus_per_task": asked.cpus,
            "mem_mb": asked.mem_mb,
            "runtime": asked.runtime,
            "slurm_partition": asked.partition if gpus == stage.gpus else None,
            "slurm_account": asked.account,
        }
        # SLURM may send its warning a minute early, which a very short job would get before it can listen.
        if stage.kind == "models" and (asked.runtime or 60) > 2:
            found["slurm_extra"] = f"--signal=USR1@{min(WARNING_SECONDS, (asked.runtime or 60) * 15)}"
        return {name: value for name, value in found.items() if value}

    @property
    def run_stage(self) -> str:
        return shlex.join([sys.executable, str(workflows.bundled() / "scripts" / "run_stage.py")])

    def start(self) -> None:
        dag, local = self.workflow.dag, self.workflow.local_exec
        jobs = {job.rule.name: job for job in dag.needrun_jobs()}
        running = [stage for stage in self.stages.values() if stage.rule in jobs]
        with _plainly():
            granted, present = self.workflow.global_resources.get("gpu"), cards.present() if local else []
            for stage in running:
                if granted is not None and granted.value is not None and stage.gpus > granted.value:
                    raise UserError(
                        f"{stage.id} asks for `gpu: {stage.gpus}`, but --resources grants gpu={granted.value}. "
                        "Grant more, or lower its `resources.gpu`."
                    )
                cards.require(stage, present)
                locks.hold_stage(stage.id).close()
            preflight.require(self.plan.config, running)
            discard(frozen.FAILURES)
            signals.STOP_ALL.unlink(missing_ok=True)
            write_text(dvc_cache.UNCOMMITTED, "")
            frozen.Frozen(
                config=self.plan.document.values,
                stale=sorted(self.stale),
                forced=[stage.id for stage in running if dag.reason(jobs[stage.rule]).forced],
                driver=os.getpid() if local else None,
                threads={name: os.environ[name] for name in frozen.THREAD_VARIABLES if name in os.environ},
            ).save()
        wind_down = signal.getsignal(signal.SIGTERM)

        def stop(*arguments: Any) -> None:
            signals.STOP_ALL.touch()
            if callable(wind_down):
                wind_down(*arguments)

        signal.signal(signal.SIGTERM, stop)

    def finish(self) -> None:
        """After success or failure: whatever was built is recorded and shown."""
        self.failures.collect_the_rest()
        try:
            with _plainly():
                self._close(Plan(self.plan.config, self.plan.document))
        finally:
            for message in self.failures.messages.values():
                print(f"error: {message}", file=sys.stderr)

    def _close(self, plan: Plan) -> None:
        if not self.failures.messages:
            print(closing.summary(plan), file=sys.stderr)
        rules = {job.rule.name for job in self.workflow.dag.jobs}
        with _plainly():
            if self.is_dvcs_config:
                closing.commit(plan)
            closing.require_released(plan, {stage.id for stage in self.stages.values() if stage.rule in rules})

    def _close_if_idle(self, record: logging.LogRecord) -> bool:
        """With nothing to do, Snakemake calls no hook."""
        if str(record.msg).startswith("Nothing to be done"):
            self._close(self.plan)
        return True


def _forcing() -> bool:
    return any(word.startswith(("-R", "-F", "-f", "--force")) for word in sys.argv)


def _pass_warning_on(*_: Any) -> None:
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            if "run_stage.py" in " ".join(child.cmdline()):
                child.send_signal(signal.SIGUSR1)
