"""Mixes a model's datasets: how many rows of each an epoch holds, by the weights of `data` and by `replay`."""

import heapq
from collections.abc import Iterable, Iterator

import numpy as np

from snaketune.config.models import Model
from snaketune.data.splits import digest
from snaketune.tokens.encoding import Encoded


def sample_of_windows(results: Iterable[tuple[str, Encoded]], limit: int, seed: int) -> Iterator[tuple[str, Encoded]]:
    """Draw so many windows, since a few long texts may have far more. A row with a fault passes, to be counted."""
    faulty = []

    def sound() -> Iterator[tuple[str, Encoded]]:
        for result in results:
            if result[1].fault:
                faulty.append(result)
            else:
                yield result

    yield from heapq.nsmallest(limit, sound(), key=lambda each: digest([seed, each[1].sequences[0].ids]))
    yield from faulty


def rows_per_epoch(rows: dict[str, int], model: Model) -> dict[str, int]:
    """Return the rows of each dataset in an epoch, given the `rows` that each has.

    Weights are shares of an epoch. The dataset with most rows for its weight is seen once; the others repeat.
    """
    scale = max(rows[name] / (weight or rows[name]) for name, weight in model.data.items())
    own = {name: max(rows[name], round(scale * (weight or 0))) for name, weight in model.data.items()}
    epoch = sum(own.values()) / (1 - sum(model.replay.values()))
    return own | {name: max(rows[name], round(epoch * share)) for name, share in model.replay.items()}


def copies(total: int, rows: int) -> np.ndarray:
    """Return how often each of so many rows occurs, for `total` in all, as evenly as can be."""
    return np.diff(np.arange(rows + 1) * total // max(rows, 1))
