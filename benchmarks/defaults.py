"""A sweep of five learning rates, whose middle one is the chosen rate, and `auto`. Snakemake runs each task."""

import argparse
import csv
import json
import random
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import workloads
from learning import LARGER

from snaketune.models.resolved import ResolvedModel
from snaketune.training import defaults

Json = dict[str, Any]
Splits = dict[str, list[Json]]


def read_lines(file: Path) -> list[Json]:
    return [json.loads(line) for line in file.read_text().splitlines()]


def shuffled(rows: list[Json]) -> list[Json]:
    return random.Random(0).sample(rows, len(rows))


def banking77(data: Path) -> Splits:
    """Ten rows of each label to train on."""
    rows = {}
    for split in ("train", "test"):
        with (data / f"banking77/{split}.csv").open(newline="") as file:
            rows[split] = shuffled([{"prompt": r["text"], "completion": r["category"]} for r in csv.DictReader(file)])
    by_label: dict[str, list[Json]] = {}
    for row in rows["train"]:
        by_label.setdefault(row["completion"], []).append(row)
    return {
        "train": [row for own in by_label.values() for row in own[:10]],
        "validation": [row for own in by_label.values() for row in own[10:12]],
        "test": rows["test"][:500],
    }


def snips(data: Path, sizes: tuple[int, ...] = (160, 40, 700)) -> Splits:
    return {
        split: [
            {"prompt": row["text"], "completion": row["target"]}
            for row in shuffled(read_lines(data / f"snips/{split}.jsonl"))[:size]
        ]
        for split, size in zip(("train", "validation", "test"), sizes, strict=True)
    }


def glaive(data: Path) -> Splits:
    """The distinct conversations that have a call."""
    distinct = {json.dumps(row): row for row in json.loads((data / "glaive/conversations.json").read_text())}
    rows = shuffled([row for text, row in distinct.items() if '"function_call"' in text])
    return {"train": rows[:24], "validation": rows[24:32], "test": rows[32:72], "more": rows[72:]}


class Task(NamedTuple):
    rows: Callable[[Path], Splits]
    model: Json
    metrics: list[str]
    new_tokens: int


LORA = {"base": workloads.BASE, "lora": {"r": 16}}
JSON = ["json_match", "field_f1"]
TASKS = {
    "banking77": Task(banking77, LORA, ["exact_match"], 16),
    "snips": Task(snips, {"base": workloads.BASE}, JSON, 80),
    "glaive": Task(glaive, LORA, ["tool_call_match"], 64),
    "snips-360m": Task(partial(snips, sizes=(64, 16, 700)), LORA | {"base": LARGER}, JSON, 80),
}


def config_of(task: Task, data: Path) -> Json:
    splits = task.rows(data)
    for split, rows in splits.items():
        Path(f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    model = task.model | {"data": "rows"}
    datasets: Json = {"rows": {"source": {split: f"{split}.jsonl" for split in splits if split != "more"}}}
    test = {"data": "rows", "metrics": task.metrics, "max_new_tokens": task.new_tokens}
    evals = {"validation": {"data": "rows", "split": "validation"}, "test": test}
    if "more" in splits:  # further test rows, kept apart so that they change no training row
        datasets["more"], evals["more"] = {"source": "more.jsonl", "split": {"test": 1}}, test | {"data": "more"}
    plan = workloads.enter(Path.cwd(), {"datasets": datasets, "models": {"sweep": model}})
    chosen = defaults.learning_rate(ResolvedModel.from_config(plan.config, "sweep"))
    rates = [chosen * factor for factor in (0.25, 0.5, 1, 2, 4)]
    return {
        "datasets": datasets,
        "models": {
            "auto": model | {"train": {"learning_rate": "auto"}},
            "sweep": model | {"matrix": {"train.learning_rate": rates}},
        },
        "evals": evals,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda path: Path(path).resolve(), help="holds the public datasets")
    parser.add_argument("folder", type=lambda path: Path(path).resolve(), help="gets a workspace for each task")
    parser.add_argument("--task", nargs="+", default=list(TASKS), choices=TASKS)
    options = parser.parse_args()
    for name in options.task:
        workloads.enter(options.folder / name, {})
        workloads.run(config_of(TASKS[name], options.data))


if __name__ == "__main__":
    main()
