"""Hands a model's attention to a layout, such as a prefix tree.

A segment's queries see the keys of its path and nothing else, so the cost is at most that of the rows apart, and
never the square of the tree's size. A path is a real row, so a sliding window means on it what it always means.
"""

from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

from snaketune.compute import attention
from snaketune.compute.attention.terms import AttentionCall, Branches
from snaketune.compute.fast_paths import Unsuited
from snaketune.models.hardware import product_dtype

NAME = "snaketune"
HARMLESS = {"s_aux", "position_ids", "cache_position"}
"""Any other tensor that a layer hands to its attention, such as a bias or chosen keys, changes the result."""


class AttentionLayout(Protocol):
    """Decides what each token of a forward pass attends to. Tensors are (batch, heads, tokens, width)."""

    def attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, call: AttentionCall
    ) -> torch.Tensor:
        """Return the attention's output, as (batch, tokens, heads, width)."""


@dataclass
class TreeLayout(Branches):
    """The layout of a prefix tree, whose nodes are the one row of the batch."""

    windows_seen: set[int | None] = field(default_factory=set)

    def attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, call: AttentionCall
    ) -> torch.Tensor:
        self.windows_seen.add(call.window)
        return attention.attend(tokens_first(query), tokens_first(key), tokens_first(value), self, call)[None]


def tokens_first(states: torch.Tensor) -> torch.Tensor:
    """View a batch's one row as (tokens, heads, width). Gathering and splitting then move whole rows of memory."""
    return states.squeeze(0).transpose(0, 1)  # an index would copy the gradient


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
    dtype = product_dtype(value)
    query, key, value = (each if each.dtype == dtype else each.to(dtype) for each in (query, key, value))
    call = AttentionCall(
        scale=options.get("scaling") or query.shape[-1] ** -0.5,
        window=options.get("sliding_window") or None,
        cap=options.get("softcap"),
        sinks=options.get("s_aux"),
        dropout=options.get("dropout", 0.0),
    )
    return layout.attend(id(module), query, key, value, call), None


def inputs(layout: AttentionLayout, device: torch.device) -> dict[str, Any]:
    """Return the keywords that hand a model a layout. An empty mask of four dimensions stops it from building one."""
    return {"layout": layout, "attention_mask": torch.zeros(1, 1, 0, 0, device=device), "use_cache": False}


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, sdpa_mask)
