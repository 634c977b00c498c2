"""GRPO's losses, for a step that trains once on its own replies.

The ratio of the new policy to the old is then 1 with a gradient, so the clipping by `epsilon` never acts.
Tensors have a row for each reply and a column for each token.
"""

import math
from typing import Any

import torch
from trl import GRPOTrainer


def of_tokens(
    settings: Any, log_probs: torch.Tensor, real: torch.Tensor, advantage: torch.Tensor, sampled: torch.Tensor | None
) -> torch.Tensor:
    """`sampled` holds vLLM's log-probabilities, if it made the replies."""
    old = log_probs.detach()
    change, weight = log_probs - old, _correction(settings, old, real, sampled)
    if settings.importance_sampling_level == "sequence":
        change = change.sum(1, keepdim=True) / real.sum(1, keepdim=True)
    if settings.loss_type == "cispo":
        gain = (
            advantage * log_probs * min(1, settings.epsilon if settings.epsilon_high is None else settings.epsilon_high)
        )
    elif settings.loss_type == "sapo":
        heat = torch.where(advantage > 0, settings.sapo_temperature_pos, settings.sapo_temperature_neg)
        gain = advantage * (heat * change.expm1()).sigmoid() * 4 / heat
    elif settings.loss_type == "vespo":
        shape = {name: getattr(settings, f"vespo_{name}") for name in ("k_pos", "lambda_pos", "k_neg", "lambda_neg")}
        counted, gain = real * (weight > 0), advantage * log_probs
        weight = counted * GRPOTrainer.get_gamma_weights(advantage, torch.zeros_like(old), counted, weight, **shape)
    else:
        gain = advantage * change.exp()
        gain = gain if settings.delta is None else gain.minimum(advantage * change.exp().clamp(max=settings.delta))
    if (threshold := settings.off_policy_mask_threshold) is not None:
        gain = gain * GRPOTrainer.get_off_policy_mask(
            advantage, old, old if sampled is None else sampled, real, threshold
        )
    return -gain * weight


def _correction(settings: Any, old: torch.Tensor, real: torch.Tensor, sampled: torch.Tensor | None) -> torch.Tensor:
    """How much likelier the model finds a token, or a whole reply, than vLLM did, where vLLM gave a number."""
    if sampled is None or not settings.vllm_importance_sampling_correction:
        return torch.ones_like(old)
    gap, mode = (real * (old - sampled)).nan_to_num(), settings.vllm_importance_sampling_mode
    ratio = (gap.sum(1, keepdim=True) if mode.startswith("sequence") else gap).exp()
    least, most = settings.vllm_importance_sampling_clip_min, settings.vllm_importance_sampling_clip_max
    bounded = ratio.clamp(least or 0, math.inf if most is None else most)
    return bounded if mode.endswith("truncate") else bounded * (bounded == ratio)


def kl(settings: Any, log_probs: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    """An estimate from one sample that is never negative."""
    gap = reference - log_probs
    return (gap.expm1() - gap) * ((log_probs - log_probs.detach()).exp() if settings.use_bias_correction_kl else 1)
