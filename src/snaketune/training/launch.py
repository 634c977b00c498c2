"""Runs a model's training here, or through accelerate with a process for each GPU."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
from pydantic import TypeAdapter

from snaketune import terminal
from snaketune.errors import Interrupted, UserError
from snaketune.models.resolved import ResolvedModel
from snaketune.system import signals
from snaketune.system.files import read_json, write_json

FAILURE = "failure.json"
MODEL = "model.json"


def train(model: ResolvedModel, out: Path) -> None:
    """Train a model into `out`, and raise here what stopped any of its processes."""
    work, processes = out.parent, model.spec.resources.gpu
    for leftover in ("save", "stop", FAILURE):
        (work / leftover).unlink(missing_ok=True)
    if processes <= 1:
        from snaketune.training import run

        run.train(model, out)
        return
    write_json(work / MODEL, TypeAdapter(ResolvedModel).dump_python(model, mode="json", exclude_unset=True))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    threads = max(1, int(os.environ.get("OMP_NUM_THREADS") or psutil.cpu_count(logical=False) or 1) // processes)
    # With its own empty config file, accelerate ignores whatever `accelerate config` saved on this machine.
    write_json(work / "accelerate.json", {"compute_environment": "LOCAL_MACHINE", "distributed_type": "MULTI_GPU"})
    command = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", str(work / "accelerate.json")]
    command += ["--num_processes", str(processes), "--num_machines", "1", "--mixed_precision", "no"]
    command += ["--main_process_port", str(port), "-m", __name__, model.name, str(out), str(os.getpid())]
    environment = os.environ | {"OMP_NUM_THREADS": str(threads)}
    warned = signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # inherited, so that a time warning kills no launcher
    with signals.deferred(lambda request: (work / request).touch()):
        launcher = subprocess.Popen(command, stdout=terminal.current(), env=environment, start_new_session=True)
        signal.signal(signal.SIGUSR1, warned)
        status = launcher.wait()
    if (work / FAILURE).exists():
        failure = read_json(work / FAILURE)
        raise (Interrupted if failure["interrupted"] else UserError)(failure["message"])
    if status and (work / "stop").exists():
        raise KeyboardInterrupt
    if status:
        raise RuntimeError(f"a training process ended with status {status}")


def _work(name: str, out: Path, job: int) -> None:
    signals.listen()
    signals.die_with(job)
    # The launcher hands on only the standard streams: stdout is the terminal, and stderr is the log.
    terminal.speak_on(os.fdopen(os.dup(1), "w", buffering=1, errors="replace"), f"models/{name}")
    os.dup2(2, 1)
    import torch

    from snaketune.training import run

    try:
        run.train(TypeAdapter(ResolvedModel).validate_python(read_json(out.parent / MODEL)), out)
    except UserError as error:
        write_json(out.parent / FAILURE, {"message": str(error), "interrupted": isinstance(error, Interrupted)})
        raise
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    _work(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
