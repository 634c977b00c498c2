"""A step's units, cut into forward passes and divided among the ranks."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from snaketune.compute import batching
from snaketune.tokens import tree as trees
from snaketune.tokens.store import Tokens

IDLE = Tokens(np.zeros(2, np.uint32), np.array([0, 1], np.uint8))
"""What a rank computes when it must make a pass and has no row for it."""


class Pass(NamedTuple):
    """What one forward pass computes."""

    members: list[int]
    """The numbers of its units."""
    sequences: list[Tokens]
    tree: trees.Tree | None

    @property
    def tokens(self) -> int:
        return len(self.tree.ids) if self.tree else len(self.sequences) * max(len(s.ids) for s in self.sequences)


@dataclass
class Cutter:
    """Cuts a batch's units into passes."""

    units: list[list[Tokens]]
    share: bool
    rules: trees.Rules

    def among(self, ranks: int, size: int) -> tuple[list[list[list[int]]], int]:
        """Divide the units among ranks. Gives each rank's passes, the largest first, and the tokens of them all."""
        passes = batching.passes_of_units(self.units, self.share, size, self.rules) if self.units else []
        if self.share and 0 < len(passes) < ranks:
            size = sum(tokens for _, tokens in passes) * 9 // (8 * ranks)
            passes = batching.passes_of_units(self.units, True, size, self.rules)
        shares: list[list[list[int]]] = [[] for _ in range(ranks)]
        loads = [0] * ranks
        for members, tokens in sorted(passes, key=lambda each: -each[1]):
            rank = loads.index(min(loads))
            shares[rank].append(members)
            loads[rank] += tokens
        return shares, sum(loads)

    def made(self, members: list[int]) -> Pass:
        """Build the pass of these units."""
        sequences = [sequence for index in members for sequence in self.units[index]] or [IDLE]
        return Pass(members, sequences, trees.build(sequences, self.rules) if self.share else None)


def halves(members: list[int]) -> list[list[int]]:
    """Cut a pass in two. Related units stand side by side, and mostly stay so."""
    return [members[: len(members) // 2], members[len(members) // 2 :]] if len(members) > 1 else [members]
