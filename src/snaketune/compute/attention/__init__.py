"""Ways to compute attention over a tree, and the choice among them.

Each has `NAME`, `takes(kind)` and `attend(query, key, value, branches, call)`. Tensors are (tokens, heads, width).
"""

from functools import partial
from types import ModuleType

import numpy as np
import torch

from snaketune.compute import fast_paths
from snaketune.compute.attention import blocks, cpu_blocks, efficient, flash, flex, segments
from snaketune.compute.attention.terms import AttentionCall, AttentionKind, Branches

BEST_FIRST = (flash, efficient, flex, cpu_blocks, segments)
TRIAL_SEGMENTS = [(150, 150), (1, 71), (135, 200), (9, 190), (20, 20)]
"""Two roots, forks inside a block of 128 and past it, and a lone token. Each path starts as the one before it."""
TRIAL_WINDOW, TRIAL_CAP = 24, 2.0


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, branches: Branches, call: AttentionCall
) -> torch.Tensor:
    """Let each segment's queries attend to the keys of its path, by the best kernel that has been proved."""
    kernel = choose(AttentionKind.from_call(query, value, call))  # so a window is proved before any row reaches it
    if call.window and call.window >= max(branches.lengths):
        call = call._replace(window=None)
        kernel = choose(AttentionKind.from_call(query, value, call))
    if kernel is flex and len(query) != len(key):  # it wants a query for every key
        kernel = blocks
    fast_paths.taken[kernel.NAME] += 1
    with torch.autocast(query.device.type, enabled=False):
        return kernel.attend(query, key, value, branches, call)


def choose(kind: AttentionKind) -> ModuleType:
    """Return the first kernel that takes such attention and gives what `blocks` does."""
    for kernel in BEST_FIRST:
        if kernel.takes(kind) and fast_paths.proved(kernel.NAME, kind, partial(prove, kernel, kind)):
            return kernel
    return blocks


def trial_branches(segments: list[tuple[int, int]], device: torch.device) -> Branches:
    """Make a tree of these segments, in which each path starts as the one before it."""
    paths, size = [np.zeros(0, np.int64)], 0
    for own, length in segments:
        paths.append(np.concatenate((paths[-1][: length - own], np.arange(size, size + own))))
        size += own
    return Branches(segments, torch.from_numpy(np.concatenate(paths)).to(device))


def trial_inputs(kind: AttentionKind, tokens: int) -> list[torch.Tensor]:
    """Return random queries, keys, values, and sinks if there are any."""
    like = torch.empty(0, dtype=kind.dtype, device=kind.device)
    shapes = [(kind.heads, kind.width), (kind.key_heads, kind.width), (kind.key_heads, kind.value_width)]
    inputs = [fast_paths.noise(tokens, *shape, like=like, seed=seed) for seed, shape in enumerate(shapes)]
    return inputs + [fast_paths.noise(kind.heads, like=like.float()) + 3] * kind.sinks


def trial_call(kind: AttentionKind, sinks: torch.Tensor | None = None) -> AttentionCall:
    """Return a call with a window and a cap so tight that a kernel cannot ignore them unnoticed."""
    window, cap = TRIAL_WINDOW if kind.windowed else None, TRIAL_CAP if kind.capped else None
    return AttentionCall(1.5 * kind.width**-0.5, window, cap, sinks)


def attended(kernel: ModuleType, kind: AttentionKind, branches: Branches, *inputs: torch.Tensor) -> torch.Tensor:
    """Run a kernel on `trial_inputs`."""
    return kernel.attend(*inputs[:3], branches, trial_call(kind, *inputs[3:]))


def results(
    kernel: ModuleType, kind: AttentionKind, branches: Branches, inputs: list[torch.Tensor]
) -> list[torch.Tensor]:
    """Return a kernel's output on `trial_inputs`, and their gradients."""
    return fast_paths.with_gradients(partial(attended, kernel, kind, branches), inputs)


def prove(kernel: ModuleType, kind: AttentionKind) -> None:
    """Raise unless the kernel gives what the formula does in fp32."""
    branches = trial_branches(TRIAL_SEGMENTS, kind.device)
    inputs = trial_inputs(kind, sum(branches.own))
    exact = results(blocks, kind, branches, [tensor.float() for tensor in inputs])
    fast_paths.require_same(results(kernel, kind, branches, inputs), exact, fast_paths.ROUNDING[kind.dtype])
