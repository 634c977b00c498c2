"""Stock TRL on given token rows: `stock_trl.py JOB.json` writes the seconds inside optimizer steps to RESULT."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer

RESULT = Path("stock_trl.json")


class Clock(TrainerCallback):
    seconds = 0.0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.began = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.seconds += time.perf_counter() - self.began


def main(job: dict[str, Any]) -> None:
    SFTTrainer._send_telemetry = lambda _: None
    fixed = {"save_strategy": "no", "train_sampling_strategy": "sequential", "num_train_epochs": 1}
    settings = SFTConfig("trl", use_cpu=not torch.cuda.is_available(), **fixed, **job["settings"])
    clock = Clock()
    trainer = SFTTrainer(job["base"], settings, train_dataset=Dataset.from_list(job["rows"]), callbacks=[clock])
    if settings.packing:  # the same rows in the same number of optimizer steps
        settings.gradient_accumulation_steps = -(-len(trainer.train_dataset) // job["steps"])
    trainer.train()
    card = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else None
    RESULT.write_text(json.dumps({"train_seconds": clock.seconds, "peak_card_bytes": card}))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
