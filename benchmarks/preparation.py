"""Prepares and tokenizes rows of about 100 tokens, beside TRL's own preparation of the smallest set."""

import argparse
import json
import random
import sys
import tempfile
import time
from pathlib import Path

import workloads

from snaketune.config.hub import HubRef
from snaketune.hub import pins


def write_rows(count: int, base: Path) -> None:
    vocabulary = json.loads((base / "tokenizer.json").read_text())["model"]["vocab"]
    words, draw = (
        [token[1:] for token in vocabulary if token[0] == "Ġ" and token[1:].isalpha()][:8000],
        random.Random(0),
    )
    with Path("rows.jsonl").open("w") as file:
        for _ in range(count):
            turns = {"prompt": ("user", 45), "completion": ("assistant", 25)}
            row = {
                key: [{"role": role, "content": " ".join(draw.choices(words, k=n))}] for key, (role, n) in turns.items()
            }
            file.write(json.dumps(row) + "\n")


def with_trl(base: str) -> None:
    """Loading the file, and building the trainer, which tokenizes it. Imports and the model are not timed."""
    from datasets import load_dataset
    from transformers import AutoModelForCausalLM
    from trl import SFTConfig, SFTTrainer

    SFTTrainer._send_telemetry = lambda _: None
    model, began = AutoModelForCausalLM.from_pretrained(base), time.perf_counter()
    rows = load_dataset("json", data_files="rows.jsonl", split="train", cache_dir="cache")
    SFTTrainer(model, SFTConfig("trl", use_cpu=True), train_dataset=rows)
    Path("trl-seconds").write_text(f"{time.perf_counter() - began:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    sizes, script = parser.parse_args().rows, str(Path(__file__).resolve())
    for count in sizes:
        with tempfile.TemporaryDirectory() as folder:
            workloads.enter(Path(folder), {})
            base = pins.model_folder(HubRef("model", workloads.BASE))
            write_rows(count, base)
            config = {
                "datasets": {"d": {"source": "rows.jsonl"}},
                "models": {"m": {"base": workloads.BASE, "data": "d"}},
            }
            Path("config/config.yaml").write_text(json.dumps(config))
            began = time.perf_counter()
            peak = max(workloads.run_stage(stage) for stage in ("datasets/d", "tokens/m"))
            seconds = time.perf_counter() - began
            length = json.loads(Path("results/tokens/m/summary.json").read_text())["train"]["length_percentiles"]["50"]
            print(f"{count:,} rows of {length} tokens: {seconds:.0f} s, {peak / 1e9:.2f} GB", flush=True)
            if count == min(sizes):
                peak = workloads.peak_of(script, "--trl", str(base))
                print(f"  TRL: {Path('trl-seconds').read_text()} s, {peak / 1e9:.2f} GB", flush=True)


if __name__ == "__main__":
    with_trl(sys.argv[2]) if sys.argv[1:2] == ["--trl"] else main()
