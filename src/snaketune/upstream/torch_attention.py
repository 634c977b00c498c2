"""PyTorch's private operators for variable-length attention on a GPU. States are (tokens, heads, width).

`torch.nn.attention.varlen` calls the flash ones, but takes grouped keys only from torch 2.13 on, and keeps the keys for
its backward pass.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

CAUSAL_FROM_BOTTOM_RIGHT = 2


class Bounds(NamedTuple):
    """Where each sequence's queries and keys begin and end, in int32, and the most of each that one has."""

    queries: torch.Tensor
    keys: torch.Tensor
    most_queries: int
    most_keys: int


def _flash_options(scale: float, window: int | None) -> dict[str, Any]:
    left, right = (window - 1, 0) if window else (-1, -1)
    return {"scale": scale, "window_size_left": left, "window_size_right": right}


def flash_forward(
    states: Sequence[torch.Tensor], bounds: Bounds, scale: float, window: int | None, dropout: float
) -> Sequence[torch.Tensor]:
    """Attend causally. Return the output, the scores' logsumexp as (heads, tokens), and dropout's two states."""
    options = _flash_options(scale, window)
    return torch.ops.aten._flash_attention_forward(*states, *bounds, dropout, True, False, **options)[:4]


def flash_backward(
    upstream: torch.Tensor,
    states: Sequence[torch.Tensor],
    results: Sequence[torch.Tensor],
    bounds: Bounds,
    scale: float,
    window: int | None,
    dropout: float,
) -> Sequence[torch.Tensor]:
    """Return the gradients of the queries, keys and values, given the `results` of `flash_forward`."""
    output, logsumexp, *random = results
    return torch.ops.aten._flash_attention_backward(
        upstream, *states, output, logsumexp, *bounds, dropout, True, *random, **_flash_options(scale, window)
    )


def flash_decode(
    states: Sequence[torch.Tensor], bounds: Bounds, lengths: torch.Tensor, scale: float
) -> Sequence[torch.Tensor]:
    """Let each sequence's one query attend to so many keys from its start. Return the output and the logsumexp.

    With `lengths` the kernel does not read the keys' bounds as ends (`BlockInfo`), so sequences may overlap.
    """
    options = _flash_options(scale, None)
    found = torch.ops.aten._flash_attention_forward(*states, *bounds, 0.0, False, False, seqused_k=lengths, **options)
    return found[:2]


def masked_forward(
    states: Sequence[torch.Tensor], bias: torch.Tensor | None, scale: float
) -> tuple[torch.Tensor, torch.Tensor]:
    """Run `scaled_dot_product_attention`'s kernel for masks, on its shapes, and return the logsumexp too."""
    query, key, _ = states
    if query.is_cpu:
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*states, attn_mask=bias, scale=scale)
    bias = None if bias is None else bias.expand(*query.shape[:3], key.shape[2])
    output, logsumexp, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(*states, bias, True, scale=scale)
    return output, logsumexp[..., : query.shape[2]]  # it is padded to a multiple of 32


def efficient_forward(states: Sequence[torch.Tensor], bounds: Bounds, scale: float) -> Sequence[torch.Tensor]:
    """Attend causally, with a key for every head. Return the output, and three tensors for the backward pass."""
    batch = [each[None] for each in states]
    output, logsumexp, seed, offset, *_ = torch.ops.aten._efficient_attention_forward(
        *batch, None, *bounds, 0.0, CAUSAL_FROM_BOTTOM_RIGHT, True, scale=scale
    )
    return output[0], logsumexp, seed, offset


def efficient_backward(
    upstream: torch.Tensor,
    states: Sequence[torch.Tensor],
    results: Sequence[torch.Tensor],
    bounds: Bounds,
    scale: float,
) -> Sequence[torch.Tensor]:
    """Return the gradients of the queries, keys and values, given the `results` of `efficient_forward`."""
    output, logsumexp, seed, offset = results
    gradients = torch.ops.aten._efficient_attention_backward(
        upstream[None],
        *(each[None] for each in states),
        None,
        output[None],
        *bounds,
        logsumexp,
        0.0,
        seed,
        offset,
        CAUSAL_FROM_BOTTOM_RIGHT,
        False,
        scale=scale,
    )
    return [each[0] for each in gradients[:3]]
