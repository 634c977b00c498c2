"""One call of the memory-efficient kernel, for fp32 and for GPUs before Ampere. It wants a key for every head.

PyTorch's own gradient formula for this operator leaves the window out, so the backward kernel is called here.
"""

from typing import Any

import torch

from snaketune.compute.attention.terms import AttentionCall, AttentionKind, Branches

NAME = "memory-efficient attention"
CAUSAL_FROM_BOTTOM_RIGHT = 2


def takes(kind: AttentionKind) -> bool:
    aligned = kind.width % 8 == kind.value_width % 8 == 0
    return kind.device.type == "cuda" and aligned and not (kind.capped or kind.sinks or kind.dropout)


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, branches: Branches, call: AttentionCall
) -> torch.Tensor:
    return _Efficient.apply(query.contiguous(), key, value, branches, call)


def _batch(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, branches: Branches) -> list[torch.Tensor]:
    group = query.shape[1] // key.shape[1]
    spread = [branches.gather(states.repeat_interleave(group, 1)).contiguous() for states in (key, value)]
    return [states[None] for states in (query, *spread)]


class _Efficient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, branches: Branches, call: AttentionCall
    ) -> torch.Tensor:
        output, total, seed, offset, *_ = torch.ops.aten._efficient_attention_forward(
            *_batch(query, key, value, branches),
            None,
            *branches.spans,
            0.0,
            CAUSAL_FROM_BOTTOM_RIGHT,
            True,
            scale=call.scale,
            window_size=call.window,
        )
        ctx.save_for_backward(query, key, value, output, total, seed, offset)
        ctx.branches, ctx.call = branches, call
        return output[0]

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value, output, total, seed, offset = ctx.saved_tensors
        to_query, *to_paths, _ = torch.ops.aten._efficient_attention_backward(
            upstream.contiguous()[None],
            *_batch(query, key, value, ctx.branches),
            None,
            output,
            *ctx.branches.spans,
            total,
            0.0,
            seed,
            offset,
            CAUSAL_FROM_BOTTOM_RIGHT,
            False,
            scale=ctx.call.scale,
            window_size=ctx.call.window,
        )
        folded = (each[0].unflatten(1, (key.shape[1], -1)).sum(2) for each in to_paths)
        return to_query[0], *(ctx.branches.scatter(each, len(key)) for each in folded), None, None
