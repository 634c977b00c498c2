"""Scores sequences without training on them."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from snaketune.models import forward
from snaketune.tokens.store import Tokens

TOKENS_PER_PASS = {"cpu": 2048, "cuda": 8192}


def summed_log_probs(
    model: Any, sequences: Sequence[Tokens], share: bool, advance: Callable[[int], None] = lambda _: None
) -> np.ndarray:
    """For each sequence, the log-probability of all its trained tokens."""
    found = token_log_probs(model, sequences, share, advance)
    return np.array([found[index].sum(dtype=np.float64) for index in range(len(sequences))])


@torch.no_grad()
def token_log_probs(
    model: Any,
    sequences: Sequence[Tokens],
    share: bool,
    advance: Callable[[int], None] = lambda _: None,
    temperature: float = 1.0,
    part: slice = slice(None),
) -> dict[int, np.ndarray]:
    """By the sequence's number. `part` takes some of the passes, for one of several processes."""
    found: dict[int, np.ndarray] = {}
    size = TOKENS_PER_PASS[next(model.parameters()).device.type] if share else 1
    for members, _ in forward.passes(sequences, share, size)[part] if sequences else []:
        batch = [sequences[index] for index in members]
        scores = forward.log_probs(model, batch, share, temperature=temperature).log_probs.cpu().numpy()
        counts = [np.count_nonzero(sequence.trained) for sequence in batch]
        found.update(zip(members, np.split(scores, np.cumsum(counts[:-1], dtype=int)), strict=True))
        advance(len(members))
    return found
