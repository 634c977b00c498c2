"""Divides a step's sequences into parts of equal work, and keeps those that share a prefix together where it can."""

import heapq
from collections.abc import Sequence

import numpy as np

from snaketune.tokens import tree as trees

CLOSE = 1.015
"""The search ends once the largest part is within this factor of the mean."""
MOST_PIECES = 16
"""For each part. Finer pieces would cost more to search than they could gain."""


def divide(paths: Sequence[np.ndarray], parts: int) -> list[list[int]]:
    """Return the numbers of each part's paths, so that the largest part's tree is small. Empty parts are left out.

    Sorted, the paths are cut into pieces where they share least, and the pieces are dealt out. More pieces even the
    parts out better, and repeat more prefixes. Their number is doubled until that no longer pays.
    """
    order, common = trees.sort(paths)
    shared = np.array(common)
    added = np.concatenate(([0], np.cumsum([len(paths[index]) for index in order] - shared)))
    root = int(shared[1:].min()) if len(order) > 1 else 0

    def tokens(first: int, end: int) -> int:
        """Of a piece, less the prefix that every part computes."""
        return int(added[end] - added[first] + shared[first]) - root

    def tree_size(pieces: list[tuple[int, int]]) -> int:
        joins = (shared[end : first + 1].min() for (_, end), (first, _) in zip(pieces, pieces[1:], strict=False))
        return sum(tokens(*piece) + root for piece in pieces) - int(sum(joins))

    divisible, single = [(0, 0, len(order))], list[tuple[int, int]]()
    best: tuple[float, list[list[tuple[int, int]]]] = (np.inf, [])
    for wanted in (parts << doubling for doubling in range(MOST_PIECES.bit_length())):
        while divisible and len(divisible) + len(single) < wanted:
            _, first, end = heapq.heappop(divisible)
            if end - first == 1:
                single.append((first, end))
                continue
            weakest = first + 1 + np.flatnonzero(shared[first + 1 : end] == shared[first + 1 : end].min())
            cut = int(weakest[np.abs(2 * added[weakest] - added[first] - added[end]).argmin()])
            for piece in ((first, cut), (cut, end)):
                heapq.heappush(divisible, (-tokens(*piece), *piece))
        pieces = sorted([*single, *(each[1:] for each in divisible)])
        owners = _deal(np.array([tokens(*piece) for piece in pieces]), parts)
        dealt = [[pieces[number] for number in np.flatnonzero(owners == part)] for part in np.unique(owners)]
        sizes = list(map(tree_size, dealt))
        best = min(best, (max(sizes), dealt), key=lambda each: each[0])
        if not divisible or max(sizes) * parts <= CLOSE * sum(sizes):
            break
    return [[index for first, end in pieces for index in order[first:end]] for pieces in best[1]]


def _deal(sizes: np.ndarray, parts: int) -> np.ndarray:
    """Give each piece a part: the largest first to the lightest part, and then by exchanges with the heaviest."""
    owners, loads = np.zeros(len(sizes), np.int64), np.zeros(parts, np.int64)
    for piece in np.argsort(-sizes, kind="stable"):
        owners[piece] = loads.argmin()
        loads[owners[piece]] += sizes[piece]
    for _ in range(4 * parts):
        own = np.flatnonzero(owners == (heaviest := loads.argmax()))
        if not len(own):
            break
        moved = sizes[own, None] - sizes
        gains = np.minimum(moved, loads[heaviest] - loads[owners] - moved)
        row, other = np.unravel_index(gains.argmax(), gains.shape)
        if gains[row, other] <= 0:
            break
        loads[heaviest] -= moved[row, other]
        loads[owners[other]] += moved[row, other]
        owners[own[row]], owners[other] = owners[other], heaviest
    return owners
