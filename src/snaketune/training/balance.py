"""Divides a step's sequences into parts of equal work, and keeps those that share a prefix together where it can."""

import heapq
from collections.abc import Sequence

import numpy as np

from snaketune.tokens import tree as trees

CLOSE = 1.015
"""The search ends once the largest part is within this factor of the mean."""
PIECES = (1, 2, 3, 4, 5, 6, 8, 16)
"""For each part, tried in turn. Finer ones would cost more to search than they could gain."""


def divide(paths: Sequence[np.ndarray], parts: int) -> list[list[int]]:
    """Return the numbers of each part's paths, so that the largest part's tree is small. Empty parts are left out.

    Sorted, the paths are cut into pieces where they share least, and the pieces are dealt out. More pieces even the
    parts out better, and repeat more prefixes. The number that gives the smallest largest part is taken.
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
    for wanted in (parts * each for each in PIECES):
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
    """Give each piece a part: the largest first to the lightest part, and then by exchanges that even two parts out."""
    count, sizes = len(sizes), np.pad(sizes, (0, parts))  # an exchange for a part's empty piece is a move
    owners, loads = np.arange(-count, parts), np.zeros(parts, np.int64)
    for piece in np.argsort(-sizes[:count], kind="stable"):
        owners[piece] = loads.argmin()
        loads[owners[piece]] += sizes[piece]
    for _ in range(4 * parts):
        if loads.max() <= CLOSE * loads.mean():
            break
        own = np.flatnonzero((owners == loads.argmax()) | (owners == loads.argmin()))
        moved = sizes[own, None] - sizes
        gains = moved * (loads[owners[own], None] - loads[owners] - moved)  # half the fall in the sum of squares
        row, other = np.unravel_index(gains.argmax(), gains.shape)
        if gains[row, other] <= 0:
            break
        loads[owners[own[row]]] -= moved[row, other]
        loads[owners[other]] += moved[row, other]
        owners[[own[row], other]] = owners[[other, own[row]]]
    return owners[:count]
