"""Keeps SLURM, and Snakemake's plugin for it, from losing a job's work or waiting for ever."""

import logging
import re
import signal
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import psutil

from snaketune.build.graph import Stage
from snaketune.errors import UserError
from snaketune.upstream import snakemake


class SignalRelay:
    """Passes SLURM's signals on to the stage. With cgroup tracking they reach only a job's first process, Snakemake."""

    def __init__(self) -> None:
        self.wind_down: Any = None
        signal.signal(signal.SIGUSR1, _pass_on)
        snakemake.listen(self._take_sigterm)

    def _take_sigterm(self, _: logging.LogRecord) -> None:
        """Go before the scheduler's handler. It sets that after the Snakefile is read, and logs before any job."""
        now = signal.getsignal(signal.SIGTERM)
        if callable(now) and now != self._stop and threading.current_thread() is threading.main_thread():
            self.wind_down = signal.signal(signal.SIGTERM, self._stop)

    def _stop(self, number: int, frame: Any) -> None:
        _pass_on(number)
        self.wind_down(number, frame)


def _pass_on(number: int, *_: Any) -> None:
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            if "run_stage.py" in " ".join(child.cmdline()):
                child.send_signal(number)


def layout(stage: Stage) -> dict[str, Any]:
    """Return the resources that put a stage's GPUs on its nodes, as the plugin names them."""
    if stage.nodes == 1:
        return {"nodes": int(stage.gpus > 1)}  # or its GPUs may be on several
    # The plugin's `gpu` is a job's total, and `gres` a node's. With `mpi` it leaves srun to the stage.
    gres = ":".join(filter(None, ("gpu", getattr(stage.resources, "gpu_model", None), str(stage.gpus))))
    tasks = {"mpi": "srun", "tasks": stage.nodes, "tasks_per_gpu": 0}
    return {"gpu": None, "gpu_model": None, "gres": gres, "nodes": stage.nodes} | tasks


def _faults(stages: Iterable[Stage]) -> list[str]:
    """List what the plugin would refuse only when the stage's turn has come."""
    models = ((stage, getattr(stage.resources, "gpu_model", None) or "") for stage in stages if stage.gpus)
    return [
        f"{stage.id}: resources.gpu_model: Snakemake's SLURM plugin takes only letters, digits, '_' and '.', not "
        f"'{model}'. Choose the GPU by `partition`, or by `constraint` under the profile's `default-resources`."
        for stage, model in models
        if re.search(r"[^\w.]", model)
    ]


def warn(stages: Iterable[Stage]) -> None:
    """Warn of what SLURM would refuse. A dry run is not told which executor the real one would have."""
    for fault in _faults(stages):
        print(f"warning: {fault}", file=sys.stderr)


def prepare(workflow: snakemake.SnakemakeWorkflow, stages: list[Stage]) -> None:
    """Check the stages and watch for pre-emption, if the run is on SLURM. Call it before the first job."""
    for executor in workflow.slurm_executors():
        if found := _faults(stages):
            raise UserError("\nerror: ".join(found))
        snakemake.fail_slurm_jobs(executor, _preempted)


def _preempted(name: str) -> Iterator[tuple[str, str]]:
    """Yield the jobs that the plugin would wait for in vain. One that SLURM requeues is PENDING, and not PREEMPTED."""
    command = ["squeue", "--noheader", "--states=PREEMPTED", "--format=%i", f"--name={name}"]
    # If squeue fails, the plugin's own query says so, and the next look tries again.
    for job in subprocess.run(command, capture_output=True, text=True).stdout.split():
        yield job, f"SLURM job {job} was pre-empted."
