"""Held-out loss after 24 steps of 16 rows, for groups of related rows against plain shuffles, three seeds each.

It keeps its workspace, so a second call trains only what is new.
"""

import argparse
import json
import random
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import workloads

STEPS, TEST_ROWS, SEEDS = 24, 200, (1, 2, 3)
FIRST_MESSAGES, CHARACTERS = 17, 24


def dataset(work: str, data: Path, folder: Path) -> dict[str, Any]:
    settings = workloads.datasets(data)[work]
    if work == "spider":
        lines = Path(settings["source"]["test"]).read_text().splitlines(keepends=True)
        (folder / "dev.jsonl").write_text("".join(random.Random(0).sample(lines, TEST_ROWS)))
        return settings | {"source": settings["source"] | {"test": "dev.jsonl"}}
    runs = json.loads(Path(settings["source"]).read_text())
    short = [{"task_id": run["task_id"], "traj": run["traj"][:FIRST_MESSAGES]} for run in runs]
    (folder / "runs.json").write_text(json.dumps(short))
    return settings | {"source": "runs.json", "options": {"max_characters": CHARACTERS}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    parser.add_argument("workspace", type=lambda path: Path(path).resolve())
    parser.add_argument("--work", choices=("spider", "agent"), default="spider")
    parser.add_argument("--groups", type=int, nargs="+", default=[4, 1], help="1 is a plain shuffle")
    parser.add_argument("--cpus", type=int, help="for each run")
    parser.add_argument("--side-by-side", type=int, default=1)
    options = parser.parse_args()

    def run(size: int, seed: int) -> None:
        train = workloads.TRAIN | {"max_steps": STEPS, "seed": seed, "eval_strategy": "steps", "eval_steps": STEPS}
        model = {"base": workloads.BASE, "data": "d", "train": train, "group_size": size}
        folder = options.workspace / f"{options.work}-{size}-{seed}"
        (folder / "config").mkdir(parents=True, exist_ok=True)
        config = {
            "datasets": {"d": dataset(options.work, options.data, folder)},
            "models": {"m": model | {"resources": {"cpus": options.cpus}}},
        }
        (folder / "config/config.yaml").write_text(json.dumps(config))
        workloads.peak_of("-m", "snaketune", "show", "m", folder=folder)
        workloads.peak_of("-m", "snaketune", "run", "models/m", folder=folder)

    with ThreadPoolExecutor(options.side_by_side) as pool:
        list(pool.map(lambda pair: run(*pair), [(size, seed) for seed in SEEDS for size in options.groups]))
    for size in options.groups:
        files = [options.workspace / f"{options.work}-{size}-{seed}/results/models/m/training.json" for seed in SEEDS]
        runs = [json.loads(file.read_text()) for file in files]
        losses = [each["test_loss"][-1]["loss"] for each in runs]
        ratio = sum(each["tokens"] for each in runs) / sum(each["tokens_computed"] for each in runs)
        listed = ", ".join(f"{loss:.4f}" for loss in losses)
        print(
            f"{options.work}, groups of {size}: {listed}; mean {statistics.mean(losses):.4f}; {ratio:.2f}x fewer tokens"
        )


if __name__ == "__main__":
    main()
