"""Scores sequences without training on them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from snaketune.models import forward
from snaketune.tokens.store import Tokens

TOKENS_PER_PASS = {"cpu": 2048, "cuda": 8192}


@torch.no_grad()
def summed_log_probs(
    model: Any, sequences: Sequence[Tokens], share: bool, advance: Callable[[int], None] = lambda _: None
) -> np.ndarray:
    """For each sequence, the log-probability of all its trained tokens."""
    sums = np.zeros(len(sequences))
    size = TOKENS_PER_PASS[next(model.parameters()).device.type] if share else 1
    for members, _ in forward.passes(sequences, share, size) if sequences else []:
        batch = [sequences[index] for index in members]
        scores = forward.log_probs(model, batch, share).log_probs.cpu().double().numpy()
        counts = [np.count_nonzero(sequence.trained) for sequence in batch]
        sums[members] = np.add.reduceat(scores, np.cumsum([0, *counts[:-1]]))
        advance(len(members))
    return sums
