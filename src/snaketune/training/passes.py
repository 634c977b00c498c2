"""A step's units, cut into forward passes and divided among the ranks."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from snaketune.compute import batching
from snaketune.tokens import tree as trees
from snaketune.tokens.store import Tokens
from snaketune.training import balance

SLACK = 1.05
"""For the prefixes that more passes repeat."""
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
        if passes and ranks > 1:
            passes = self._even(passes, ranks, size)
        shares: list[list[list[int]]] = [[] for _ in range(ranks)]
        loads = [0] * ranks
        for members, tokens in sorted(passes, key=lambda each: -each[1]):
            rank = loads.index(min(loads))
            shares[rank].append(members)
            loads[rank] += tokens
        return shares, sum(loads)

    def busy(self, ranks: int, size: int) -> float:
        """Return the share of a step for which the average rank computes, if each takes as long for a token."""
        shares, tokens = self.among(ranks, size)
        return tokens / ranks / max(sum(self.made(members).tokens for members in share) for share in shares)

    def _even(self, alone: list[tuple[list[int], int]], ranks: int, size: int) -> list[tuple[list[int], int]]:
        """Cut anew, into as many passes of one size for each rank. Under FSDP ranks wait for each other in each."""
        if not self.share:
            rounds = math.ceil(len(alone) / ranks)
            return batching.passes_of_units(
                self.units, False, math.ceil(len(self.units) / (rounds * ranks)), self.rules
            )
        paths = [batching.path_of(unit, self.rules).astype(np.int64) for unit in self.units]
        room = trees.pass_limit(size, max(map(len, paths))) * ranks
        rounds = min(math.ceil(len(alone) / ranks), math.ceil(SLACK * sum(tokens for _, tokens in alone) / room))
        for parts in (ranks * rounds, ranks * (rounds + 1)):
            found = [
                ([part[number] for number in members], tokens)
                for part in balance.divide(paths, parts)
                for members, tokens in batching.passes_of_units([self.units[n] for n in part], True, size, self.rules)
            ]
            if len(found) <= parts:
                break
        return found

    def made(self, members: list[int]) -> Pass:
        """Build the pass of these units."""
        sequences = [sequence for index in members for sequence in self.units[index]] or [IDLE]
        return Pass(members, sequences, trees.build(sequences, self.rules) if self.share else None)


def halves(members: list[int]) -> list[list[int]]:
    """Cut a pass in two. Related units stand side by side, and mostly stay so."""
    return [members[: len(members) // 2], members[len(members) // 2 :]] if len(members) > 1 else [members]
