"""A simulation of a step on an H100: its operators, its waits and their seconds on the GPU's roofline, beside TRL's.

The roofline counts bytes moved and products' operations, with 2 microseconds at least for an operator. It knows nothing
of attention's operations. A step also takes no less than its host: `host_time.py` for each pass, and a launch for each
operator. Needs the folder of `simulated_card` on PYTHONPATH.
"""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "support"))
from dry_gpu import device  # isort: skip

import argparse
import contextlib
import gc
import json
import statistics
import subprocess
import tempfile
from collections import Counter
from typing import Any

import gpu_steps
import torch
import trl.trainer.utils
from simulation import BYTES_A_SECOND
from transformers import TrainerCallback

from snaketune.compute import compiled_regions
from snaketune.terminal import table

LAYERS, LAUNCH = 28, 0.004
"""A launch's milliseconds are assumed, not measured."""
SAVED: Counter[str] = Counter()
"""By compiled regions, if each is one kernel that reads its inputs once and writes its results once."""


def totals() -> Counter[str]:
    attention = sum(count for name, count in device.COUNTS.items() if "attention" in name and "backward" not in name)
    launched = sum(count for name, count in device.COUNTS.items() if "empty" not in name)
    found = {"operators": launched, "waits": device.SYNCS.total(), "attention": attention}
    return Counter(found | {"seconds": sum(device.SPENT.values())} | SAVED)


class Meter(TrainerCallback):
    """Leaves out the first step, which makes the optimizer's state."""

    def __init__(self) -> None:
        self.sums: Counter[str] = Counter()

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.before = totals()

    def on_step_end(self, arguments: Any, state: Any, *_: Any, **__: Any) -> None:
        if state.global_step > 1:
            self.sums += totals() - self.before


def _counted(region: compiled_regions.Region, *arguments: Any) -> Any:
    before, results = totals(), region.plain(*arguments)
    spent, moved = totals() - before, sum(each.nbytes for each in (*arguments, *results) if torch.is_tensor(each))
    SAVED.update(fewer=spent["operators"] - 1, sooner=spent["seconds"] - max(moved / BYTES_A_SECOND, 2e-6))
    return results


def line(name: str, side: str, sums: Counter[str], steps: float, peak: int, host: dict[str, float]) -> list[str]:
    operators, seconds = sums["operators"] / steps, sums["seconds"] / steps
    counts = [operators, sums["attention"] / steps, sums["waits"] / steps, 1000 * seconds]
    fused = [operators - sums["fewer"] / steps, 1000 * (seconds - sums["sooner"] / steps)]
    ways = ("transformers",) * 2 if side.startswith("TRL") else ("tree, fused", "tree, compiled")
    for figures, way in zip((counts, fused), ways, strict=True):
        on_host = counts[1] / LAYERS * host[way] + LAUNCH * figures[0]
        figures += [on_host, max(on_host, figures[-1])]
    return [name, side, *(f"{each:,.0f}" for each in counts + fused), f"{peak / 1e9:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", nargs="+", default=list(gpu_steps.RUNS), choices=gpu_steps.RUNS)
    parser.add_argument("--trl", nargs="*", default=list(gpu_steps.TRL), choices=gpu_steps.TRL)
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--host", type=Path, help="what `host_time.py --json` printed; by default it is run")
    options = parser.parse_args()
    compiled_regions.Region.__call__ = _counted  # type: ignore[method-assign, assignment]
    trl.trainer.utils._use_triton = lambda _: True  # as on a GPU, its output layer runs at trained tokens only
    times = ["GPU ms", "Host ms", "Step ms"]
    lines = [["Work", "Side", "Operators", "Attention", "Waits", *times, "Fused: operators", *times, "Peak GB"]]
    timing = [sys.executable, str(Path(__file__).with_name("host_time.py")), "--json"]
    hosts = json.loads(options.host.read_text() if options.host else subprocess.check_output(timing))
    sizes: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        gpu_steps.enter(Path(folder), "1.7B", options.steps, hollow=True)
        for name, label, trial in (*gpu_steps.trials("snaketune"), *gpu_steps.trials("trl")):
            if name in options.work and label in ("defaults", *options.trl):
                gc.collect()
                torch.cuda.reset_peak_memory_stats()
                found = trial(meter := Meter())
                side = f"snaketune, token ratio {found['token_ratio']:.2f}" if label == "defaults" else f"TRL {label}"
                # Packing makes steps of another size, so all are counted in snaketune's.
                size = sizes.setdefault(name, statistics.mean(found["tokens"][1:]))
                steps = sum(found["tokens"][1:]) / size
                lines.append(
                    line(
                        name,
                        side,
                        meter.sums,
                        steps,
                        torch.cuda.max_memory_allocated(),
                        hosts["LoRA" if name == "lora" else "full"],
                    )
                )
    print(table([lines[0], *sorted(lines[1:], key=lambda each: options.work.index(each[0]))]))


if __name__ == "__main__":
    main()
