"""The process that a local run's stages are forked from. It imports the libraries once, and ends with its engine."""

import atexit
import ctypes
import gc
import importlib
import io
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import psutil

from snaketune.build.graph import Stage
from snaketune.build.plan import Plan
from snaketune.system import forking, process_tree
from snaketune.system.files import LOGS
from snaketune.workflow import job

LOG = LOGS / "fork_server.log"
CUDA_ERROR_NOT_INITIALIZED = 3


def start(engine: int, plan: Plan, stages: Iterable[Stage]) -> None:
    """Start a server for the engine's process, if two or more of the stages would import the libraries."""
    working = (stage for stage in stages if not stage.remote and not plan.verdicts[stage.id].kept)
    wanted = [stage.kind.imports for stage in working if stage.kind.imports]
    if not forking.is_possible() or len(wanted) < 2:
        return
    modules = dict.fromkeys(module for each in wanted for module in each)
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(forking.address(engine))
        except OSError:  # it has one, as in a second experiment of one DVC process
            return
        listener.listen(128)  # so a command waits while the server imports
        LOGS.mkdir(exist_ok=True)
        command = [sys.executable, "-P", "-m", __name__, str(engine), str(listener.fileno()), *modules]
        # torch then counts GPUs without starting CUDA, which a fork could not use.
        variables = job.with_defaults() | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
        with LOG.open("w") as log:
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            subprocess.Popen(command, env=variables, pass_fds=[listener.fileno()], **streams)


def has_touched_cuda() -> bool:
    """Return whether this process has started the CUDA driver, through torch or any other library."""
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return True
    with suppress(OSError):  # no library has loaded the driver
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
        return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != CUDA_ERROR_NOT_INITIALIZED
    return False


def _end_with(engine: psutil.Process) -> None:
    """Look for the engine ten times a second. A thread would hold its locks through a fork, and a timer does not."""

    def look(*_: object) -> None:
        if not process_tree.is_alive(engine):
            os._exit(0)

    signal.signal(signal.SIGALRM, look)
    signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)


def _exit_at_once(status: list[int]) -> None:
    """Flush every open file, and spare a fork the half second in which Python would take the libraries apart."""
    for file in (*(each for each in gc.get_objects() if issubclass(type(each), io.IOBase)), sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            file.flush()
    os._exit(status[0])


def _main(engine: str, descriptor: str, *modules: str) -> None:
    for number in forking.PASSED_ON:
        signal.signal(number, signal.SIG_IGN)
    _end_with(psutil.Process(int(engine)))
    atexit.register(_exit_at_once, status := [1])  # first, so that it runs last
    before = dict(os.environ)
    for module in ("snaketune.cli.run", *modules):
        importlib.import_module(module)
    set_by_imports = dict(os.environ.items() - before.items())
    if has_touched_cuda():
        sys.exit("an import has started CUDA, which no fork could use, so each stage starts by itself")
    gc.freeze()  # or each fork's collections would copy all that it shares
    sys.stdout.flush()
    kind, *arguments = forking.serve(socket.socket(fileno=int(descriptor)), int(engine))
    os.environ |= set_by_imports
    tempfile.tempdir = None
    importlib.import_module("numpy.random").seed()
    try:
        if kind == "dvc":
            sys.exit(importlib.import_module("snaketune.cli").main(arguments))
        job.for_snakemake(*arguments)
        status[0] = 0
    except SystemExit as end:
        status[0] = end.code if isinstance(end.code, int) else int(end.code is not None)
        raise


if __name__ == "__main__":
    _main(*sys.argv[1:])
