"""Where SLURM, or Snakemake's plugin for it, would lose a job's work or wait for ever."""

import logging
import re
import signal
import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Iterable
from contextlib import suppress
from typing import Any

import psutil
from snakemake.logging import logger

from snaketune.build.graph import Stage
from snaketune.errors import UserError


class Relay(logging.Filter):
    """In a cluster job. With cgroup tracking SLURM signals only a step's first process, which is Snakemake."""

    def __init__(self) -> None:
        super().__init__()
        self.wind_down: Any = None
        signal.signal(signal.SIGUSR1, _pass_on)
        logger.addFilter(self)

    def filter(self, record: logging.LogRecord) -> bool:
        """The scheduler sets its own handler after the Snakefile is read, and logs before it starts a job."""
        now = signal.getsignal(signal.SIGTERM)
        if callable(now) and now != self._stop and threading.current_thread() is threading.main_thread():
            self.wind_down = signal.signal(signal.SIGTERM, self._stop)
        return True

    def _stop(self, number: int, frame: Any) -> None:
        _pass_on(number)
        self.wind_down(number, frame)


def _pass_on(number: int, *_: Any) -> None:
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            if "run_stage.py" in " ".join(child.cmdline()):
                child.send_signal(number)


def faults(stages: Iterable[Stage]) -> list[str]:
    """What the plugin would refuse only when the stage's turn has come."""
    models = ((stage, getattr(stage.resources, "gpu_model", None) or "") for stage in stages if stage.gpus)
    return [
        f"{stage.id}: resources.gpu_model: Snakemake's SLURM plugin takes only letters, digits, '_' and '.', not "
        f"'{model}'. Choose the GPU by `partition`, or by `constraint` under the profile's `default-resources`."
        for stage, model in models
        if re.search(r"[^\w.]", model)
    ]


def warn(stages: Iterable[Stage]) -> None:
    """A dry run is not told which executor the real one would have."""
    for fault in faults(stages):
        print(f"warning: {fault}", file=sys.stderr)


def prepare(workflow: Any, stages: list[Stage]) -> None:
    """Before the first job is submitted."""
    executors = {workflow.scheduler.get_executor(job) for job in workflow.dag.jobs}
    for executor in (each for each in executors if type(each).__module__ == "snakemake_executor_plugin_slurm"):
        if found := faults(stages):
            raise UserError("\nerror: ".join(found))
        _end_the_preempted(executor)


def _end_the_preempted(executor: Any) -> None:
    """The plugin waits for SLURM to requeue them. A job that it requeues is PENDING; one that is PREEMPTED is over."""
    still_active = executor.check_active_jobs

    async def check(jobs: list[Any]) -> AsyncIterator[Any]:
        command = ["squeue", "--noheader", "--states=PREEMPTED", "--format=%i", f"--name={executor.run_uuid}"]
        # If squeue fails, the plugin's own query says so, and the next look tries again.
        over = subprocess.run(command, capture_output=True, text=True).stdout.split() if jobs else []
        for job in (job for job in jobs if job.external_jobid in over):
            executor.report_job_error(job, msg=f"SLURM job {job.external_jobid} was pre-empted.")
        async for job in still_active([job for job in jobs if job.external_jobid not in over]):
            yield job

    executor.check_active_jobs = check
