"""A call of PyTorch's public attention for each segment: the way in fp32 on a CPU, and a GPU's last fused resort."""

from typing import Any

import torch
from torch.nn.functional import pad, scaled_dot_product_attention

from snaketune.compute.attention.terms import AttentionCall, AttentionKind, Branches, visible

NAME = "attention by segment"
MASKED_QUERIES = 1024
"""A mask has at most this many rows, so that it grows with a path's length and not with its square."""


def takes(kind: AttentionKind) -> bool:
    return not (kind.capped or kind.sinks)


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, branches: Branches, call: AttentionCall
) -> torch.Tensor:
    if query.is_cuda:  # of a GPU's fused kernels only flash attention shares a key among heads
        key, value = (states.repeat_interleave(query.shape[1] // states.shape[1], 1) for states in (key, value))
    paths = (branches.gather(states).split(branches.lengths) for states in (key, value))
    pieces = zip(query.split(branches.own), *paths, strict=True)
    outputs = [_segment(branches, call, *(states.transpose(0, 1)[None] for states in piece)) for piece in pieces]
    return torch.cat([output[0].transpose(0, 1) for output in outputs])


def _segment(
    branches: Branches, call: AttentionCall, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
) -> Any:
    own, length = query.shape[2], key.shape[2]
    before, window = length - own, call.window if call.window and call.window < length else None
    options: dict[str, Any] = {"scale": call.scale, "dropout_p": call.dropout}
    options["enable_gqa"] = query.shape[1] != key.shape[1]
    if not window and before <= own // 2:
        # The kernels skip the masked half only of a square, which here is worth the idle queries.
        square = pad(query, (0, 0, before, 0)) if before else query
        return scaled_dot_product_attention(square, key, value, is_causal=True, **options)[:, :, before:]
    outputs, stop, mask = [], before, _mask(branches, window, query)
    for part in query.split(MASKED_QUERIES, 2):
        start, stop = max(0, stop + 1 - window) if window else 0, stop + part.shape[2]
        seen = key[:, :, start:stop], value[:, :, start:stop], mask[-part.shape[2] :, start - stop :]
        outputs.append(scaled_dot_product_attention(part, *seen, **options))
    return torch.cat(outputs, 2)


def _mask(branches: Branches, window: int | None, like: torch.Tensor) -> torch.Tensor:
    """Every mask of the tree is a lower right corner of this one."""
    if (NAME, window) not in branches.masks:
        seen = visible(min(MASKED_QUERIES, max(branches.own)), max(branches.lengths), window, like.device)
        branches.masks[NAME, window] = like.new_zeros(seen.shape).masked_fill_(~seen, -torch.inf)
    return branches.masks[NAME, window]
