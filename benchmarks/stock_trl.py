"""Stock TRL on given rows: `stock_trl.py JOB.json` writes the seconds inside optimizer steps to RESULT."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import trl
from datasets import Dataset
from transformers import TrainerCallback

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
    method, clock = job.get("method", "sft").upper(), Clock()

    class Trainer(getattr(trl, f"{method}Trainer")):
        def _send_telemetry(self) -> None:
            pass

        def _precompute_ref_logps(self, *arguments: Any) -> Any:
            clock.on_step_begin()
            scored = super()._precompute_ref_logps(*arguments)
            clock.on_step_end()
            return scored

    fixed = {"save_strategy": "no", "train_sampling_strategy": "sequential", "num_train_epochs": 1}
    settings = getattr(trl, f"{method}Config")("trl", use_cpu=not torch.cuda.is_available(), **fixed, **job["settings"])
    others = {}
    if method == "GRPO":
        from reward import arbitrary

        others["reward_funcs"] = arbitrary
    rows = Dataset.from_list(job["rows"])
    trainer = Trainer(job["base"], args=settings, train_dataset=rows, callbacks=[clock], **others)
    if job["settings"].get("packing"):  # the same rows in the same number of optimizer steps
        settings.gradient_accumulation_steps = -(-len(trainer.train_dataset) // job["steps"])
    trainer.train()
    assert trainer.state.global_step == job["steps"], trainer.state.global_step
    card = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else None
    tokens = trainer.state.log_history[-1].get("num_tokens")
    RESULT.write_text(json.dumps({"train_seconds": clock.seconds, "peak_card_bytes": card, "tokens": tokens}))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
