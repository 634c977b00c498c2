"""The balance loss of a mixture of experts, as TRL computes it, in parts that add up over a step's passes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from transformers import PreTrainedConfig

COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")


class Routing(NamedTuple):
    """How often each expert was chosen, and its routing probabilities, summed over tokens and layers."""

    chosen: torch.Tensor
    probability: torch.Tensor


def has_experts(config: PreTrainedConfig) -> bool:
    """Return whether tokens are routed. A family's dense models have its router's settings, and one expert or none."""
    text = config.get_text_config()
    counts = [count for name in COUNTS if isinstance(count := getattr(text, name, None), int)]
    return hasattr(text, "output_router_logits") and (not counts or max(counts) > 1)


def routing(logits: Sequence[torch.Tensor], rows_through: torch.Tensor, config: PreTrainedConfig) -> Routing | None:
    """Sum the routers' choices. A token counts once for each row that holds it. None if there is no router."""
    if not logits:
        return None
    most, weights = config.get_text_config().num_experts_per_tok, rows_through.reshape(-1, 1).float()
    chosen = probability = weights.new_zeros(logits[0].shape[-1])
    for layer in logits:
        shares = layer.flatten(0, -2).float().softmax(-1)
        picks = torch.zeros_like(shares).scatter_(1, shares.topk(most).indices, 1)
        chosen, probability = chosen + (picks * weights).sum(0), probability + (shares * weights).sum(0)
    return Routing(chosen, probability)


def balance_loss(part: Routing, chosen: torch.Tensor, config: PreTrainedConfig) -> torch.Tensor:
    """Return a pass's part of the loss of a step in which the experts were `chosen` so often."""
    routed = chosen.sum() / config.get_text_config().num_experts_per_tok
    return len(chosen) * (chosen / routed * part.probability / routed).sum()
