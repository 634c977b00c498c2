"""How busy ranks are, by their tokens: on Spider and on unshared rows, for steps of several sizes. Nothing trains."""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import workloads

from snaketune.terminal import table
from snaketune.tokens import tree
from snaketune.tokens.order import Schedule
from snaketune.tokens.store import TokenRows
from snaketune.training.passes import Cutter

STEPS = 10


def line(work: str, schedule: Schedule, ranks: int, size: int) -> list[str]:
    steps = map(schedule.sequences_of, range(min(STEPS, schedule.steps_per_epoch - 1)))
    busy, speed_ups, seconds = [], [], []
    for cutter in (Cutter([[each] for each in step], True, tree.USUAL) for step in steps):
        began = time.perf_counter()
        tokens = cutter.among(ranks, size)[1]
        seconds.append(time.perf_counter() - began)
        busy.append(cutter.busy(ranks, size))
        speed_ups.append(cutter.among(1, size)[1] / tokens * ranks * busy[-1])
    figures = f"{statistics.mean(busy):.1%}", f"{statistics.mean(speed_ups):.1f}", f"{1000 * min(seconds):.0f}"
    return [work, str(schedule.rows_per_step), *figures]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda path: Path(path).resolve(), help="holds spider and gsm8k")
    parser.add_argument("--rows", nargs="+", type=int, default=[16, 64, 128, 256])
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--tokens-per-pass", type=int, default=16384)
    options, datasets = parser.parse_args(), ("spider", "gsm8k")
    lines = [["Work", "Rows a step", "Busy", "Times one rank's speed", "ms to plan"]]
    with tempfile.TemporaryDirectory() as folder:
        models = {
            f"{work}-{rows}": {"base": workloads.BASE, "data": work, "train": {"per_device_train_batch_size": rows}}
            for work in datasets
            for rows in options.rows
        }
        sources = {work: workloads.datasets(options.data)[work] for work in datasets}
        config = workloads.enter(Path(folder), {"datasets": sources, "models": models}).config
        for name, model in config.models.items():
            schedule = Schedule(TokenRows(Path("results", config.tokens_of(name)), "train"), model, config.seed)
            lines.append(line(models[name]["data"], schedule, options.ranks, options.tokens_per_pass))
    print(table(lines))


if __name__ == "__main__":
    main()
