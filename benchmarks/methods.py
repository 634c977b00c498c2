"""Times DPO, ORPO, distillation and whole GRPO steps against stock TRL, on the same rows, models, precision and cores.

Each TRL setting runs one step; the fastest then alternates with snaketune. Reference scores count on both sides.
A pair's rejected reply is the next row's. Distillation is compared with GKDTrainer on the rows' own replies.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

import workloads
from speed import figures

from snaketune.data.rows import read_rows
from snaketune.hub import pins
from snaketune.models import hardware
from snaketune.tokens.order import Schedule
from snaketune.tokens.store import TokenRows

HERE = Path(__file__).resolve().parent
BATCH = {"dpo": 8, "grpo": 16, "distill": 16, "orpo": 8}
TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
TRAIN: dict[str, dict[str, Any]] = {
    "dpo": {"learning_rate": 1e-6},
    "grpo": {"learning_rate": 1e-6, "num_generations": 8, "max_completion_length": 64},
    "distill": {"learning_rate": 2e-5, "lmbda": 0, "max_length": 4096},
    "orpo": {"learning_rate": 1e-6, "max_length": 4096},
}


def rows_for(method: str, work: str, data: Path, folder: Path) -> list[dict[str, Any]]:
    workloads.enter(folder, {"datasets": {work: workloads.datasets(data)[work]}})
    chats = [row["messages"] for row in read_rows(Path("results/datasets", work, "train.jsonl"))]
    if method == "grpo":
        return [{"prompt": chat[:-1]} for chat in chats]
    if method == "distill":
        return [{"messages": chat} for chat in chats]
    neighbours = zip(chats, chats[1:], strict=False)
    return [{"prompt": a[:-1], "chosen": a[-1:], "rejected": b[-1:]} for a, b in neighbours if a[-1] != b[-1]]


def compare(method: str, work: str, options: argparse.Namespace, folder: Path) -> None:
    rows = rows_for(method, work, options.data, folder)
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    train = TRAIN[method] | {"max_steps": options.steps, "per_device_train_batch_size": BATCH[method]}
    model = {"base": options.base, "method": method, "data": "rows", "train": train}
    model |= {"rewards": [f"{HERE / 'reward.py'}:arbitrary"]} if method == "grpo" else {}
    dataset = {"source": "rows.jsonl", "split": {"test": 0}, "deduplicate": False}
    models = {"m": model | {"teacher": "t"}, "t": {"base": options.teacher}} if method == "distill" else {"m": model}
    config = workloads.enter(folder, {"datasets": {"rows": dataset}, "models": models}).config
    teacher = {"teacher": str(pins.base_folder(options.teacher))} if method == "distill" else {}
    schedule = Schedule(TokenRows(Path("results/tokens/m"), "train"), config.models["m"], config.seed)
    assert len(schedule.rows) == len(rows)

    def run_trl(name: str, steps: int) -> tuple[float, float]:
        batch = int(name.partition("+")[0])
        settings = TRAIN[method] | {"bf16": "bf16" in str(hardware.detect()), "activation_checkpointing": False}
        settings |= {"per_device_train_batch_size": batch, "gradient_accumulation_steps": BATCH[method] // batch}
        own = {"dpo": {"precompute_ref_log_probs": "+" in name}, "grpo": {"shuffle_dataset": False}}
        settings |= own.get(method, {})
        chosen = [rows[row] for step in range(steps) for row in schedule.rows_of(step)]
        job = {"base": str(pins.base_folder(options.base)), "rows": chosen, "steps": steps, "settings": settings}
        Path("job.json").write_text(json.dumps(job | teacher | {"method": method}))
        return figures(Path("stock_trl.json"), workloads.peak_of(str(HERE / "stock_trl.py"), "job.json"))

    print(f"{method} on {work}, on {hardware.detect()}", flush=True)
    names = [name for name in options.trl if method == "dpo" or "+" not in name]
    trials = {name: run_trl(name, 1)[0] for name in names} if len(names) > 1 else {}
    for name, seconds in trials.items():
        print(f"  TRL in batches of {name}, the first step: {seconds:.1f} s", flush=True)
    best, ratios, result = min(names, key=lambda name: trials.get(name, 0)), [], Path("results/models/m/training.json")
    seconds = []
    for _ in range(options.repeats):
        ours, theirs = figures(result, workloads.run_stage("models/m", "--force")), run_trl(best, options.steps)
        ratios.append(theirs[0] / ours[0])
        seconds.append(ours[0])
        print("  snaketune {:.1f} s, {:.2f} GB; TRL {} {:.1f} s, {:.2f} GB".format(*ours, best, *theirs), flush=True)
    own, trl = json.loads(result.read_text()), json.loads(Path("stock_trl.json").read_text())
    counted = f" (TRL {trl['tokens']:,.0f})" if trl["tokens"] else ""
    counts = f"{own['tokens']:,} tokens{counted} / {own['tokens_computed']:,} computed"
    print(f"  median {statistics.median(ratios):.2f}x; {counts}", flush=True)
    if method in ("dpo", "grpo") and options.base == workloads.BASE and hardware.detect().device.type == "cpu":
        # Each token is computed forward once more: by the reference, or as it is generated.
        work_done = pins.base_folder(options.base), own["tokens_computed"], 8, statistics.median(seconds)
        print(" ", workloads.share_of_matmul_rate(*work_done, "bf16" in str(hardware.detect())), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda path: Path(path).resolve(), help="holds spider and gsm8k")
    parser.add_argument("--method", nargs="+", default=list(BATCH), choices=BATCH)
    parser.add_argument("--work", nargs="+", default=["spider", "gsm8k"])
    batches = "TRL's batch sizes; +ref computes DPO's reference scores beforehand"
    parser.add_argument("--trl", nargs="+", default=["1", "2", "4", "8", "1+ref", "2+ref"], help=batches)
    parser.add_argument("--base", default=workloads.BASE, help="a Hub name, or a folder's absolute path")
    parser.add_argument("--teacher", default=TEACHER, help="the same, for distill")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for method, work in ((method, work) for method in options.method for work in options.work):
        with tempfile.TemporaryDirectory() as folder:
            compare(method, work, options, Path(folder))


if __name__ == "__main__":
    main()
