"""Scores sequences without training on them."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from snaketune.compute import batching, forward
from snaketune.compute.runner import ModelRunner
from snaketune.models.hardware import is_out_of_memory
from snaketune.tokens.store import Tokens

TOKENS_PER_PASS = {"cpu": 2048, "cuda": 8192}
PADDED_SHARE = 0.25
"""Of those, for a padded batch, whose every token may get a whole row of logits."""


def summed_log_probs(
    runner: ModelRunner, sequences: Sequence[Tokens], advance: Callable[[int], None] = lambda _: None
) -> np.ndarray:
    """Return, for each sequence, the log-probability of all its trained tokens."""
    found = token_log_probs(runner, sequences, advance)
    return np.array([found[index].sum(dtype=np.float64) for index in range(len(sequences))])


@torch.no_grad()
def token_log_probs(
    runner: ModelRunner,
    sequences: Sequence[Tokens],
    advance: Callable[[int], None] = lambda _: None,
    temperature: float = 1.0,
    rank: int = 0,
    ranks: int = 1,
) -> dict[int, np.ndarray]:
    """Return the trained tokens' log-probabilities, by the sequence's number. A pass that runs out of memory is halved.

    One of several `ranks` takes its share of the passes.
    """
    found: dict[int, np.ndarray] = {}
    passes = _passes(runner, sequences, ranks) if sequences else []
    if runner.is_sharded:  # its ranks must make as many passes, so the last one is repeated, and none is halved
        passes += passes[-1:] * (-len(passes) % ranks)
    waiting = passes[rank::ranks][::-1]
    while waiting:
        members = waiting.pop()
        batch = [sequences[index] for index in members]
        try:
            scores = forward.log_probs(runner, batch, temperature=temperature).log_probs.cpu().numpy()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error) or len(members) == 1 or runner.is_sharded:
                raise
            waiting += members[: len(members) // 2], members[len(members) // 2 :]
            continue
        counts = [np.count_nonzero(sequence.trained) for sequence in batch]
        found.update(zip(members, np.split(scores, np.cumsum(counts[:-1], dtype=int)), strict=True))
        advance(len(members))
    return found


def _passes(runner: ModelRunner, sequences: Sequence[Tokens], ranks: int) -> list[list[int]]:
    size = TOKENS_PER_PASS[runner.device.type]
    if ranks > 1:
        size = min(size, sum(len(sequence.ids) for sequence in sequences) // ranks + 1)
    if runner.shares_prefixes:
        rules = batching.rules_for(runner.inner.config)
        return [members for members, _ in batching.passes(sequences, True, size, rules)]
    order, batches = sorted(range(len(sequences)), key=lambda index: -len(sequences[index].ids)), []
    while order:
        rows = max(1, int(PADDED_SHARE * size) // len(sequences[order[0]].ids))
        batches.append(order[:rows])
        del order[:rows]
    return batches
