"""The host's time for a pass, forward and backward, where there is next to no arithmetic: Qwen3-1.7B's 28 layers, tiny.

On a GPU this is the floor under a step. Here the kernels are a CPU's, and the real compiler makes the fused ones.
"""

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

import made_up
import numpy as np
import torch
import transformers

from snaketune.compute import compiled_regions, fast_paths, forward
from snaketune.compute.runner import ModelRunner
from snaketune.models import adapters, hardware, loading
from snaketune.terminal import table
from snaketune.tokens.store import Tokens

LORA = {"r": 4, "target_modules": "all-linear"}
ROW = Tokens(np.arange(5, 14, dtype=np.uint32), np.arange(9) > 4)
CPU = hardware.Hardware(torch.device("cpu"), torch.float32, "the CPU", 0)


def ways(base: Path, lora: bool) -> dict[str, Callable[[], None]]:
    def runner(fused: bool | None) -> ModelRunner:
        loaded = loading.load(loading.Weights(base), CPU, torch.float32)
        made = ModelRunner(adapters.add(loaded, LORA) if lora else loaded)
        made.model.train()
        if fused is not None:
            made.fuse(fused)
            forward.enable_trees(made)
        return made

    stock, plain, fused, ids = runner(None), runner(False), runner(True), torch.from_numpy(ROW.ids.astype(int))[None]

    def ours(chosen: ModelRunner, compiles: bool) -> None:
        with patch.object(compiled_regions, "compiles", lambda _: compiles):
            forward.log_probs(chosen, [ROW]).log_probs.sum().backward()

    return {
        "transformers": lambda: stock.model(input_ids=ids, labels=ids, use_cache=False).loss.backward(),
        "tree": lambda: ours(plain, False),
        "tree, fused": lambda: ours(fused, False),
        "tree, compiled": lambda: ours(fused, True),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--json", action="store_true", help="print the medians for a program")
    options, lines = parser.parse_args(), []
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    made_up.SHAPES["deep"] = made_up.SHAPES["tiny"] | {"num_hidden_layers": 28}
    with tempfile.TemporaryDirectory() as folder:
        made_up.save_base(Path(folder), "deep")
        for lora in (False, True):
            passes = ways(Path(folder), lora)
            times: dict[str, list[float]] = {name: [] for name in passes}
            for _ in range(options.rounds + 2):
                for name, run in passes.items():
                    began = time.perf_counter()
                    run()
                    times[name].append(1000 * (time.perf_counter() - began))
            medians = (f"{statistics.median(each[2:]):.1f}" for each in times.values())
            lines.append(["LoRA" if lora else "full", *medians])
    assert not fast_paths.dropped, fast_paths.dropped
    found = {name: dict(zip(times, map(float, medians), strict=True)) for name, *medians in lines}
    print(json.dumps(found) if options.json else table([["ms", *times], *lines]))


if __name__ == "__main__":
    main()
