"""One call of FlexAttention, for soft caps, and for sinks where flash attention cannot run. Nothing is gathered.

Nodes are numbered depth first, so a query sees key k if k <= query < the end of k's subtree.
"""

from functools import cache
from typing import Any

import numpy as np
import torch
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import pad

from snaketune.compute import compiled_regions
from snaketune.compute.attention.terms import AttentionCall, AttentionKind, Branches
from snaketune.models.hardware import to_device

NAME = "FlexAttention"
BLOCK = 128


def takes(kind: AttentionKind) -> bool:
    """Take soft caps and sinks, but only compiled: otherwise it would hold the square of the tree."""
    compiles = kind.device.type == "cuda" and compiled_regions.compiles(kind.device)  # a CPU's has no backward pass
    return compiles and (kind.capped or kind.sinks) and not kind.dropout


@cache
def _compiled() -> Any:
    return compiled_regions.compiled(flex_attention)


def _depths_and_ends(segments: list[tuple[int, int]], size: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes past the tree, up to `size`, are roots that see only themselves."""
    depths, ends = np.zeros(size, np.int32), np.arange(1, size + 1, dtype=np.int32)
    path, first = np.zeros(0, np.int64), 0
    for own, length in segments:
        path = np.concatenate((path[: length - own], np.arange(first, first + own)))
        depths[first : first + own] = np.arange(length - own, length)
        ends[path] = first = first + own
    return depths, ends


def block_mask(segments: list[tuple[int, int]], size: int, window: int | None, device: torch.device) -> BlockMask:
    """Build the mask for whole blocks on the host, since PyTorch's own builder tries every query with every key."""
    depths, ends = _depths_and_ends(segments, size)
    deep, ending, reach = depths.reshape(-1, BLOCK), ends.reshape(-1, BLOCK), window or size
    first = np.arange(0, size, BLOCK)[:, None]
    some = (first >= first.T) & (first < ending.max(1)) & (deep.min(1)[:, None] - deep.max(1) < reach)
    full = (first > first.T) & (first + BLOCK <= ending.min(1)) & (deep.max(1)[:, None] - deep.min(1) < reach)
    lists = [
        to_device(part.astype(np.int32)[None, None], device)
        for chosen in (some & ~full, full)
        for part in (chosen.sum(1), np.argsort(~chosen, axis=1, kind="stable"))
    ]
    depth, end, nearest = (to_device(part, device) for part in (depths, ends, depths - reach))

    def sees(_batch: Any, _head: Any, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return (key <= query) & (query < end[key]) & (depth[key] > nearest[query])

    return BlockMask.from_kv_blocks(lists[0], lists[1], lists[2], lists[3], BLOCK, sees)


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, branches: Branches, call: AttentionCall
) -> torch.Tensor:
    # With two blocks or more no size is 1, for which the compiler would make another kernel.
    tokens, size = len(query), max(2, -(-len(query) // BLOCK)) * BLOCK
    if (NAME, call.window) not in branches.masks:
        branches.masks[NAME, call.window] = block_mask(branches.segments, size, call.window, query.device)
    # The scale and the cap go in as tensors, so that the kernel that was proved with others is the one that runs.
    cap = query.new_full((), call.cap, dtype=torch.float32) if call.cap else None
    states = (pad(each, (0, 0, 0, 0, 0, size - tokens)).transpose(0, 1)[None] for each in (query, key, value))
    scale = query.new_full((), call.scale, dtype=torch.float32)

    def score(product: torch.Tensor, _batch: Any, _head: Any, _query: Any, _key: Any) -> torch.Tensor:
        return product * scale if cap is None else (product * scale / cap).tanh() * cap

    output, others = _compiled()(
        *states,
        score_mod=score,
        block_mask=branches.masks[NAME, call.window],
        scale=1.0,
        enable_gqa=True,
        return_aux=AuxRequest(lse=True),
    )
    if call.sinks is not None:
        output = (output * (others.lse - call.sinks[:, None]).sigmoid()[..., None]).to(output.dtype)
    return output[0, :, :tokens].transpose(0, 1)
