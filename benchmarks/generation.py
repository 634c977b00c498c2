"""Greedy answers to 200 Spider questions in fp32: snaketune against transformers' batched `generate`."""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import workloads

ROWS, NEW_TOKENS = 200, 64


def generate(side: str, folder: str, batch: int) -> None:
    import numpy as np
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from snaketune.evaluation import row_selection
    from snaketune.models import hardware, loading
    from snaketune.tokens import tree

    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side="left")
    rows = [row["messages"][:-1] for _, row in row_selection.sampled_rows(Path("results/datasets/spider"), ROWS, 42)]
    prompts = tokenizer.apply_chat_template(rows, add_generation_prompt=True)["input_ids"]
    device, stop = hardware.detect(bf16=False), tokenizer.eos_token_id
    if side == "snaketune":
        from snaketune.compute import forward
        from snaketune.inference import engine, frozen_model

        runner = frozen_model.load(loading.Weights(Path(folder)), device)
        forward.enable_trees(runner)
        began = time.perf_counter()
        replies = engine.generate(runner, prompts, [NEW_TOKENS] * ROWS, [stop])
    else:
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device.device)
        began, order, replies = time.perf_counter(), sorted(range(ROWS), key=lambda n: len(prompts[n])), [[]] * ROWS
        for members in (order[start : start + batch] for start in range(0, ROWS, batch)):
            inputs = tokenizer.pad({"input_ids": [prompts[n] for n in members]}, return_tensors="pt").to(device.device)
            made = model.generate(**inputs, max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=stop)
            for number, ids in zip(members, made[:, inputs["input_ids"].shape[1] :].tolist(), strict=True):
                replies[number] = ids[: ids.index(stop) + 1] if stop in ids else ids
    seconds, paths = time.perf_counter() - began, [np.array(prompt) for prompt in prompts]
    tokens = sum(map(len, paths)) - sum(tree.sort(paths)[1]) + sum(len(reply) - 1 for reply in replies)
    Path(f"{side}.json").write_text(json.dumps({"seconds": seconds, "replies": replies, "tokens": tokens}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    parser.add_argument("model", type=lambda path: Path(path).resolve(), help="a folder, best one trained on Spider")
    parser.add_argument("--batch", default="32", help="for `generate`, whose prompts are sorted by length")
    parser.add_argument("--repeats", type=int, default=3)
    times: dict[str, list[float]] = {"snaketune": [], "generate": []}
    options, script, replies = parser.parse_args(), str(Path(__file__).resolve()), []
    with tempfile.TemporaryDirectory() as folder:
        workloads.enter(Path(folder), {"datasets": {"spider": workloads.datasets(options.data)["spider"]}})
        for side in [*times] * options.repeats:
            peak = workloads.peak_of(script, "--side", side, str(options.model), options.batch)
            found = json.loads(Path(f"{side}.json").read_text())
            replies = [*replies[-1:], found["replies"]]
            times[side].append(found["seconds"])
            print(f"{side}: {found['seconds']:.1f} s, {peak / 1e9:.2f} GB resident", flush=True)
        os.chdir(options.model)  # MKL cannot load from a working directory that is gone
    print(f"the same tokens in {sum(ours == theirs for ours, theirs in zip(*replies, strict=True))} of {ROWS} replies")
    print(f"median {statistics.median(theirs / ours for ours, theirs in zip(*times.values(), strict=True)):.2f}x")
    print(
        workloads.share_of_matmul_rate(options.model, found["tokens"], 2, statistics.median(times["snaketune"]), False)
    )


if __name__ == "__main__":
    generate(sys.argv[2], sys.argv[3], int(sys.argv[4])) if sys.argv[1:2] == ["--side"] else main()
