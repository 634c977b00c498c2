"""Chooses the prefixes that the KV cache holds once for several prompts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from snaketune.tokens import tree as trees

COST = 256
"""Of one more prefix, in tokens: reading so many takes about as long as the call that attends to it."""
LEAST_SAVED = 0.25
"""Of the prompts' tokens. Below it nothing is shared, since each layer then has two results to join."""


class Shared(NamedTuple):
    """The start of a prompt that is also the start of a prefix."""

    prefix: int
    """It is named by a prompt that has all of it."""
    length: int


def plan(prompts: Sequence[Sequence[int]], rows: Sequence[int]) -> dict[int, Shared]:
    """Give some of these rows one prefix each, so that the cache holds as few tokens as it can."""
    paths = [np.array(prompts[row], np.uint32) for row in rows]
    order, common = trees.sort(paths)
    # Runs of sorted prompts nest as their prefixes do. Each open run has its prefix's length, its first prompt,
    # and the best that its closed inner runs can do: the tokens saved, and the runs that save them.
    stack: list[tuple[int, int, int, list[tuple[int, int, int]]]] = [(0, 0, 0, [])]
    for end, length in enumerate([*common[1:], 0], 1):
        first, saved, runs = end - 1, 0, list[tuple[int, int, int]]()
        while stack[-1][0] > length:
            depth, first, earlier, before = stack.pop()
            whole = (end - first - 1) * depth - COST
            before.extend(runs)
            saved, runs = (whole, [(first, end, depth)]) if whole > earlier + saved else (earlier + saved, before)
        if stack[-1][0] == length:
            _, first, earlier, before = stack.pop()
            before.extend(runs)
            saved, runs = earlier + saved, before
        stack.append((length, first, saved, runs))
    ((_, _, saved, runs),) = stack
    if saved < LEAST_SAVED * sum(map(len, paths)):
        return {}
    return {rows[order[n]]: Shared(rows[order[first]], depth) for first, end, depth in runs for n in range(first, end)}


def match(prompt: Sequence[int], held: dict[int, np.ndarray]) -> Shared | None:
    """Find the prefix of which a prompt has the most, if that is half of it or more."""
    ids = np.array(prompt)
    found = (Shared(name, trees.common_prefix(ids, path)) for name, path in held.items())
    return max(
        (each for each in found if 2 * each.length >= len(held[each.prefix])),
        key=lambda each: each.length,
        default=None,
    )
