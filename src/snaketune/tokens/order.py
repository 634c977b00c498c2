"""Orders an epoch's rows: small groups that share a prefix, the groups spread evenly.

It depends on the rows, the seed and the epoch alone, so a resumed run and every rank see the same steps.
"""

import math
from functools import cached_property

import numpy as np

from snaketune.config.models import Model
from snaketune.tokens import tree
from snaketune.tokens.store import TokenRows, Tokens

WORTH_SHARING = 16
"""Rows count as closer relatives only if they share this many more tokens, and an eighth more.

Below that they are shuffled: sorting a database's questions by their first words saves little and narrows a step.
"""


class Schedule:
    """The rows that each optimizer step holds."""

    def __init__(self, rows: TokenRows, model: Model, seed: int) -> None:
        self.rows, self.rows_per_step, self.group_size = rows, model.rows_per_step, model.rows_per_group
        self.seed, self.shuffles = model.train.get("data_seed", seed), model.shuffle
        self.steps_per_epoch = math.ceil(int(rows.copies.sum()) / self.rows_per_step)
        by_epochs = math.ceil(model.setting("num_train_epochs") * self.steps_per_epoch)
        self.steps: int = model.setting("max_steps") if model.setting("max_steps") > 0 else by_epochs
        self._epoch: tuple[int, np.ndarray] | None = None

    def rows_of(self, step: int) -> list[int]:
        epoch, within = divmod(step, self.steps_per_epoch)
        if self._epoch is None or self._epoch[0] != epoch:
            self._epoch = epoch, self._order(np.random.default_rng([self.seed, epoch]))
        return self._epoch[1][within * self.rows_per_step : (within + 1) * self.rows_per_step].tolist()

    def sequences_of(self, step: int) -> list[Tokens]:
        return [sequence for row in self.rows_of(step) for sequence in self.rows[row]]

    @cached_property
    def _sorted(self) -> tuple[np.ndarray, np.ndarray]:
        order, shared = tree.sort([self.rows[row][-1].ids for row in range(len(self.rows))])
        return np.array(order), np.array(shared)

    def _order(self, random: np.random.Generator) -> np.ndarray:
        copies = self.rows.copies
        if not self.shuffles:
            return np.repeat(np.arange(len(copies)), copies)
        if self.group_size == 1:
            return random.permutation(np.repeat(np.arange(len(copies)), copies))
        order, shared = self._sorted
        groups, places, left = [], [], []
        # Each repeat of a weighted dataset is grouped apart, or a row would be grouped with its own copies.
        for copy in range(int(copies.max())):
            present = np.flatnonzero(copies[order] > copy)
            between = np.minimum.reduceat(shared[: present[-1] + 1], np.concatenate(([0], present[:-1] + 1)))
            grouped, at, spare = self._group(order[present], between, random)
            groups.append(grouped)
            places.append(at)
            left.append(spare)
        spread = np.concatenate(groups)[np.argsort(np.concatenate(places), kind="stable")]
        return np.concatenate((spread.ravel(), random.permutation(np.concatenate(left))))

    def _group(
        self, rows: np.ndarray, shared: np.ndarray, random: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return one branch's full groups, a place from 0 to 1 in the epoch for each, and the rows left over.

        Deeper branches group their own rows first. A branch's groups are then set at even distances, so that any
        stretch of the epoch draws on as many branches as it can.
        """
        size = self.group_size
        common = int(shared[1:].min()) if len(rows) > 1 else 0
        starts = np.flatnonzero(np.concatenate(([True], shared[1:] < common + max(WORTH_SHARING, common // 8))))
        ends = np.append(starts[1:], len(rows))
        large = ends - starts >= size
        groups, places = [], []
        # Relatives too few to fill a group still stay side by side.
        spare = [rows[start:end] for start, end in zip(starts[~large].tolist(), ends[~large].tolist(), strict=True)]
        for start, end in zip(starts[large].tolist(), ends[large].tolist(), strict=True):
            grouped, at, left = self._group(rows[start:end], shared[start:end], random)
            groups.append(grouped)
            places.append(at)
            spare.append(left)
        pool = np.concatenate([spare[index] for index in random.permutation(len(spare))])
        full = len(pool) // size
        groups.append(pool[: full * size].reshape(full, size))
        places.append(random.random(full))
        ranks = np.argsort(np.argsort(np.concatenate(places)))
        return np.concatenate(groups), (ranks + random.random()) / max(len(ranks), 1), pool[full * size :]
