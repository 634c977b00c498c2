"""Ranks get all of a step's rows once, in passes that fit, and about as many tokens each."""

import numpy as np
import pytest

from snaketune.tokens import tree
from snaketune.tokens.store import Tokens
from snaketune.training.passes import Cutter

pytestmark = pytest.mark.unit


def step(draw, groups, rows, sides=1):
    """Units of `sides` sequences, in groups that share a prompt after one opening."""

    def words(median):
        return draw.integers(1, 5000, max(1, round(draw.lognormal(np.log(median), 0.4)))).tolist()

    opening = words(15)
    prompts = [opening + words(150) for _ in range(groups)]
    asked = [prompt + words(20) for prompt in prompts for _ in range(rows)]
    return [[Tokens.joined(each, words(40)) for _ in range(sides)] for each in asked]


@pytest.mark.parametrize("seed", range(30))
def test_every_unit_is_computed_once_in_a_pass_that_fits(seed):
    draw = np.random.default_rng(seed)
    ranks, size, share = draw.choice([2, 3, 8]), draw.choice([256, 1024, 16384]), bool(seed % 5)
    units = step(draw, draw.integers(1, 20), draw.integers(1, 6), draw.integers(1, 3))
    units += units[:1] * (seed % 3)
    cutter = Cutter(units, share, tree.USUAL)
    shares, tokens = cutter.among(ranks, size if share else 4)
    passes = [cutter.made(members) for own in shares for members in own]
    assert sorted(number for each in passes for number in each.members) == list(range(len(units)))
    assert tokens == sum(each.tokens for each in passes)
    longest = max(cutter.made([number]).tokens for number in range(len(units)))
    assert all(each.tokens <= tree.pass_limit(size, longest) if share else len(each.members) <= 4 for each in passes)


@pytest.mark.parametrize(("groups", "rows"), [(32, 4), (64, 1), (72, 4), (1, 128)])
@pytest.mark.parametrize("size", [2048, 16384])
def test_eight_ranks_are_busy_and_make_as_many_passes(groups, rows, size):
    cutter = Cutter(step(np.random.default_rng(groups), groups, rows), True, tree.USUAL)
    shares, tokens = cutter.among(8, size)
    assert cutter.busy(8, size) >= 0.95
    assert len(set(map(len, shares))) == 1
    assert groups == 1 or tokens < 1.1 * cutter.among(1, size)[1]
