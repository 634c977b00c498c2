"""Times each piece of the tuning for CPUs: the same work with everything on, and with that piece off, in alternation.

A piece is kept only if some work takes at least 5% longer without it. The pieces are turned off from here, so that the
product has no switch for them. Run it on a quiet machine.
"""

import argparse
import multiprocessing
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch
import transformers
import workloads

from snaketune.compute import attention, batching, forward, patching
from snaketune.compute.attention import cpu_blocks
from snaketune.compute.cpu import allocator, cpu_matmul, in_place
from snaketune.compute.runner import ModelRunner
from snaketune.hub import pins
from snaketune.inference import engine
from snaketune.inference.engine.decode_attention import DecodeLayout
from snaketune.inference.engine.kv_cache import Store
from snaketune.inference.engine.slot_request import SlotRequest
from snaketune.inference.engine.slots import Slots
from snaketune.models import hardware, loading
from snaketune.tokens.order import Schedule
from snaketune.tokens.store import TokenRows, Tokens

WORTH_KEEPING = 1.05
TOKENS_PER_PASS = 768
UNUSED_TOKENS = 192
"""Of a slot. An eval's default limit is eight times a reference, so a reply fills little of its room."""
ALL_ON, ALLOCATOR = "all on", "allocator"


@contextmanager
def without_buffers(runner: ModelRunner) -> Iterator[None]:
    layers = [layer for layer in runner.model.modules() if type(layer) is torch.nn.Linear]
    with (
        patching.replaced({layer: partial(torch.nn.Linear.forward, layer) for layer in layers}),
        patch.object(runner.model.get_input_embeddings(), "sparse", False),
        patch.object(runner, "buffers", None),
    ):
        yield


def token_by_token(cache: Store, like: torch.Tensor) -> torch.Tensor:
    return like.new_zeros(cache.slots, cache.width, *like.shape[1:])


def whole_slots(layout: DecodeLayout, *given: object, own: Callable[..., None] = DecodeLayout.__init__) -> None:
    own(layout, *given)
    layout.reach = layout.cache.own.width


OFF: dict[str, Callable[[ModelRunner], AbstractContextManager[object]]] = {
    ALL_ON: nullcontext,
    ALLOCATOR: nullcontext,  # it cannot be undone, so it is off in a process of its own
    "in_place": without_buffers,
    "cpu_blocks": lambda _: patch.object(
        attention, "BEST_FIRST", [kernel for kernel in attention.BEST_FIRST if kernel is not cpu_blocks]
    ),
    "cpu_matmul's linear layers": lambda _: patch.object(cpu_matmul, "installed", nullcontext),
    "Slots._compact": lambda _: patch.object(Slots, "_compact", lambda _: None),
    "DecodeLayout.reach": lambda _: patch.object(DecodeLayout, "__init__", whole_slots),
    "Store._allocate": lambda _: patch.object(Store, "_allocate", token_by_token),
}


class Work(NamedTuple):
    trains: bool
    dtype: torch.dtype
    pieces: tuple[str, ...]
    rows: int = 8
    """Two groups that each share a schema. Slow work takes one."""


DECODING = ("cpu_matmul's linear layers", "Slots._compact", "DecodeLayout.reach", "Store._allocate")
WORKS = {
    "train-bf16": Work(True, torch.bfloat16, (ALLOCATOR, "in_place", "cpu_blocks")),
    "train-fp32": Work(True, torch.float32, (ALLOCATOR, "in_place"), rows=4),
    "generate-fp32": Work(False, torch.float32, (ALLOCATOR, *DECODING)),  # as evals do
    "generate-bf16": Work(False, torch.bfloat16, DECODING[:1]),  # as GRPO does
}


def train_step(
    runner: ModelRunner, rows: list[Tokens], device: hardware.Hardware, optimizer: torch.optim.Optimizer
) -> None:
    if runner.buffers:
        runner.buffers.begin_step()
    with device.autocast():
        for members, _ in batching.passes(rows, True, TOKENS_PER_PASS, batching.rules_for(runner.inner.config)):
            scores = forward.log_probs(runner, [rows[index] for index in members]).log_probs
            with device.autocast(enabled=False):
                scores.mean().neg().backward()
    torch.nn.utils.clip_grad_norm_(runner.model.parameters(), 1.0)
    optimizer.step()
    runner.model.zero_grad()


def generate(runner: ModelRunner, rows: list[Tokens], device: hardware.Hardware) -> None:
    """Each reply is as long as the row's own, whatever the model writes."""
    prompts = [row.ids[: row.trained.argmax()].tolist() for row in rows]
    limits = [len(row.ids) - len(prompt) for row, prompt in zip(rows, prompts, strict=True)]
    own = SlotRequest.width
    wider = patch.object(SlotRequest, "width", lambda *given: own(*given) + UNUSED_TOKENS)
    with wider, torch.no_grad(), device.autocast(), cpu_matmul.installed(runner.model):
        engine.generate(runner, prompts, limits, [-1])


@cache
def ready(work: Work, base: Path, keeps_memory: bool) -> tuple[ModelRunner, Callable[[list[Tokens]], None]]:
    """Load the model in a worker, and return it with the function that does the work on some rows."""
    device = hardware.Hardware(torch.device("cpu"), work.dtype, "the CPU", 0)
    runner = ModelRunner(loading.load(loading.Weights(base), device, torch.float32))
    runner.fuse()
    forward.enable_trees(runner)
    if keeps_memory:
        allocator.keep_freed_memory()
    if not work.trains:
        return runner, partial(generate, runner, device=device)
    runner.buffers = in_place.Buffers(runner.model.train())
    optimizer = torch.optim.AdamW(runner.model.parameters(), lr=0.0, fused=True)
    return runner, partial(train_step, runner, device=device, optimizer=optimizer)


def seconds(work: Work, base: Path, piece: str, rows: list[Tokens]) -> float:
    runner, run = ready(work, base, piece != ALLOCATOR)
    with OFF[piece](runner):
        began = time.perf_counter()
        run(rows)
        return time.perf_counter() - began


def ablate(work: Work, base: Path, rows: list[Tokens], rounds: int) -> dict[str, list[float]]:
    """Return each piece's seconds in each round. Every other round goes backwards, so that a drift favours none."""
    times: dict[str, list[float]] = {piece: [] for piece in (ALL_ON, *work.pieces)}
    with ExitStack() as stack:
        usual, apart = (stack.enter_context(multiprocessing.get_context("fork").Pool(1)) for _ in range(2))

        def timed(piece: str) -> float:
            return (apart if piece == ALLOCATOR else usual).apply(seconds, (work, base, piece, rows))

        for piece in times.keys() & {ALL_ON, ALLOCATOR}:  # the first run proves kernels and fills the heap
            timed(piece)
        for number in range(rounds):
            for piece in list(times)[:: -1 if number % 2 else 1]:
                times[piece].append(timed(piece))
    return times


def report(name: str, times: dict[str, list[float]]) -> None:
    tuned = times.pop(ALL_ON)
    print(f"{name}: {min(tuned):.2f} to {max(tuned):.2f} s with everything on", flush=True)
    for piece, without in times.items():
        ratios = [off / on for off, on in zip(without, tuned, strict=True)]
        median = statistics.median(ratios)
        verdict = "keep" if median >= WORTH_KEEPING else "no gain here"
        print(
            f"  without {piece}: {median:.2f} times as long ({min(ratios):.2f} to {max(ratios):.2f}); {verdict}",
            flush=True,
        )


def applies(piece: str, work: Work) -> bool:
    """Return whether the product uses the piece on this CPU. `cpu_matmul` changes fp32 products only on AMD's."""
    for_amd = piece.startswith("cpu_matmul") and work.dtype == torch.float32
    return not for_amd or "AuthenticAMD" in Path("/proc/cpuinfo").read_text()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=lambda path: Path(path).resolve(), help="holds spider")
    parser.add_argument("--work", nargs="+", default=list(WORKS), choices=WORKS)
    parser.add_argument("--piece", nargs="+", default=list(OFF), choices=OFF)
    parser.add_argument("--base", default=workloads.BASE, help="a Hub name, or a folder's absolute path")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    train = {"per_device_train_batch_size": 8}
    config = {
        "datasets": {"spider": workloads.datasets(options.data)["spider"]},
        "models": {"spider": {"base": options.base, "data": "spider", "train": train}},
    }
    with tempfile.TemporaryDirectory() as folder:
        model = workloads.enter(Path(folder), config).config.models["spider"]
        schedule = Schedule(TokenRows(Path("results/tokens/spider"), "train"), model, 0)
        steps = sorted(map(schedule.sequences_of, range(21)), key=lambda step: sum(len(row.ids) for row in step))
        rows = steps[len(steps) // 2]
        print(f"{len(rows)} rows of {sum(len(row.ids) for row in rows):,} tokens in all, on {hardware.detect()}")
        for name in options.work:
            work, base = WORKS[name], pins.base_folder(options.base)
            work = work._replace(pieces=tuple(piece for piece in work.pieces if piece in options.piece))
            if work.dtype not in (torch.float32, hardware.detect().dtype):
                print(f"{name}: left out, since this CPU has no bf16")
                continue
            if idle := [piece for piece in work.pieces if not applies(piece, work)]:
                print(f"{name}: {', '.join(idle)} left out, since this CPU is not AMD's")
                work = work._replace(pieces=tuple(piece for piece in work.pieces if piece not in idle))
            report(name, ablate(work, base, rows[: work.rows], options.rounds))


if __name__ == "__main__":
    main()
