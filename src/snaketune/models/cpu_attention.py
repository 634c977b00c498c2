"""Attention over a tree for bf16 on a CPU, where PyTorch's fused kernel is slow on short segments.

Queries go in blocks against the part of their path that they can see. Only queries, keys and values are kept
for the backward pass, which computes each block's weights again.
"""

from collections.abc import Iterator
from typing import Any

import torch

BLOCK = 128

Segments = list[tuple[int, int]]


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, segments: Segments, paths: torch.Tensor, scale: float
) -> torch.Tensor:
    """Takes (1, heads, tokens, width) and returns (1, tokens, heads, width)."""
    _, heads, tokens, width = query.shape
    # (key heads, tokens, heads for each key, width): a block of tokens is then one matrix for each key head.
    grouped = query[0].reshape(key.shape[1], -1, tokens, width).transpose(1, 2).contiguous()
    with torch.autocast("cpu", enabled=False):
        output = _Attention.apply(grouped, key[0].contiguous(), value[0].contiguous(), segments, paths, scale)
    return output.reshape(1, tokens, heads, -1)


def _blocks(first: int, own: int, length: int) -> Iterator[tuple[slice, int]]:
    """Each block's tokens, and how many keys of the path it reaches."""
    size = -(-own // -(-own // BLOCK))
    for start in range(0, own, size):
        stop = min(own, start + size)
        yield slice(first + start, first + stop), length - own + stop


def _segments(segments: Segments, paths: torch.Tensor) -> Iterator[tuple[torch.Tensor, list[tuple[slice, int]]]]:
    first = 0
    for (own, length), path in zip(segments, paths.split([length for _, length in segments]), strict=True):
        yield path, list(_blocks(first, own, length))
        first += own


def _weights(queries: torch.Tensor, keys: torch.Tensor, future: torch.Tensor, scale: float) -> torch.Tensor:
    count = queries.shape[1]
    scores = torch.baddbmm(future[0, 0, 0], queries.flatten(1, 2), keys.mT, beta=0, alpha=scale)
    scores.unflatten(1, (count, -1))[..., -count:].add_(future[:count, :, :count])
    return scores.softmax(-1)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        segments: Segments,
        paths: torch.Tensor,
        scale: float,
    ) -> torch.Tensor:
        future = query.new_full((BLOCK, BLOCK), -torch.inf).triu_(1)[:, None]
        output = query.new_empty(*query.shape[:3], value.shape[-1])
        plan = list(_segments(segments, paths))
        for path, blocks in plan:
            keys, values = key.index_select(1, path), value.index_select(1, path)
            for tokens, reach in blocks:
                weights = _weights(query[:, tokens], keys[:, :reach], future, scale)
                output[:, tokens].flatten(1, 2).copy_(weights @ values[:, :reach])
        ctx.save_for_backward(query, key, value)
        ctx.plan, ctx.future, ctx.scale = plan, future, scale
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
                weights = _weights(query[:, tokens], keys[:, :reach], ctx.future, ctx.scale)
                to_output = upstream[:, tokens].flatten(1, 2)
                to_scores = torch._softmax_backward_data(to_output @ values[:, :reach].mT, weights, -1, weights.dtype)
                to_query[:, tokens].flatten(1, 2).copy_(to_scores @ keys[:, :reach])
                to_keys[:, :reach] += to_scores.mT @ query[:, tokens].flatten(1, 2)
                to_values[:, :reach] += weights.mT @ to_output
            to_key.index_add_(1, path, to_keys)
            to_value.index_add_(1, path, to_values)
        return (
            to_query.mul_(ctx.scale),
            to_key.mul_(ctx.scale).to(key.dtype),
            to_value.to(value.dtype),
            None,
            None,
            None,
        )
