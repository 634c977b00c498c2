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
    part: slice = slice(None),
) -> dict[int, np.ndarray]:
    """Return the trained tokens' log-probabilities, by the sequence's number. A pass that runs out of memory is halved.

    `part` takes some of the passes, for one of several processes.
    """
    found: dict[int, np.ndarray] = {}
    waiting = _passes(runner, sequences)[part][::-1] if sequences else []
    while waiting:
        members = waiting.pop()
        batch = [sequences[index] for index in members]
        try:
            scores = forward.log_probs(runner, batch, temperature=temperature).log_probs.cpu().numpy()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error) or len(members) == 1 or hasattr(runner.model, "reshard"):
                raise  # ranks that hold shards must make the same passes
            waiting += members[: len(members) // 2], members[len(members) // 2 :]
            continue
        counts = [np.count_nonzero(sequence.trained) for sequence in batch]
        found.update(zip(members, np.split(scores, np.cumsum(counts[:-1], dtype=int)), strict=True))
        advance(len(members))
    return found


def _passes(runner: ModelRunner, sequences: Sequence[Tokens]) -> list[list[int]]:
    size = TOKENS_PER_PASS[runner.device.type]
    if runner.shares_prefixes:
        rules = batching.rules_for(runner.inner.config)
        return [members for members, _ in batching.passes(sequences, True, size, rules)]
    order, batches = sorted(range(len(sequences)), key=lambda index: -len(sequences[index].ids)), []
    while order:
        rows = max(1, int(PADDED_SHARE * size) // len(sequences[order[0]].ids))
        batches.append(order[:rows])
        del order[:rows]
    return batches
