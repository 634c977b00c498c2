"""Attention as its formula, a block of queries at a time. It takes every kind, and the other kernels must equal it.

The backward pass computes each block's weights again, so memory grows with a path's length and not with its square.
"""

from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from snaketune.compute.attention.terms import AttentionCall, Branches, visible

NAME = "attention by formula"
BLOCK = 256


def weights(scores: torch.Tensor, seen: torch.Tensor, call: AttentionCall) -> torch.Tensor:
    """Turn (..., key heads, heads for each key, queries, keys) products into attention's weights, in fp32."""
    scores = scores.float() * call.scale
    if call.cap is not None:
        scores = (scores / call.cap).tanh() * call.cap
    scores = scores.masked_fill(~seen, -torch.inf)
    if call.sinks is None:
        return scores.softmax(-1)
    sinks = call.sinks.float().view(*scores.shape[-4:-2], 1, 1)
    return (scores - torch.logaddexp(scores.logsumexp(-1, keepdim=True), sinks)).exp()


def _block(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, path: torch.Tensor, call: AttentionCall
) -> torch.Tensor:
    key, value = key.index_select(0, path), value.index_select(0, path)
    scores = torch.einsum("qhgw,khw->hgqk", query.unflatten(1, (key.shape[1], -1)), key)
    shares = weights(scores, visible(len(query), len(key), call.window, key.device), call)
    shares = torch.nn.functional.dropout(shares, call.dropout).to(value.dtype)
    return torch.einsum("hgqk,khw->qhgw", shares, value).flatten(1, 2)


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, branches: Branches, call: AttentionCall
) -> torch.Tensor:
    options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": call.dropout > 0}
    return torch.cat(
        [
            checkpoint(_block, query[tokens], key, value, path, call, **options)
            for tokens, path in branches.blocks(BLOCK, call.window)
        ]
    )
