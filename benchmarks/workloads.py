"""The benchmarks' datasets, and a scratch workspace to run them in."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from snaketune import workflow
from snaketune.build.plan import Plan
from snaketune.workflow import early_stages

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAIN = {"learning_rate": 2e-4, "per_device_train_batch_size": 16}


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
