"""The benchmarks' datasets, and a scratch workspace to run them in."""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from snaketune import workflow
from snaketune.build.plan import Plan
from snaketune.workflow import early_stages

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAIN = {"learning_rate": 2e-4, "warmup_steps": 0, "per_device_train_batch_size": 16}


def datasets(data: Path) -> dict[str, dict[str, Any]]:
    agent = {
        "source": str(data / "tau_airline/runs.json"),
        "columns": {"messages": "traj"},
        "builder": "next_action",
        "split": {"test": 0.2, "group_by": "task_id", "seed": 42},
    }
    return {
        "spider": {
            "source": {"train": str(data / "spider/train.jsonl"), "test": str(data / "spider/dev.jsonl")},
            "builder": "text2sql",
            "options": {"databases": str(data / "spider/database")},
        },
        "agent": agent | {"options": {"max_characters": 400}},
        "gsm8k": {
            "source": str(data / "gsm8k/train.jsonl"),
            "columns": {"prompt": "question", "completion": "answer"},
            "split": {"test": 0},
        },
    }


def share_of_matmul_rate(base: Path, tokens: int, for_each_weight: int, seconds: float, bf16: bool) -> str:
    """Compare the products of a model's layers with the best rate that this machine gives one large product.

    The output layer and attention are not counted. A weight takes 2 operations a token forward, and 4 backward.
    """
    import torch

    from snaketune.upstream import torch_cpu

    config = json.loads((base / "config.json").read_text())
    width, grouping = config["hidden_size"], config["num_key_value_heads"] / config["num_attention_heads"]
    weights = config["num_hidden_layers"] * width * (width * (2 + 2 * grouping) + 3 * config["intermediate_size"])
    square, times = torch.ones(2048, 2048, dtype=torch.bfloat16 if bf16 else torch.float32), []
    for _ in range(10):
        began = time.perf_counter()
        torch_cpu.onednn_linear(square, square, None)
        times.append(time.perf_counter() - began)
    ours, best = for_each_weight * weights * tokens / seconds, 2 * 2048**3 / statistics.median(times)
    return f"{ours / 1e9:.0f} GFLOP/s, {ours / best:.0%} of this machine's {best / 1e9:.0f}"


def enter(folder: Path, config: dict[str, Any]) -> Plan:
    """Makes the folder the working directory, with this config, and its datasets and tokens built."""
    (folder / "config").mkdir(parents=True, exist_ok=True)
    os.chdir(folder)
    Path("config/config.yaml").write_text(json.dumps(config))
    plan = workflow.plan()
    plan, errors = early_stages.build(
        [], plan, [stage for stage in plan.stages if stage.startswith(("tokens/", "datasets/"))]
    )
    if errors:
        sys.exit(str(errors))
    return plan


def run(config: dict[str, Any], must_pass: bool = True) -> None:
    """Builds this config with Snakemake, in the workspace that was entered."""
    Path("config/config.yaml").write_text(json.dumps(config, indent=2))
    command = ["-m", "snakemake", "--snakefile", workflow.snakefile(), "--cores", "1", "--resources", "gpu=1"]
    subprocess.run([sys.executable, *command], check=must_pass)


def peak_of(*arguments: str, folder: Path = Path()) -> int:
    """Runs Python with these arguments, and returns its peak resident memory in bytes."""
    with (folder / "output.log").open("a") as log:
        process = subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=log, stderr=log)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{' '.join(arguments)} failed:\n{(folder / 'output.log').read_text()[-2000:]}")
    return usage.ru_maxrss * 1024


def run_stage(stage: str, *options: str) -> int:
    return peak_of("-m", "snaketune", "run", *options, stage)
