"""Times snaketune against stock TRL on the same rows, model, precision and cores.

Each TRL setting runs one step; the fastest then alternates with snaketune. The seed is the one whose first steps are
most like a whole epoch's, in tokens and in how much they share.
"""

import argparse
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

import made_up
import numpy as np
import stock_trl
import workloads

from snaketune.compute import batching
from snaketune.hub import pins
from snaketune.models import hardware
from snaketune.models.resolved import ResolvedModel
from snaketune.tokens.order import Schedule
from snaketune.tokens.store import TokenRows
from snaketune.training import memory


def shape(batch: int, **others: Any) -> dict[str, Any]:
    return {"per_device_train_batch_size": batch, "gradient_accumulation_steps": 16 // batch, **others}


TUNED = {"activation_checkpointing": False}
TRL = {
    "1x16": shape(1, **TUNED),
    "2x8": shape(2, **TUNED),
    "4x4": shape(4, **TUNED),
    "16x1": shape(16, **TUNED),
    "padding-free": shape(4, padding_free=True, **TUNED),
    "packing": shape(1, packing=True, **TUNED),
    "defaults": shape(8),
}


def fair_seed(rows: TokenRows, model: Any, steps: int, size: int) -> tuple[int, float]:
    """The seed, and an epoch's tokens / tokens_computed."""

    def load(seed: int, count: int) -> np.ndarray:
        schedule = Schedule(rows, model, seed)
        batches = [schedule.sequences_of(step) for step in range(count or schedule.steps_per_epoch)]
        tokens = [sum(len(sequence.ids) for sequence in batch) for batch in batches]
        return np.mean([tokens, [sum(n for _, n in batching.passes(batch, True, size)) for batch in batches]], axis=1)

    epoch = load(0, 0)
    return min(range(60), key=lambda seed: np.abs(np.log(load(seed, steps) / epoch)).max()), epoch[0] / epoch[1]


def run_trl(name: str, schedule: Schedule, steps: int, base: str) -> tuple[float, float]:
    sequences = [sequence for step in range(steps) for sequence in schedule.sequences_of(step)]
    rows = stock_trl.labelled(sequences)
    longest = max(len(sequence.ids) for sequence in sequences)
    precision = {"bf16": "bf16" in str(hardware.detect()), "learning_rate": workloads.TRAIN["learning_rate"]}
    settings = TRL[name] | precision | {"max_length": max(512, longest) if name == "packing" else None}
    Path("job.json").write_text(json.dumps({"base": base, "rows": rows, "steps": steps, "settings": settings}))
    peak = workloads.peak_of(str(Path(__file__).resolve().with_name("stock_trl.py")), "job.json")
    return figures(Path("stock_trl.json"), peak)


def figures(result: Path, resident: int) -> tuple[float, float]:
    """Seconds, and peak GB: the GPU's if there is one."""
    found = json.loads(result.read_text())
    return found["train_seconds"], (found["peak_card_bytes"] or resident) / 1e9


def compare(work: str, options: argparse.Namespace, folder: Path) -> None:
    base = options.base
    if options.layout:
        made_up.save_layout(folder / "base", options.layout, base)
        base = str(folder / "base")
    train = workloads.TRAIN | {"max_steps": options.steps}
    config = {
        "datasets": {work: workloads.datasets(options.data)[work]},
        "models": {work: {"base": base, "data": work, "train": train, "group_size": options.group_size}},
    }
    plan, base = workloads.enter(folder, config), str(pins.base_folder(base))
    rows, model = TokenRows(Path("results/tokens", work), "train"), plan.config.models[work]
    estimate = memory.estimate(
        ResolvedModel.from_config(plan.config, work), Path(base), int(rows.lengths.max()), hardware.detect()
    )
    train["data_seed"], ratio = fair_seed(rows, model, options.steps, estimate.tokens_per_pass)
    schedule = Schedule(rows, workloads.enter(folder, config).config.models[work], 0)
    print(f"{work} on {hardware.detect()}: an epoch's tokens / tokens_computed is {ratio:.2f}", flush=True)
    candidates = [name for name in options.trl if name != "defaults"]
    trials = {
        name: run_trl(name, schedule, 1, base) for name in options.trl if len(candidates) > 1 or name == "defaults"
    }
    for name, (seconds, peak) in trials.items():
        print(f"  TRL {name}, the first step: {seconds:.1f} s, {peak:.2f} GB", flush=True)
    best = min(candidates, key=lambda name: trials.get(name, (0, 0)))
    ours, theirs, result = [], [], Path("results/models", work, "training.json")
    for _ in range(options.repeats):
        ours.append(figures(result, workloads.run_stage(f"models/{work}", "--force")))
        theirs.append(run_trl(best, schedule, options.steps, base))
        print(
            "  snaketune {:.1f} s, {:.2f} GB; TRL {} {:.1f} s, {:.2f} GB".format(*ours[-1], best, *theirs[-1]),
            flush=True,
        )
    counts = json.loads(result.read_text())
    speedup = statistics.median(trl[0] / own[0] for own, trl in zip(ours, theirs, strict=True))
    print(f"  median {speedup:.2f}x; {counts['tokens']:,} tokens / {counts['tokens_computed']:,} computed", flush=True)
    if options.base == workloads.BASE and not options.layout and (device := hardware.detect()).device.type == "cpu":
        seconds, bf16 = statistics.median(own[0] for own in ours), "bf16" in str(device)
        print(" ", workloads.share_of_matmul_rate(Path(base), counts["tokens_computed"], 6, seconds, bf16), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda path: Path(path).resolve(), help="holds spider, tau_airline and gsm8k")
    parser.add_argument("--work", nargs="+", default=["spider", "agent", "gsm8k"])
    parser.add_argument("--trl", nargs="+", default=list(TRL), choices=TRL)
    parser.add_argument("--base", default=workloads.BASE, help="a Hub name, or a folder's absolute path")
    parser.add_argument("--layout", choices=made_up.LAYOUTS, help="random weights, with the base's tokenizer")
    parser.add_argument("--group-size", type=int, help="default: snaketune's own")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    for work in options.work:
        with tempfile.TemporaryDirectory() as folder:
            compare(work, options, Path(folder))


if __name__ == "__main__":
    main()
