"""Stock TRL on given rows: `stock_trl.py JOB.json` writes the seconds inside optimizer steps to RESULT."""

import importlib
import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

from snaketune.config import methods

RESULT = Path("stock_trl.json")


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.steps: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.began = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.steps.append(time.perf_counter() - self.began)


def labelled(sequences: Sequence[Any]) -> list[dict[str, list[int]]]:
    return [
        {"input_ids": s.ids.tolist(), "labels": np.where(s.trained, s.ids.astype(int), -100).tolist()}
        for s in sequences
    ]


def train(job: dict[str, Any], clock: Any) -> Any:
    """`base` is a folder or a model."""
    module, _, settings_name = methods.find(job.get("method", "sft")).settings_class.rpartition(".")
    library, name = importlib.import_module(module), settings_name.removesuffix("Config")

    class Trainer(getattr(library, f"{name}Trainer")):
        def _send_telemetry(self) -> None:
            pass

        def _precompute_ref_logps(self, *arguments: Any) -> Any:
            clock.on_step_begin()
            scored = super()._precompute_ref_logps(*arguments)
            clock.on_step_end()
            return scored

    fixed = {"save_strategy": "no", "train_sampling_strategy": "sequential", "num_train_epochs": 1}
    settings = getattr(library, f"{name}Config")(
        "trl", use_cpu=not torch.cuda.is_available(), **fixed, **job["settings"]
    )
    others: dict[str, Any] = {"peft_config": peft.LoraConfig(**job["lora"])} if job.get("lora") else {}
    others |= {"processing_class": job["processor"]} if "processor" in job else {}
    if name == "GKD":  # held as snaketune holds it
        dtype = torch.bfloat16 if settings.bf16 else torch.float32
        others["teacher_model"] = AutoModelForCausalLM.from_pretrained(job["teacher"], dtype=dtype)
        others["processing_class"] = AutoTokenizer.from_pretrained(job["base"])
    if name == "GRPO":
        from reward import arbitrary

        others["reward_funcs"] = arbitrary
    if job.get("tools"):
        from sql_tools import SqlTools

        others["environment_factory"] = SqlTools
    rows = Dataset.from_list(job["rows"])
    if name == "ORPO":  # it would take the precision of the files
        settings.model_init_kwargs = {"dtype": torch.float32, "device_map": None}
    trainer = Trainer(job["base"], args=settings, train_dataset=rows, callbacks=[clock], **others)
    if packing := job["settings"].get("packing"):  # the same rows in as many optimizer steps, or in fewer
        settings.gradient_accumulation_steps = -(-len(trainer.train_dataset) // job["steps"])
    trainer.train()
    assert packing or trainer.state.global_step == job["steps"], trainer.state.global_step
    return trainer


def tokens_by_step(trainer: Any) -> list[int]:
    lengths = [len(ids) for ids in trainer.train_dataset["input_ids"]]
    rows = trainer.args.per_device_train_batch_size * trainer.args.gradient_accumulation_steps
    return [sum(lengths[first : first + rows]) for first in range(0, len(lengths), rows)]


def main(job: dict[str, Any]) -> None:
    trainer = train(job, clock := Clock())
    gpu = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else None
    tokens = trainer.state.log_history[-1].get("num_tokens")
    found = {"train_seconds": sum(clock.steps), "peak_card_bytes": gpu, "tokens": tokens}
    logged = {key: value for entry in trainer.state.log_history for key, value in entry.items()}
    found |= {"calls": logged.get("tools/call_frequency"), "reply_tokens": logged.get("completions/mean_length")}
    RESULT.write_text(json.dumps(found))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
