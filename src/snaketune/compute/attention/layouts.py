"""Hands a model's attention to a layout, such as a prefix tree.

A segment's queries see the keys of its path and nothing else, so the cost is at most that of the rows apart, and
never the square of the tree's size. A path is a real row, so a sliding window means on it what it always means.
"""

from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from snaketune.compute import attention, fast_paths
from snaketune.compute.attention.terms import AttentionCall, AttentionKind, Branches
from snaketune.compute.fast_paths import Unsuited
from snaketune.models.hardware import product_dtype

NAME = "snaketune"
HARMLESS = {"s_aux", "position_ids", "cache_position"}
"""Any other tensor that a layer hands to its attention, such as a bias or chosen keys, changes the result."""


class AttentionLayout(Protocol):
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
        """Returns (batch, tokens, heads, width). `options` are those of `call_of`."""


def call_of(
    query: torch.Tensor,
    window: int | None,
    scale: float | None = None,
    dropout_p: float = 0.0,
    cap: float | None = None,
    sinks: torch.Tensor | None = None,
) -> AttentionCall:
    return AttentionCall(scale or query.shape[-1] ** -0.5, window, cap, sinks, dropout_p)


@dataclass
class TreeLayout(Branches):
    windows_seen: set[int | None] = field(default_factory=set)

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
        # Tokens first: gathering and splitting then move whole rows of memory.
        query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
        call = call_of(query, window, **options)
        kernel = attention.choose(
            AttentionKind.of(query, value, call)
        )  # so a window is proved before any row reaches it
        if window and window >= max(self.lengths):
            call = call._replace(window=None)
            kernel = attention.choose(AttentionKind.of(query, value, call))
        fast_paths.taken[kernel.NAME] += 1
        with torch.autocast(query.device.type, enabled=False):
            return kernel.attend(query, key, value, self, call)[None]


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    layout: AttentionLayout | None = None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    if layout is None:
        raise Unsuited("its layers do not hand extra arguments on to attention")
    tensors = [name for name, option in options.items() if torch.is_tensor(option) and name not in HARMLESS]
    if tensors or (attention_mask is not None and attention_mask.numel()):
        raise Unsuited(f"its attention takes {f'`{tensors[0]}`' if tensors else 'a mask of its own making'}")
    query, key, value = (states.to(product_dtype(value)) for states in (query, key, value))
    terms = {"scale": options.get("scaling"), "dropout_p": options.get("dropout", 0.0)}
    terms |= {"cap": options.get("softcap"), "sinks": options.get("s_aux")}
    return layout.attend(id(module), query, key, value, options.get("sliding_window") or None, **terms), None


def inputs(layout: AttentionLayout, device: torch.device) -> dict[str, Any]:
    """Keywords for a model's forward. A mask with four dimensions, even an empty one, stops it from building one."""
    return {"layout": layout, "attention_mask": torch.zeros(1, 1, 0, 0, device=device), "use_cache": False}


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, sdpa_mask)
