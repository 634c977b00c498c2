"""Attention over a tree for bf16 on a CPU, where PyTorch's fused kernel is slow.

Queries go in blocks against the part of their path that they can see, and short segments share a block. Only
queries, keys and values are kept for the backward pass, which computes each block's weights again.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from snaketune.compute.attention.terms import AttentionCall, AttentionKind, Branches, visible
from snaketune.upstream import torch_cpu

NAME = "attention by block"
BLOCK, LONG_BLOCK, LONG = 128, 256, 1024
"""Large blocks multiply faster, and waste more on the masked half of their last square, which a long path outweighs."""
CALL = 4096
"""What one more block costs, in products of a query with a key."""


class Block(NamedTuple):
    """Queries, the keys of a path that they reach, and what is added to their scores for the last of those."""

    tokens: slice
    reach: int
    bias: torch.Tensor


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


def _runs(branches: Branches) -> Iterator[list[tuple[int, torch.Tensor]]]:
    """Group neighbouring segments, each as its own tokens and its path, where one block is quicker than several."""
    run: list[tuple[int, torch.Tensor]] = []
    queries, keys = 0, set[int]()
    for own, path in zip(branches.own, branches.paths.split(branches.lengths), strict=True):
        nodes = set(path.tolist()) if own < BLOCK else set()
        together = (queries + own) * len(keys | nodes)
        if run and (queries + own > BLOCK or together > queries * len(keys) + own * len(path) + CALL):
            yield run
            run, queries, keys = [], 0, set()
        run.append((own, path))
        queries, keys = queries + own, keys | nodes
    yield run


def _plan(branches: Branches) -> Iterator[tuple[torch.Tensor, list[Block]]]:
    """Yield the keys of each run of segments, with its blocks."""
    future = torch.full((LONG_BLOCK, LONG_BLOCK), -torch.inf, dtype=torch.bfloat16).triu_(1)[:, None]
    first = 0
    for run in _runs(branches):
        count, keys = sum(own for own, _ in run), run[0][1]
        if len(run) == 1:
            size = -(-count // -(-count // (LONG_BLOCK if len(keys) > LONG else BLOCK)))
            bounds = [(start, min(count, start + size)) for start in range(0, count, size)]
            yield (
                keys,
                [
                    Block(slice(first + a, first + b), len(keys) - count + b, future[: b - a, :, : b - a])
                    for a, b in bounds
                ],
            )
        else:
            keys = torch.cat([path for _, path in run]).unique()
            seen = torch.zeros(count, len(keys), dtype=torch.bool)
            for part, (own, path) in zip(seen.split([own for own, _ in run]), run, strict=True):
                part[:, torch.searchsorted(keys, path)] = visible(own, len(path), None, path.device)
            bias = torch.where(seen, 0, -torch.inf).to(future.dtype)[
                :, None, max(0, int(seen.all(0).cumprod(0).sum()) - 1) :
            ]
            yield keys, [Block(slice(first, first + count), len(keys), bias)]
        first += count


def _weights(queries: torch.Tensor, keys: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    scores = queries.flatten(1, 2) @ keys.mT
    scores.unflatten(1, (queries.shape[1], -1))[..., -bias.shape[-1] :].add_(bias)
    return torch.softmax(scores, -1, out=scores)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, branches: Branches) -> Any:
        output = query.new_empty(*query.shape[:3], value.shape[-1])
        if NAME not in branches.masks:
            branches.masks[NAME] = list(_plan(branches))
        ctx.plan = plan = branches.masks[NAME]
        for path, blocks in plan:
            keys, values = key.index_select(1, path), value.index_select(1, path)
            for tokens, reach, bias in blocks:
                weights = _weights(query[:, tokens], keys[:, :reach], bias)
                output[:, tokens].flatten(1, 2).copy_(weights @ values[:, :reach])
        ctx.save_for_backward(query, key, value)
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
            for tokens, reach, bias in blocks:
                queries, seen = query[:, tokens].contiguous(), keys[:, :reach].contiguous()
                weights, to_output = _weights(queries, seen, bias), upstream[:, tokens].flatten(1, 2).contiguous()
                to_values[:, :reach] += weights.mT @ to_output
                to_scores = to_output @ values[:, :reach].mT
                torch_cpu.softmax_backward_in_place(to_scores, weights)
                to_query[:, tokens].flatten(1, 2).copy_(to_scores @ seen)
                to_keys[:, :reach] += to_scores.mT @ queries.flatten(1, 2)
            to_key.index_add_(1, path, to_keys)
            to_value.index_add_(1, path, to_values)
        return to_query, to_key.to(key.dtype), to_value.to(value.dtype), None
