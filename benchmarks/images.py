"""Times training on VQA-RAD's images against stock TRL, or measures the memory that many images take.

Both sides train the whole language model in bf16, 16 rows a step, on the same rows at one tile an image, with the
vision encoder and the projector frozen. Both times hold the encoding of the images, and ours their scaling too.
"""

import argparse
import json
import random
import shutil
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import workloads

from snaketune.hub import pins
from snaketune.samples import shapes
from snaketune.system.files import ENCODED_IMAGES

BASE = "HuggingFaceTB/SmolVLM-256M-Instruct"
COLUMNS = {"prompt": "question", "completion": "answer", "images": "image"}
STEP = 16


def vqa_rad(data: Path) -> dict[str, list[dict[str, str]]]:
    """Each image's rows, from both files, since nearly all test images are in training too."""
    found = defaultdict(list)
    for split in ("train", "test"):
        for row in map(json.loads, (data / f"vqa_rad/{split}.jsonl").read_text().splitlines()):
            found[row["image"]].append(row | {"image": str(data / "vqa_rad" / row["image"])})
    return found


def stock(base: str, processor: Path, rows: list[dict[str, str]], settings: dict[str, Any], clock: Any) -> None:
    """Train with `SFTTrainer`. Its frozen parts are held in the precision of the products."""
    import stock_trl
    import torch
    from PIL import Image
    from transformers import AutoModelForImageTextToText, AutoProcessor

    from snaketune.models import hardware

    half, model = hardware.detect().dtype, AutoModelForImageTextToText.from_pretrained(base, dtype=torch.float32)
    for part in (model.model.vision_model, model.model.connector):
        part.requires_grad_(False).to(half)
    examples = [
        {"images": [Image.open(row["image"])], "prompt": [{"role": "user", "content": row["question"]}]}
        | {"completion": [{"role": "assistant", "content": str(row["answer"])}]}
        for row in rows
    ]
    fixed = {"bf16": half == torch.bfloat16, "fp16": half == torch.float16, "activation_checkpointing": False}
    job = {"base": model, "rows": examples, "steps": -(-len(rows) // STEP), "settings": fixed | settings}
    stock_trl.train(job | {"processor": AutoProcessor.from_pretrained(processor)}, clock)


def _run_trl(rows: list[dict[str, str]], batch: int) -> float:
    Path("job.json").write_text(json.dumps([str(pins.base_folder(BASE)), rows, batch]))
    workloads.peak_of(str(Path(__file__).resolve()), "--trl-side")
    return json.loads(Path("trl.json").read_text())


def _trl_side() -> None:
    import stock_trl
    from speed import shape

    base, rows, batch = json.loads(Path("job.json").read_text())
    stock(base, Path("results/tokens/m/tokenizer"), rows, shape(batch, max_length=None), clock := stock_trl.Clock())
    Path("trl.json").write_text(json.dumps(sum(clock.steps)))


def _config(source: str, base: str, tokens: int, **train: Any) -> dict[str, Any]:
    model = {"base": base, "data": "rows", "images": {"max_tokens": tokens}, "train": workloads.TRAIN | train}
    dataset = {"source": source, "columns": COLUMNS, "split": {"test": 0}, "deduplicate": False}
    return {"datasets": {"rows": dataset}, "models": {"m": model}}


def speed(options: argparse.Namespace, folder: Path) -> None:
    """The images are the seeded sample whose questions for each are most like the whole dataset's, in whole steps."""
    by_image = vqa_rad(options.data)
    usual = sum(map(len, by_image.values())) / len(by_image)
    samples = (random.Random(seed).sample(sorted(by_image), options.images) for seed in range(1000))
    every = ([row for image in sample for row in by_image[image]] for sample in samples)
    rows = min(
        (each for each in every if not len(each) % STEP), key=lambda each: abs(len(each) / options.images - usual)
    )
    print(f"{len(rows)} rows on {options.images} images; the whole dataset has {usual:.2f} rows for each", flush=True)
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    workloads.enter(folder, _config("rows.jsonl", BASE, 64))
    trials = {batch: _run_trl(rows[:STEP], batch) for batch in options.trl if len(options.trl) > 1}
    print("TRL's first step, by rows in a pass:", {batch: round(each, 1) for batch, each in trials.items()}, flush=True)
    best = min(options.trl, key=lambda batch: trials.get(batch, 0))
    for epochs in options.epochs:
        workloads.enter(folder, _config("rows.jsonl", BASE, 64, num_train_epochs=epochs))
        shutil.rmtree(ENCODED_IMAGES, ignore_errors=True)
        workloads.run_stage("models/m")
        ours, theirs = json.loads(Path("results/models/m/training.json").read_text()), _run_trl(rows * epochs, best)
        counts = f"tokens / tokens_computed {ours['tokens'] / ours['tokens_computed']:.2f}"
        seconds = f"snaketune {ours['train_seconds']:.1f} s; TRL {theirs:.1f} s"
        print(f"{epochs} epochs: {seconds}; {theirs / ours['train_seconds']:.2f}x; {counts}", flush=True)


def memory(options: argparse.Namespace, folder: Path) -> None:
    """An epoch of a tiny random model, on one question for each drawn image."""
    import made_up

    made_up.save_image_base(folder / "base", "tiny")
    for count in options.memory:
        shapes.write(drawn := folder / str(count), count)
        lines = (drawn / "questions.csv").read_text().splitlines()
        (drawn / "questions.csv").write_text("\n".join([lines[0], *lines[1::3]]))
        (drawn / "config").mkdir()
        config = _config("questions.csv", str(folder / "base"), 81, num_train_epochs=1, per_device_train_batch_size=64)
        (drawn / "config/config.yaml").write_text(json.dumps(config))
        stages = ("datasets/rows", "tokens/m", "models/m")
        peaks = {stage: workloads.peak_of("-m", "snaketune", "run", stage, folder=drawn) for stage in stages}
        print(
            f"{count:,} images:", ", ".join(f"{stage} {peak / 1e6:.0f} MB" for stage, peak in peaks.items()), flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda path: Path(path).resolve(), help="holds vqa_rad")
    parser.add_argument("--images", type=int, default=9)
    parser.add_argument("--epochs", type=int, nargs="+", default=[1, 3])
    parser.add_argument("--trl", type=int, nargs="+", default=[1, 4, 16], help="its rows in a pass")
    parser.add_argument("--memory", type=int, nargs="+", metavar="IMAGES", help="measure that for so many, and no time")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        (memory if options.memory else speed)(options, Path(folder))


if __name__ == "__main__":
    _trl_side() if sys.argv[1:] == ["--trl-side"] else main()
