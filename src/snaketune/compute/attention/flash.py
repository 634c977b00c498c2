"""One call of variable-length flash attention, in which each segment's queries meet the keys of its path.

Keys and values are gathered again for the backward pass, so that only one layer's copies exist at a time.
"""

from typing import Any

import torch

from snaketune.compute.attention.terms import AttentionCall, AttentionKind, Branches
from snaketune.upstream import torch_attention

NAME = "flash attention"


def takes(kind: AttentionKind) -> bool:
    if kind.device.type != "cuda" or kind.dtype == torch.float32 or kind.capped:
        return False
    fits = kind.width == kind.value_width <= 256 and kind.width % 8 == 0
    return fits and torch.cuda.get_device_capability(kind.device)[0] >= 8


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, branches: Branches, call: AttentionCall
) -> torch.Tensor:
    return _Flash.apply(query.contiguous(), key.contiguous(), value.contiguous(), call.sinks, branches, call)


class _Flash(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        sinks: torch.Tensor | None,
        branches: Branches,
        call: AttentionCall,
    ) -> torch.Tensor:
        states = query, branches.gather(key), branches.gather(value)
        output, total, *random = torch_attention.flash_forward(
            states, branches.bounds, call.scale, call.window, call.dropout
        )
        if sinks is not None:
            # A sink only adds to softmax's denominator, `total`, from which the backward kernel makes its weights.
            without, total = total, torch.logaddexp(total, sinks.float()[:, None])
            output.mul_((without - total).exp().T[..., None])
        ctx.save_for_backward(query, key, value, sinks, output, total, *random)
        ctx.branches, ctx.call = branches, call
        return output

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value, sinks, output, total, *random = ctx.saved_tensors
        branches, call = ctx.branches, ctx.call
        states, results = (query, branches.gather(key), branches.gather(value)), (output, total, *random)
        to_query, *to_paths = torch_attention.flash_backward(
            upstream.contiguous(), states, results, branches.bounds, call.scale, call.window, call.dropout
        )
        del states
        to_sinks = None
        if sinks is not None:
            along = (upstream.float() * output).sum(-1).T
            to_sinks = -((sinks.float()[:, None] - total).exp() * along).sum(1).to(sinks.dtype)
        return to_query, *(branches.scatter(each, len(key)) for each in to_paths), to_sinks, None, None
