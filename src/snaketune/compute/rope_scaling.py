"""Gives each row the rotary frequencies that it would get alone, where their scaling depends on length.

transformers chooses them for a whole batch, by its longest row, so a short row's numbers would depend on its company.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedConfig


def threshold(config: PreTrainedConfig) -> int | None:
    """Return the length above which a row is long. Dynamic scaling begins past the context, which no row reaches."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    scaled = [each for each in (rope, *rope.values()) if isinstance(each, dict) and each.get("rope_type") == "longrope"]
    return scaled[0]["original_max_position_embeddings"] if scaled else None


def install(decoder: torch.nn.Module, above: int, current: Callable[[], torch.Tensor | None]) -> None:
    """Hook the rotary modules. `current` says which tokens belong to long rows, or None to leave it to transformers."""
    for module in decoder.modules():
        if type(module).__name__.endswith("RotaryEmbedding"):
            module.register_forward_hook(partial(_by_row, above, current), with_kwargs=True)


def _by_row(above: int, current: Callable[[], torch.Tensor | None], module: Any, *call: Any) -> Any:
    if (long := current()) is None:
        return None
    (hidden, *others), keywords = call[0], dict(call[1])
    positions = others.pop(0) if others else keywords.pop("position_ids")
    short = module.forward(hidden, positions.clamp(max=above - 1), *others, **keywords)
    # One more position, past the threshold, makes the module take all of them for a long row's.
    extended = module.forward(hidden, torch.nn.functional.pad(positions, (0, 1), value=above), *others, **keywords)
    return tuple(torch.where(long[..., None], a[..., :-1, :], b) for a, b in zip(extended, short, strict=True))
