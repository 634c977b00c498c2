"""One side's training steps on the made-up rows, in the workspace that `enter` makes: `gpu_steps.py SIDE`.

steps-SIDE.json gets each result as it comes, so a side that is stopped keeps what it has.
"""

import sys

if sys.argv[1:] == ["unsloth"]:
    import unsloth  # it must patch the other libraries before they are imported

import csv
import gc
import json
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import images
import made_up
import stock_trl
import torch
import workloads
from speed import shape

from snaketune import workflow
from snaketune.compute import fast_paths
from snaketune.errors import first_line
from snaketune.models import hardware
from snaketune.models.resolved import ResolvedModel
from snaketune.samples import shapes
from snaketune.tokens.order import Schedule
from snaketune.tokens.store import TokenRows
from snaketune.training import memory, run

LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}
RUNS = {"unshared": ("unshared", None), "spider": ("spider", None), "agent": ("agent", None), "lora": ("spider", LORA)}
TRL = {
    "16x1": shape(16),
    "4x4": shape(4),
    "1x16": shape(1),
    "padding-free": shape(16, padding_free=True),
    "packing": shape(1, packing=True),
}


IMAGES = "images"
"""Three questions about each drawn image, with the encoder frozen. Each step's images are new, and so are encoded."""


def enter(folder: Path, size: str, steps: int, hollow: bool = False) -> None:
    made_up.save_base(folder / "base", size, hollow)
    for name, work in made_up.WORK.items():
        made_up.save_rows(folder / f"{name}.jsonl", work, 16 * steps)
    datasets = {name: {"source": f"{name}.jsonl", "split": {"test": 0}} for name in made_up.WORK}
    common = {"base": "base", "train": {"per_device_train_batch_size": 16, "max_steps": steps, "max_length": 8192}}
    models = {name: common | {"data": data} | ({"lora": lora} if lora else {}) for name, (data, lora) in RUNS.items()}
    if not hollow:
        made_up.save_image_base(folder / "image-base", size)
        shapes.write(folder / "shapes", -(-16 * steps // 3), 384)
        datasets[IMAGES] = {"source": "shapes/questions.csv", "columns": images.COLUMNS, "split": {"test": 0}}
        models[IMAGES] = common | {"base": "image-base", "data": IMAGES, "group_size": 3}
    workloads.enter(folder, {"datasets": datasets, "models": models})


def scheduled(name: str) -> tuple[Any, Schedule]:
    config = workflow.plan().config
    rows = TokenRows(Path("results", config.tokens_of(name)), "train")
    return config, Schedule(rows, config.models[name], config.seed_of(name))


def ours(name: str, clock: Any) -> dict[str, Any]:
    config, schedule = scheduled(name)
    model = ResolvedModel.from_config(config, name)
    estimates = [memory.estimate_run(model, schedule.rows, hardware.detect())]
    with tempfile.TemporaryDirectory() as work:
        loop = run.prepared(model, schedule, estimates, Path(work), None)
        loop.callbacks.add_callback(clock)
        loop.train()
    return {
        "tokens": _tokens(schedule),
        "token_ratio": loop.run.history.tokens / loop.run.history.tokens_computed,
        "estimated_bytes": estimates[-1].total - memory.RUNTIME,
        "estimate": f"{estimates[-1]}, in passes of {loop.run.pass_size}",
        "checkpointing": estimates[-1].checkpointing,
        "out_of_memory": loop.run.history.out_of_memory,
        "fast_paths": fast_paths.report(),
    }


def stock(name: str, settings: dict[str, Any], clock: Any, base: Callable[[], Any] | None = None) -> dict[str, Any]:
    """With weights in snaketune's precisions: fp32 where they train, and half precision under an adapter."""
    (config, schedule), half = scheduled(name), hardware.detect().dtype
    rows = stock_trl.labelled([each for step in range(schedule.steps) for each in schedule.sequences_of(step)])
    lora, longest = config.models[name].lora, max(len(row["input_ids"]) for row in rows)
    fixed = {"bf16": half == torch.bfloat16, "fp16": half == torch.float16, "activation_checkpointing": False}
    settings = fixed | settings | {"max_length": max(4096, longest) if settings.get("packing") else None}
    if base is None:
        loading = {"dtype": half if lora else torch.float32} | settings.get("model_init_kwargs", {})
        settings["model_init_kwargs"] = loading
    job = {"base": base() if base else "base", "rows": rows, "steps": schedule.steps, "settings": settings}
    return {"tokens": stock_trl.tokens_by_step(stock_trl.train(job | {"lora": None if base else lora}, clock))}


def stock_on_images(settings: dict[str, Any], clock: Any) -> dict[str, Any]:
    schedule = scheduled(IMAGES)[1]
    with Path("shapes/questions.csv").open() as table:
        rows = [row | {"image": f"shapes/{row['image']}"} for row in csv.DictReader(table)]
    chosen = [rows[row] for step in range(schedule.steps) for row in schedule.rows_of(step)]
    images.stock("image-base", Path("image-base"), chosen, settings | {"max_length": None}, clock)
    return {"tokens": _tokens(schedule)}


def _tokens(schedule: Schedule) -> list[int]:
    return [sum(len(each.ids) for each in schedule.sequences_of(step)) for step in range(schedule.steps)]


def trl_settings() -> dict[str, dict[str, Any]]:
    """With the kernels that are installed."""
    flash = {"model_init_kwargs": {"attn_implementation": "flash_attention_2"}} if find_spec("flash_attn") else {}
    found = TRL | ({"padding-free, flash": TRL["padding-free"] | flash} if flash else {})
    if find_spec("liger_kernel"):
        found |= {f"{name}, Liger": settings | {"use_liger_kernel": True} for name, settings in found.items()}
    return found


def _unsloth_model(lora: dict[str, Any] | None) -> Any:
    options = {"max_seq_length": 8192, "load_in_4bit": False, "full_finetuning": not lora}
    model, _ = unsloth.FastLanguageModel.from_pretrained("base", use_gradient_checkpointing=False, **options)
    if lora:
        rank = {"r": lora["r"], "lora_alpha": lora["lora_alpha"], "use_gradient_checkpointing": False}
        model = unsloth.FastLanguageModel.get_peft_model(model, **rank)
    return model


def trials(side: str) -> Iterator[tuple[str, str, Callable[..., dict[str, Any]]]]:
    for name, (_, lora) in RUNS.items():
        if side == "snaketune":
            yield name, "defaults", partial(ours, name)
        elif side == "unsloth":
            yield name, "4x4", partial(stock, name, TRL["4x4"], base=partial(_unsloth_model, lora))
        else:
            yield from ((name, label, partial(stock, name, each)) for label, each in trl_settings().items())
    if side == "snaketune":
        yield IMAGES, "defaults", partial(ours, IMAGES)
    elif side == "trl":
        yield from ((IMAGES, label, partial(stock_on_images, TRL[label])) for label in ("16x1", "4x4"))


def main(side: str) -> None:
    results: dict[str, dict[str, Any]] = {}
    for name, label, trial in trials(side):
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        try:
            found = trial(clock := stock_trl.Clock())
            found |= {"seconds": clock.steps, "peak_bytes": torch.cuda.max_memory_allocated()}
        except Exception as error:  # TRL's larger batches may not fit
            found = {"error": f"{type(error).__name__}: {first_line(error)[:300]}"}
        results.setdefault(name, {})[label] = found
        Path(f"steps-{side}.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1])
