"""Merges sequences into a prefix tree, flattened depth first, so that each shared token is computed once.

Sorted, a sequence adds to the tree only what follows its common prefix with the one before: one segment. A token's
position is its depth, and it attends to the path of its segment. Unrelated sequences are separate branches, so this
is also the packer, and there is no padding.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from snaketune.tokens.store import Tokens

PASS_COST = 64
"""What one more pass costs, in tokens: it reads every weight and adds to every gradient again."""
REACH = 16
"""A pass's paths, laid end to end, are at most this many times its budget. Attention gathers keys along them."""
PADDED_REACH = 3
"""The same for padded paths. Layers that run on those keep their activations for every place."""
LONG = 1 << 31
"""Added to a long sequence's first token, so that it shares nothing with a short one."""


@dataclass(frozen=True)
class Rules:
    """What a model or a loss asks of its trees."""

    whole: bool = False
    """Tokens from which nothing is predicted are computed too, since a balance loss counts them."""
    long_above: int | None = None
    """Longer sequences get other rotary frequencies, from their first token on."""
    padded: bool = False
    """Some layers run on the paths, padded to the longest."""

    def is_long(self, sequence: Tokens) -> bool:
        return self.long_above is not None and len(sequence.ids) > self.long_above


USUAL = Rules()


@dataclass(frozen=True)
class Tree:
    """A prefix tree of tokens, as flat arrays with an entry for each node."""

    ids: np.ndarray
    positions: np.ndarray
    segments: list[tuple[int, int]]
    """For each: its own tokens, and the length of its path from the root, those included."""
    paths: np.ndarray
    """The nodes of each segment's path, one path after another."""
    target_nodes: np.ndarray
    """The node that predicts each target, in the order of the sequences given. A node may occur several times."""
    target_ids: np.ndarray
    rows_through: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int64))
    """For each node, the sequences that hold it."""
    long: np.ndarray = field(default_factory=lambda: np.zeros(0, bool))
    """For each node, whether those sequences are long ones."""


def inputs_of(sequence: Tokens, rules: Rules = USUAL) -> np.ndarray:
    """Return the tokens that something is predicted from: all before the last trained one."""
    ids = sequence.ids if rules.whole else sequence.ids[: np.flatnonzero(sequence.trained)[-1]]
    return np.concatenate((ids[:1] + np.uint32(LONG), ids[1:])) if rules.is_long(sequence) else ids


def common_prefix(first: np.ndarray, second: np.ndarray) -> int:
    """Count the tokens with which both begin."""
    length = min(len(first), len(second))
    different = first[:length] != second[:length]
    at = int(different.argmax()) if length else 0
    return at if length and different[at] else length


def sort(paths: Sequence[np.ndarray]) -> tuple[list[int], list[int]]:
    """Return an order that puts related paths side by side, and what each shares with the one before it."""
    order = sorted(range(len(paths)), key=lambda index: paths[index].tobytes())
    shared = [common_prefix(paths[before], paths[after]) for before, after in zip(order, order[1:], strict=False)]
    return order, [0, *shared]


def build(sequences: Sequence[Tokens], rules: Rules = USUAL) -> Tree:
    """Merge sequences into one tree."""
    inputs = [inputs_of(sequence, rules) for sequence in sequences]
    ids, positions, long, visits = [], [], [], []
    segments: list[tuple[int, int]] = []
    paths: list[np.ndarray] = []
    nodes: list[np.ndarray] = [np.zeros(0, np.int64)] * len(sequences)
    path, size = nodes[0], 0
    for index, shared in zip(*sort(inputs), strict=True):
        length = len(inputs[index])
        path = np.concatenate((path[:shared], np.arange(size, size + length - shared)))
        nodes[index] = path[np.flatnonzero(sequences[index].trained) - 1]
        visits.append(path)
        if length > shared:
            ids.append(inputs[index][shared:])
            long.append(np.full(length - shared, rules.is_long(sequences[index])))
            positions.append(np.arange(shared, length))
            if segments and shared == segments[-1][1]:  # it continues the segment before
                segments[-1], paths[-1] = (segments[-1][0] + length - shared, length), path
            else:
                segments.append((length - shared, length))
                paths.append(path)
            size += length - shared
    targets = [sequence.ids[sequence.trained != 0] for sequence in sequences]
    flat = [np.concatenate(part).astype(np.int64) for part in (ids, positions, paths, nodes, targets)]
    through = np.bincount(np.concatenate(visits))
    return Tree(flat[0] % LONG, flat[1], segments, flat[2], flat[3], flat[4], through, np.concatenate(long))


def pass_limit(budget: int, longest: int) -> int:
    """Return the most tokens that a pass may hold: the budget, unless the longest sequence needs more."""
    return max(budget, longest + longest // 8)


def cut(sequences: Sequence[Tokens], budget: int, rules: Rules = USUAL) -> list[tuple[list[int], int]]:
    """Divide sequences most cheaply into trees of `budget` tokens at most. Return each one's sequences and size.

    A cut costs the prefix that both sides then compute, so cuts fall between unrelated branches where they can.
    No sequence is split, so the budget is never below the longest one, and an eighth more for its side branches.
    """
    inputs = [inputs_of(sequence, rules) for sequence in sequences]
    order, shared = sort(inputs)
    added = np.cumsum([0] + [len(inputs[index]) - common for index, common in zip(order, shared, strict=False)])
    repeated, lengths = np.array(shared), np.array([len(inputs[index]) for index in order])
    walked = np.concatenate(([0], lengths.cumsum()))
    cost, start = np.zeros(len(order) + 1, np.int64), [0] * (len(order) + 1)
    first, allowed = 0, pass_limit(budget, max(map(len, inputs)))
    for end in range(1, len(order) + 1):
        while added[end] - added[first] + repeated[first] > allowed:
            first += 1
        first = max(first, int(np.searchsorted(walked, walked[end] - REACH * allowed)))
        while rules.padded and (end - first) * lengths[first:end].max() > PADDED_REACH * allowed:
            first += 1
        options = cost[first:end] + added[end] - added[first:end] + repeated[first:end] + PASS_COST
        start[end] = first + int(options.argmin())
        cost[end] = options.min()
    passes, end = [], len(order)
    while end:
        passes.append((order[start[end] : end], int(added[end] - added[start[end]] + repeated[start[end]])))
        end = start[end]
    return passes[::-1]
