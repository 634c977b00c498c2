"""One side's greedy replies to made-up prompts in Spider's shape: `gpu_replies.py SIDE`, where `gpu_steps` has run.

Random weights never stop, so each reply's length is set beforehand, spread as those of Spider's answers are.
"""

import json
import random
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import made_up
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

Prompts = list[list[int]]
Ways = Iterator[tuple[str, Callable[[Prompts, list[int]], Any]]]


def snaketune() -> Ways:
    from snaketune.compute import self_check
    from snaketune.inference import engine, frozen_model
    from snaketune.models import hardware, loading
    from snaketune.tokens.store import Tokens

    runner = frozen_model.load(loading.Weights(Path("base")), hardware.for_evaluation())
    self_check.enable_fast_paths(runner, [Tokens.joined(list(range(5, 60)), [7, 8])])
    yield "defaults", lambda prompts, limits: engine.generate(runner, prompts, limits, [-1])


def generate() -> Ways:
    from snaketune.models import hardware

    device, tokenizer = hardware.for_evaluation(), AutoTokenizer.from_pretrained("base", padding_side="left")
    model = AutoModelForCausalLM.from_pretrained("base", dtype=device.dtype, use_kernels=False).to(device.device)
    model.generation_config.eos_token_id = None

    def in_batches(size: int, prompts: Prompts, limits: list[int]) -> None:
        order = sorted(range(len(prompts)), key=lambda row: len(prompts[row]))
        for rows in (order[first : first + size] for first in range(0, len(order), size)):
            inputs = tokenizer.pad({"input_ids": [prompts[row] for row in rows]}, return_tensors="pt").to(model.device)
            model.generate(**inputs, max_new_tokens=max(limits[row] for row in rows), do_sample=False).tolist()

    yield from ((f"batches of {size}", partial(in_batches, size)) for size in (256, 128))


def vllm() -> Ways:
    from vllm import LLM, SamplingParams

    engine = LLM("base", max_model_len=2048, enable_prefix_caching=True)

    def answer(prompts: Prompts, limits: list[int]) -> None:
        settings = [
            SamplingParams(temperature=0, max_tokens=each, ignore_eos=True, detokenize=False) for each in limits
        ]
        engine.generate([{"prompt_token_ids": prompt} for prompt in prompts], settings, use_tqdm=False)

    yield "defaults", answer


def asked(count: int, seed: int) -> tuple[Prompts, list[int]]:
    rows = [turns for _, turns in zip(range(count), made_up.spider(random.Random(seed)), strict=False)]
    chats = [[{"role": role, "content": words} for role, words in turns[:-1]] for turns in rows]
    prompts = AutoTokenizer.from_pretrained("base").apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    return prompts, [len(turns[-1][1].split()) + 1 for turns in rows]


def main(side: str, count: int) -> None:
    results: dict[str, Any] = {}
    for label, answer in {"snaketune": snaketune, "generate": generate, "vllm": vllm}[side]():
        answer(asked(8, seed=1)[0], [6] * 8)  # compiles what it needs
        prompts, limits = asked(count, seed=0)
        began = time.perf_counter()
        try:
            answer(prompts, limits)
            results[label] = {"seconds": [time.perf_counter() - began], "tokens": [sum(limits)]}
        except torch.OutOfMemoryError:
            results[label] = {"error": "out of memory"}
        Path(f"replies-{side}.json").write_text(json.dumps({"generation": results}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
