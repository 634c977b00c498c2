"""One call of the memory-efficient kernel, for fp32 and for GPUs before Ampere. It wants a key for every head.

It takes no window. Its backward pass counts a window from the first key and not from the last (`kernel_backward.h`), so
the gradients of a segment that has fewer queries than keys would be wrong.
"""

from typing import Any

import torch

from snaketune.compute.attention.terms import AttentionCall, AttentionKind, Branches
from snaketune.upstream import torch_attention

NAME = "memory-efficient attention"


def takes(kind: AttentionKind) -> bool:
    aligned = kind.width % 8 == kind.value_width % 8 == 0
    return kind.device.type == "cuda" and aligned and not (kind.windowed or kind.capped or kind.sinks or kind.dropout)


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, branches: Branches, call: AttentionCall
) -> torch.Tensor:
    return _Efficient.apply(query.contiguous(), key, value, branches, call)


def _states(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, branches: Branches) -> list[torch.Tensor]:
    group = query.shape[1] // key.shape[1]
    return [query, *(branches.gather(states.repeat_interleave(group, 1)).contiguous() for states in (key, value))]


class _Efficient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, branches: Branches, call: AttentionCall
    ) -> torch.Tensor:
        states = _states(query, key, value, branches)
        results = torch_attention.efficient_forward(states, branches.bounds, call.scale)
        ctx.save_for_backward(query, key, value, *results)
        ctx.branches, ctx.call = branches, call
        return results[0]

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value, *results = ctx.saved_tensors
        branches, call = ctx.branches, ctx.call
        to_query, *to_paths = torch_attention.efficient_backward(
            upstream.contiguous(),
            _states(query, key, value, branches),
            results,
            branches.bounds,
            call.scale,
        )
        folded = (each.unflatten(1, (key.shape[1], -1)).sum(2) for each in to_paths)
        return to_query, *(branches.scatter(each, len(key)) for each in folded), None, None
