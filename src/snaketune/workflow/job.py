"""One stage as a process of its own: library noise goes to its log, and a failure becomes one message."""

import errno
import os
import sys
import traceback
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path

from snaketune import terminal
from snaketune.build import graph, runner
from snaketune.build.graph import Stage
from snaketune.config import Config
from snaketune.errors import Interrupted, UserError, first_line
from snaketune.inference.endpoint import forcing
from snaketune.system import signals
from snaketune.system.files import STATE, write_json
from snaketune.workflow import frozen_config, gpus

QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "TOKENIZERS_PARALLELISM": "true"}
FEW_KERNELS = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "128", "LRU_CACHE_CAPACITY": "128"}
"""oneDNN and torch each keep 1,024 kernels, one for each shape. Trees have ever new shapes, and those small blocks
then cut up the heap: a CPU run that needs 4.4 GB grew to 7.3."""
KERNELS = STATE / "kernels"
_held: list[ExitStack] = []


def with_defaults() -> dict[str, str]:
    """Return the environment in which a stage imports its libraries."""
    # torch would keep compiled kernels in the temporary folder, which a cluster empties after each job.
    return QUIET | FEW_KERNELS | {"TORCHINDUCTOR_CACHE_DIR": str(KERNELS.absolute())} | os.environ


def run(config: Config, stage: Stage, force: bool) -> tuple[str, ...]:
    """Run a stage as this process's one job. Return the failed gates, if they withhold it."""
    terminal.divert_to_log(stage.log, stage.id)
    signals.listen()
    os.environ |= with_defaults()
    if cpus := stage.resources.cpus or os.environ.get("SLURM_CPUS_PER_TASK"):
        os.environ |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "RAYON_NUM_THREADS"), str(cpus))
        if torch := sys.modules.get("torch"):  # in a fork, where it has read those already
            torch.set_num_threads(int(cpus))
    try:
        return runner.run(config, stage, _on_its_gpus, force)
    except KeyboardInterrupt:
        raise Interrupted(f"{stage.id}: stopped on request. The same command goes on from here.") from None
    except Exception as error:
        with suppress(OSError):
            traceback.print_exc()
        kind = Interrupted if isinstance(error, Interrupted) else UserError
        raise kind(f"{stage.id}: {cause(error)}\nIts log: {stage.log}") from error


def _on_its_gpus(config: Config, stage: Stage, out: Path, key: str) -> None:
    """Do the work on GPUs of its own. It keeps them until the process ends, which is when their memory is free."""
    _held.extend(gpus.take(stage))
    runner.do_work(config, stage, out, key)


def cause(error: Exception) -> str:
    """Word an error for the user, without its traceback."""
    if isinstance(error, UserError):
        return str(error)
    # Rust and C++ writers report a full disk in their own words.
    full = ("No space left", "quota exceeded", "File too large", "file write failed", "unexpected pos")
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or any(words in str(error) for words in full):
        return "the disk is full. Earlier results and checkpoints are whole. Free space (`snaketune gc`) and run again."
    return f"{type(error).__name__}: {first_line(error)}"


def for_snakemake(stage_id: str) -> None:
    """Run a stage of the frozen plan. A failure is written for the driver, which shows it and may try again."""
    plan = frozen_config.Frozen.load()
    if plan.driver:
        signals.die_with(plan.driver)
    for name in frozen_config.THREAD_VARIABLES:
        os.environ.pop(name, None)
    os.environ |= plan.threads
    config = Config.model_validate(plan.config)
    stage = graph.build(config)[stage_id]
    try:
        force = stage_id in plan.forced
        with forcing.forced(frozen_config.FILE.stat().st_mtime_ns) if force else nullcontext():
            if not run(config, stage, force):
                return
        failure = {"message": stage.kind.refusal(config, stage), "lasting": True, "withheld": True}
    except UserError as error:
        lasting = not isinstance(error, Interrupted) and isinstance(error.__cause__, UserError)
        failure = {"message": str(error), "lasting": lasting}
    try:
        write_json(frozen_config.FAILURES / f"{stage_id}.json", failure)
    except OSError:
        terminal.say(f"error: {failure['message']}")
    sys.exit(1)
