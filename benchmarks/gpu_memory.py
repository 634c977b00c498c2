"""A simulation of two steps' peak memory on a GPU, beside the estimate without its allowance for the runtime.

Needs the folder of `simulated_card` on PYTHONPATH. CARD chooses the GPU.
"""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests" / "support"))
import dry_gpu  # isort: skip  # noqa: F401

import argparse
import json
import random
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import gpu_steps
import made_up
import torch
import workloads
from transformers import TrainerCallback

LORA = {"lora": gpu_steps.LORA}


class Case(NamedTuple):
    shape: str
    rows: int
    prompt: int
    reply: int
    one_prompt: bool = False
    settings: dict[str, Any] = {}


CASES = {
    "full": Case("1.7B", 16, 508, 508),
    "replies": Case("1.7B", 64, 4093, 128, one_prompt=True, settings=LORA),
    "small-gpu": Case("1.7B", 16, 1022, 1022, settings=LORA),
    "8B-lora": Case("8B", 16, 1022, 1022, settings=LORA),
    "8B-qlora": Case("8B", 16, 1022, 1022, settings=LORA | {"quantize": "nf4"}),
    "short": Case("1.7B", 16, 60, 40),
    "padded": Case("1.7B", 4, 508, 508, settings={"share_prefixes": False}),
}


def rows(case: Case, draw: random.Random) -> Iterator[made_up.Turns]:
    prompt = made_up.text(draw, case.prompt)
    while True:
        asked = prompt if case.one_prompt else made_up.text(draw, case.prompt)
        yield [("user", asked), ("assistant", made_up.text(draw, case.reply))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    case = CASES[parser.parse_args().case]
    with tempfile.TemporaryDirectory() as folder:
        made_up.save_base(Path(folder, "base"), case.shape, hollow=True)
        made_up.save_rows(Path(folder, "rows.jsonl"), partial(rows, case), 2 * case.rows)
        train = {"per_device_train_batch_size": case.rows, "max_steps": 2, "max_length": 8192}
        datasets = {"rows": {"source": "rows.jsonl", "split": {"test": 0}}}
        models = {"m": {"base": "base", "data": "rows", "train": train} | case.settings}
        workloads.enter(Path(folder), {"datasets": datasets, "models": models})
        found = gpu_steps.ours("m", TrainerCallback())
    print(json.dumps({"peak_bytes": torch.cuda.max_memory_allocated()} | found))


if __name__ == "__main__":
    main()
