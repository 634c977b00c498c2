"""Gives each job on one machine its own GPUs. Snakemake counts them, but never says which."""

import os
import socket
import subprocess
import time
from contextlib import ExitStack

from snaketune.build.graph import Stage
from snaketune.errors import UserError
from snaketune.system import locks
from snaketune.terminal import count, say

VISIBLE = "CUDA_VISIBLE_DEVICES"


def present() -> list[str]:
    """List the GPUs that this process may use."""
    if VISIBLE in os.environ:
        return [gpu.strip() for gpu in os.environ[VISIBLE].split(",") if gpu.strip() not in ("", "-1")]
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return []
    return [str(number) for number in range(sum(line.startswith("GPU ") for line in listing.splitlines()))]


def require(stage: Stage, gpus: list[str]) -> None:
    """Raise if a stage asks for more GPUs than these. With none at all it runs on the CPU."""
    if gpus and stage.gpus > len(gpus):
        raise UserError(
            f"{stage.id} asks for {stage.gpus} GPUs, but this machine shows {count(len(gpus), 'GPU')}. "
            "Lower its `resources.gpu`."
        )


def take(stage: Stage) -> list[ExitStack]:
    """Wait for free GPUs, and hide the others from this process. They are its own until the locks are closed."""
    gpus = present() if stage.gpus else []
    if stage.gpus and "SLURM_JOB_ID" in os.environ and len(gpus) == stage.gpus:
        return []  # the cluster chose them, and numbers every job's GPUs from 0
    require(stage, gpus)
    waited, folder = False, locks.LOCKS / "gpus" / socket.gethostname()
    while True:
        with locks.hold("gpus", "another job is choosing its GPUs", seconds=60):
            held: dict[str, ExitStack] = {}
            for gpu in gpus:
                if len(held) < stage.gpus and (lock := locks.attempt(folder / gpu.replace("/", "-"))):
                    held[gpu] = lock
            if len(held) == min(stage.gpus, len(gpus)):
                os.environ[VISIBLE] = ",".join(held)
                if held:
                    say(f"on GPU {', '.join(held)}")
                return list(held.values())
            for lock in held.values():
                lock.close()
        if not waited:
            say("waiting for a free GPU")
        waited = True
        time.sleep(1)
