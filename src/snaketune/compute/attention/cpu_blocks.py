"""Attention over a tree for bf16 on a CPU, where PyTorch's fused kernel is slow.

Queries go in blocks against the part of their path that they can see. Only queries, keys and values are kept
for the backward pass, which computes each block's weights again.
"""

from collections.abc import Iterator
from typing import Any

import torch

from snaketune.compute.attention.terms import AttentionCall, AttentionKind, Branches
from snaketune.upstream import torch_cpu

NAME = "attention by block"
BLOCK, LONG_BLOCK, LONG = 128, 256, 1024
"""Large blocks multiply faster, and waste more on the masked half of their last square, which a long path outweighs."""


def takes(kind: AttentionKind) -> bool:
    plain = not (kind.windowed or kind.capped or kind.sinks or kind.dropout)
    return kind.device.type == "cpu" and kind.dtype == torch.bfloat16 and plain


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, branches: Branches, call: AttentionCall
) -> torch.Tensor:
    # (key heads, tokens, heads for each key, width): a block of tokens is then one matrix for each key head.
    grouped = query.unflatten(1, (key.shape[1], -1)).transpose(0, 1).contiguous() * call.scale
    key, value = (states.transpose(0, 1).contiguous() for states in (key, value))
    return _Attention.apply(grouped, key, value, branches).flatten(1, 2)


def _segments(branches: Branches) -> Iterator[tuple[torch.Tensor, list[tuple[slice, int]]]]:
    """Each path, with each block's tokens and how many keys of the path that block reaches."""
    first = 0
    for (own, length), path in zip(branches.segments, branches.paths.split(branches.lengths), strict=True):
        size = -(-own // -(-own // (LONG_BLOCK if length > LONG else BLOCK)))
        bounds = [(start, min(own, start + size)) for start in range(0, own, size)]
        yield path, [(slice(first + start, first + stop), length - own + stop) for start, stop in bounds]
        first += own


def _weights(queries: torch.Tensor, keys: torch.Tensor, future: torch.Tensor) -> torch.Tensor:
    count = queries.shape[1]
    scores = queries.flatten(1, 2) @ keys.mT
    scores.unflatten(1, (count, -1))[..., -count:].add_(future[:count, :, :count])
    return torch.softmax(scores, -1, out=scores)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, branches: Branches) -> Any:
        future = query.new_full((LONG_BLOCK, LONG_BLOCK), -torch.inf).triu_(1)[:, None]
        output = query.new_empty(*query.shape[:3], value.shape[-1])
        plan = list(_segments(branches))
        for path, blocks in plan:
            keys, values = key.index_select(1, path), value.index_select(1, path)
            for tokens, reach in blocks:
                weights = _weights(query[:, tokens], keys[:, :reach], future)
                output[:, tokens].flatten(1, 2).copy_(weights @ values[:, :reach])
        ctx.save_for_backward(query, key, value)
        ctx.plan, ctx.future = plan, future
        return output.transpose(0, 1).contiguous()

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        upstream = upstream.transpose(0, 1).contiguous()
        to_query = torch.empty_like(query)
        to_key, to_value = (torch.zeros_like(tensor, dtype=torch.float32) for tensor in (key, value))
        for path, blocks in ctx.plan:
            keys, values = key.index_select(1, path), value.index_select(1, path)
            to_keys, to_values = (torch.zeros_like(tensor, dtype=torch.float32) for tensor in (keys, values))
            for tokens, reach in blocks:
                queries, seen = query[:, tokens].contiguous(), keys[:, :reach].contiguous()
                weights, to_output = _weights(queries, seen, ctx.future), upstream[:, tokens].flatten(1, 2).contiguous()
                to_values[:, :reach] += weights.mT @ to_output
                to_scores = to_output @ values[:, :reach].mT
                torch_cpu.softmax_backward_in_place(to_scores, weights)
                to_query[:, tokens].flatten(1, 2).copy_(to_scores @ seen)
                to_keys[:, :reach] += to_scores.mT @ queries.flatten(1, 2)
            to_key.index_add_(1, path, to_keys)
            to_value.index_add_(1, path, to_values)
        return to_query, to_key.to(key.dtype), to_value.to(value.dtype), None
