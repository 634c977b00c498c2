"""Runs a model's training: in this process, or through torchrun with a process for each GPU.

On several nodes, `srun` starts this module once on each, and that starts the node's torchrun. The processes share the
workspace, and pass requests and failures to each other as files in the work folder.
"""

import gc
import os
import signal
import socket
import subprocess
import sys
from contextlib import AbstractContextManager
from pathlib import Path

import psutil
from pydantic import TypeAdapter

from snaketune import terminal
from snaketune.errors import Interrupted, UserError
from snaketune.models.resolved import ResolvedModel
from snaketune.system import signals
from snaketune.system.files import read_json, write_json
from snaketune.training import lifeline

FAILURE, MODEL = "failure.json", "model.json"
SELF = (sys.executable, "-m", "snaketune.training.launch")


def train(model: ResolvedModel, out: Path) -> None:
    """Train a model into `out`. A run that has begun keeps the values that were chosen for it."""
    from snaketune.training import defaults, rate_trials, summaries

    begun, tries_rates = rate_trials.begun(out.parent), model.spec.tries_rates
    model = defaults.with_chosen(model, begun.get("chosen", {}) if begun else defaults.choose(model))
    if words := summaries.chosen_in_words(model.chosen, tries_rates):
        terminal.say(words)
    for each in rate_trials.runs(model, out.parent) if tries_rates else [model]:
        _launch(each, out)
        gc.collect()  # a trial's model must make room for the next


def _launch(model: ResolvedModel, out: Path) -> None:
    """Train a run or a trial, and raise here what stopped any of its processes."""
    work, resources = out.parent, model.spec.resources
    for leftover in ("save", "stop", FAILURE):
        (work / leftover).unlink(missing_ok=True)
    if resources.processes == 1:
        from snaketune.training import run

        run.train(model, out)
        return
    resources.require_cluster(f"models.{model.name}")
    write_json(work / MODEL, TypeAdapter(ResolvedModel).dump_python(model, mode="json", exclude_unset=True))
    alone = ["--standalone", "--local-addr=127.0.0.1"]  # a container's own name may not resolve
    status = _on_nodes(resources.nodes, out) if resources.nodes > 1 else _on_this_node(model, out, alone)
    if (work / FAILURE).exists():
        failure = read_json(work / FAILURE)
        raise (Interrupted if failure["interrupted"] else UserError)(failure["message"])
    if status and (work / "stop").exists():
        raise KeyboardInterrupt
    if status:
        raise RuntimeError(f"a training process ended with status {status}")


def _on_nodes(nodes: int, out: Path) -> int:
    """Start a launcher on each node of the job, and return srun's status."""
    with socket.socket() as probe:
        probe.bind(("", 0))
        meeting = f"{socket.gethostname()}:{probe.getsockname()[1]}"
    srun = ["srun", f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", "--whole", "--kill-on-bad-exit"]
    with _relayed(out.parent), lifeline.Nodes() as launchers:
        step = _start([*srun, *SELF, "node", str(out), meeting], launchers.variables)
        while step.poll() is None:
            if launchers.one_is_lost(seconds=0.1):
                print("a node has ended before the run, so the others are stopped", flush=True)
                step.kill()
                step.wait()
    return step.returncode


def _on_this_node(model: ResolvedModel, out: Path, rendezvous: list[str]) -> int:
    """Start a process for each of this node's GPUs, and return torchrun's status."""
    gpus, cores = model.spec.resources.gpu, min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1)
    threads = max(1, int(os.environ.get("OMP_NUM_THREADS") or cores) // gpus)
    # On SIGTERM torchrun would give the ranks half a minute, which may be too little for their checkpoint.
    command = [sys.executable, "-m", "torch.distributed.run", *rendezvous, f"--nproc-per-node={gpus}"]
    command += ["--signals-to-handle=SIGHUP", "--no-python", *SELF, "rank", str(out), str(os.getpid())]
    with _relayed(out.parent):
        return _start(command, {"OMP_NUM_THREADS": str(threads)}).wait()


def _start(command: list[str], variables: dict[str, str]) -> subprocess.Popen[bytes]:
    """Start a launcher that inherits deafness to SLURM's time warning and to SIGTERM, so that neither kills it."""
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in (signal.SIGUSR1, signal.SIGTERM)}
    try:
        return subprocess.Popen(command, stdout=terminal.current(), env=os.environ | variables, start_new_session=True)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _relayed(work: Path) -> AbstractContextManager[None]:
    """Pass on to the ranks the requests to save and to stop that this process gets."""
    return signals.deferred(lambda request: (work / request).touch())


def _node(model: ResolvedModel, out: Path, meeting: str) -> None:
    signals.listen()
    connection = lifeline.join()
    rendezvous = [f"--nnodes={model.spec.resources.nodes}", "--rdzv-backend=c10d", f"--rdzv-endpoint={meeting}"]
    if not (status := _on_this_node(model, out, [*rendezvous, f"--local-addr={socket.gethostname()}"])):
        connection.sendall(lifeline.DONE)
    sys.exit(status)


def _rank(model: ResolvedModel, out: Path, launcher: str) -> None:
    signals.listen()
    signals.die_with(int(launcher))
    # The launcher hands on only the standard streams: stdout is the terminal, and stderr is the log.
    terminal.speak_on(os.fdopen(os.dup(1), "w", buffering=1, errors="replace"), f"models/{model.name}")
    os.dup2(2, 1)
    import torch

    from snaketune.training import run

    try:
        run.train(model, out)
    except UserError as error:
        write_json(out.parent / FAILURE, {"message": str(error), "interrupted": isinstance(error, Interrupted)})
        raise
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    role, result, detail = sys.argv[1], Path(sys.argv[2]), sys.argv[3]
    resolved = TypeAdapter(ResolvedModel).validate_python(read_json(result.parent / MODEL))
    (_node if role == "node" else _rank)(resolved, result, detail)
