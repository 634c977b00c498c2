"""Attention over a prefix tree, one segment at a time, through PyTorch's fused kernels.

A segment's queries see the keys of its path and nothing else, so the cost is at most that of the rows apart, and
never the square of the tree's size. A path is a real row, so a sliding window means on it what it always means.
"""

from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from snaketune.models import cpu_attention

NAME = "snaketune"


class Unsuited(Exception):
    """The model does something that attention over a tree cannot reproduce."""


class Layout(Protocol):
    """Decides what each token of a forward pass attends to. Tensors are (batch, heads, tokens, width)."""

    def attend(
        self,
        layer: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        window: int | None,
        **options: Any,
    ) -> torch.Tensor:
        """Returns (batch, tokens, heads, width)."""


@dataclass
class TreeLayout:
    segments: list[tuple[int, int]]
    paths: torch.Tensor
    windows_seen: set[int | None] = field(default_factory=set)
    _masks: dict[tuple[int, int, int | None], torch.Tensor] = field(default_factory=dict)

    def attend(
        self,
        layer: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        window: int | None,
        **options: Any,
    ) -> torch.Tensor:
        self.windows_seen.add(window)
        own, lengths = map(list, zip(*self.segments, strict=True))
        in_reach = window is None or window >= max(lengths)
        if query.is_cpu and query.dtype == torch.bfloat16 and in_reach and not options["dropout_p"]:
            scale = options["scale"] or query.shape[-1] ** -0.5
            return cpu_attention.attend(query, key, value, self.segments, self.paths, scale)
        # Tokens first: gathering and splitting then move whole rows of memory.
        query, key, value = (tensor.transpose(1, 2) for tensor in (query, key, value))
        if own != lengths:
            key, value = key.index_select(1, self.paths), value.index_select(1, self.paths)
        pieces = zip(query.split(own, 1), key.split(lengths, 1), value.split(lengths, 1), strict=True)
        outputs = [
            self._segment(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), window, options)
            for q, k, v in pieces
        ]
        return torch.cat([output.transpose(1, 2) for output in outputs], 1)

    def _segment(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, window: int | None, options: dict[str, Any]
    ) -> torch.Tensor:
        own, length = query.shape[2], key.shape[2]
        before, windowed = length - own, window is not None and window < length
        if query.is_cuda and (windowed or query.dtype == torch.float32):
            # Of the fused kernels only flash attention shares a key among heads, and it takes neither of these.
            key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
        options = options | {"enable_gqa": query.shape[1] != key.shape[1]}
        if not windowed and not before:
            return scaled_dot_product_attention(query, key, value, is_causal=True, **options)
        if not windowed and query.is_cuda:
            return scaled_dot_product_attention(query, key, value, causal_lower_right(own, length), **options)
        if not windowed and before < own // 2:
            # The CPU kernel skips the masked half only of a square, which here is worth the idle queries.
            square = scaled_dot_product_attention(pad(query, (0, 0, before, 0)), key, value, is_causal=True, **options)
            return square[:, :, before:]
        if (own, length, window) not in self._masks:
            position = torch.arange(length, device=query.device)
            distance = position[before:, None] - position
            hidden = (distance < 0) | (distance >= (window or length))
            self._masks[own, length, window] = query.new_zeros(own, length).masked_fill_(hidden, -torch.inf)
        return scaled_dot_product_attention(query, key, value, self._masks[own, length, window], **options)


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    layout: Layout | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    if layout is None:
        if mask is not None and mask.numel() == 0:
            raise Unsuited("its layers do not hand extra arguments on to attention")
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    if any(options.get(name) is not None for name in ("softcap", "s_aux", "position_bias")):
        raise Unsuited("its attention has a soft cap, sinks or a position bias")
    query, key = query.to(value.dtype), key.to(value.dtype)  # rotary embeddings leave them in fp32 under autocast
    scaling = {"scale": options.get("scaling"), "dropout_p": options.get("dropout", 0.0)}
    return layout.attend(module.layer_idx, query, key, value, options.get("sliding_window"), **scaling), None


def inputs(layout: Layout, device: torch.device) -> dict[str, Any]:
    """Keywords for a model's forward. A mask with four dimensions, even an empty one, stops it from building one."""
    return {"layout": layout, "attention_mask": torch.zeros(1, 1, 0, 0, device=device), "use_cache": False}


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, sdpa_mask)
