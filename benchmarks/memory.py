"""The memory estimate beside the measured peak of three steps on Spider, for full fine-tuning, LoRA and QLoRA."""

import argparse
import json
import tempfile
from pathlib import Path

import workloads

from snaketune.hub import pins
from snaketune.models import hardware
from snaketune.models.resolved import ResolvedModel
from snaketune.tokens.store import TokenRows
from snaketune.training import memory

MODES = {"full": {}, "lora": {"lora": {"r": 16}}, "qlora": {"lora": {"r": 16}, "quantize": "nf4"}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    parser.add_argument("--base", default=workloads.BASE)
    options = parser.parse_args()
    model = {"base": options.base, "data": "d", "train": workloads.TRAIN | {"max_steps": 3}}
    config = {
        "datasets": {"d": workloads.datasets(options.data)["spider"]},
        "models": {n: model | m for n, m in MODES.items()},
    }
    with tempfile.TemporaryDirectory() as folder:
        plan = workloads.enter(Path(folder), config)
        for name in MODES:
            longest = int(TokenRows(Path("results/tokens", name), "train").lengths.max())
            estimate = memory.estimate(
                ResolvedModel.from_config(plan.config, name), pins.base_folder(options.base), longest, hardware.detect()
            )
            resident = workloads.run_stage(f"models/{name}")
            peak = json.loads(Path("results/models", name, "training.json").read_text())["peak_card_bytes"] or resident
            print(f"{name}: measured {peak / 1e9:.2f} GB, {estimate.total / peak - 1:+.0%} for {estimate}", flush=True)


if __name__ == "__main__":
    main()
