"""Sorts a pass's log-probabilities, which come as one flat tensor, by sequence."""

from collections.abc import Sequence

import numpy as np
import torch

from snaketune.models.hardware import to_device
from snaketune.tokens.store import Tokens


def padded(flat: torch.Tensor, counts: Sequence[int]) -> tuple[torch.Tensor, torch.Tensor]:
    """Give a row for each sequence's log-probabilities, and a mask of the entries that are real."""
    mask = np.arange(max(counts)) < np.array(counts)[:, None]
    places, real = (to_device(each, flat.device) for each in (np.flatnonzero(mask), mask.astype(np.int64)))
    return flat.new_zeros(mask.size).index_copy(0, places, flat).view(mask.shape), real


def summed(sequences: Sequence[Tokens], flat: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Give each sequence's log-probability, and its number of trained tokens."""
    log_probs, real = padded(flat, [int(np.count_nonzero(sequence.trained)) for sequence in sequences])
    return log_probs.sum(1), real.sum(1).clamp(min=1)
