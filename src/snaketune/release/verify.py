"""Verifies that an export computes what the model does, on a few training rows."""

from pathlib import Path

import numpy as np
import torch

from snaketune.compute import forward
from snaketune.compute.runner import ModelRunner
from snaketune.models.loaded import LoadedModel
from snaketune.tokens import image_ids
from snaketune.tokens.store import TokenRows, Tokens

CHECKED_TOKENS = 256
TOLERANCE = 2e-3
"""The mean difference in log-probability that fp32 rounding explains."""
LOSS_TOLERANCE_16_BIT = 0.01
"""The share by which bf16 or fp16 may change the loss; of a loss below 1, the amount."""
TOLERANCE_16_BIT = 0.2
"""The mean difference in log-probability that it may make, where errors of both signs would cancel in the loss."""


def sample(tokens: Path) -> list[Tokens]:
    """Return the ends of the first training rows, and the first image with the tokens round it."""
    rows, found = TokenRows(tokens, "train"), list[Tokens]()
    while len(found) < len(rows) and sum(len(each.ids) for each in found) < CHECKED_TOKENS:
        row = rows[len(found)][-1]
        found.append(Tokens(*(part[row.ids < image_ids.IMAGE][-CHECKED_TOKENS:] for part in row)))
    images = (np.array(image_ids.first_image(each.ids)) for each in rows.with_images())
    return found + [Tokens(ids, np.zeros(len(ids), bool)) for ids in images]


@torch.no_grad()
def log_probs(loaded: LoadedModel, rows: list[Tokens]) -> torch.Tensor:
    """Score every token of text. Images go through the model's own encoder, and past the cache."""
    runner, every = ModelRunner(loaded), [Tokens(row.ids, _scored(row)) for row in rows]
    texts = [each for each in every if not image_ids.has_any(each.ids)]
    pictured = [forward.plain_log_probs(runner, [each], as_pixels=True) for each in every[len(texts) :]]
    return torch.cat([forward.log_probs(runner, texts).log_probs, *pictured]).float()


def _scored(row: Tokens) -> np.ndarray:
    return (np.arange(len(row.ids)) > 0) & (row.ids < image_ids.IMAGE)


def excess(found: torch.Tensor, expected: torch.Tensor, rows: list[Tokens], is_16_bit: bool) -> float | None:
    """Return a difference that rounding does not explain, if there is one.

    The trained tokens, which are few, are also judged alone.
    """
    gaps = found - expected
    if not (spread := gaps.abs().mean().item()) <= (TOLERANCE_16_BIT if is_16_bit else TOLERANCE):
        return spread
    trained = torch.from_numpy(np.concatenate([row.trained[_scored(row)] for row in rows]) > 0)
    for chosen in (slice(None), trained) if len(trained) == len(gaps) and trained.any() else (slice(None),):
        shift, chance = gaps[chosen].mean().abs().item(), 3 * gaps[chosen].std(correction=0) / len(gaps[chosen]) ** 0.5
        if is_16_bit and shift > LOSS_TOLERANCE_16_BIT * max(1, expected[chosen].abs().mean().item()) + chance:
            return shift
    return None
