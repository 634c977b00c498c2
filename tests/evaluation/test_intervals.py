"""Intervals of a metric, and of a paired difference."""

import random

import numpy as np
import pytest

from snaketune.evaluation import aggregate, intervals
from snaketune.evaluation.compare import Comparison
from snaketune.evaluation.table import Column, by_id
from snaketune.scoring.metric import Metric, built_in_metrics


def change(ours, theirs, metric):
    return Comparison(*(Column.from_rows(by_id(side), metric) for side in (ours, theirs))).change()


@pytest.mark.parametrize("size", [pytest.param(1, marks=pytest.mark.slow), 8])
def test_intervals_cover_the_truth_95_times_in_100(size):
    draw, covered, groups = np.random.default_rng(0), np.zeros(2), np.repeat(np.arange(200 // size), size).tolist()
    for _ in range(2000):
        shares = draw.random(200) < draw.beta(1.2, 2.8, 200 // size).repeat(size)
        losses = draw.gamma(4, 0.5, 200 // size).repeat(size) * draw.gamma(9, 1 / 9, 200)
        share = intervals.for_share(shares.astype(float).tolist(), groups)
        mean = intervals.for_mean(losses.tolist(), draw.integers(1, 30, 200).tolist(), groups)
        covered += [share.low <= 0.3 <= share.high, mean.low <= 2 <= mean.high]
    assert all(0.93 <= rate <= 0.97 for rate in covered / 2000), covered / 2000


@pytest.mark.parametrize("size", [pytest.param(1, marks=pytest.mark.slow), 8])
def test_paired_intervals_cover_the_true_difference_95_times_in_100(size):
    draw, covered = np.random.default_rng(1), np.zeros(2)
    for _ in range(1000):
        hardness, gain = (draw.random(200 // size).repeat(size) for _ in range(2))
        luck, tokens = draw.random(200), draw.integers(1, 30, 200).tolist()
        sides = [
            [
                {"scores": {"right": float(right), "loss": loss}, "group": row // size, "tokens": tokens[row]}
                for row, (right, loss) in enumerate(zip(rights, losses, strict=True))
            ]
            for rights, losses in (
                (luck < 0.6 * hardness + 0.3 * gain, 3 * hardness + gain + draw.random(200)),
                (luck < 0.6 * hardness, 3 * hardness + draw.random(200)),
            )
        ]
        found = [(change(*sides, metric), truth) for metric, truth in (("right", 0.15), ("loss", 0.5))]
        covered += [each["low"] <= truth <= each["high"] for each, truth in found]
    assert all(0.93 <= rate <= 0.97 for rate in covered / 1000), covered / 1000


@pytest.mark.unit
def test_pairing_finds_a_small_steady_gain_and_calls_a_shuffle_noise():
    draw = random.Random(0)
    losses = [draw.uniform(1, 5) for _ in range(50)]
    first, steady, shuffled = (
        [{"scores": {"loss": loss}, "group": row, "tokens": 1} for row, loss in enumerate(column)]
        for column in (losses, [x - draw.uniform(0, 0.1) for x in losses], [x - 0.05 for x in draw.sample(losses, 50)])
    )
    assert [change(other, first, "loss")["noise"] for other in (steady, shuffled)] == [False, True]


def scored(metric, scores):
    return aggregate.summarize(
        "e", [{"scores": {metric: each}, "group": row} for row, each in enumerate(scores)], metric
    )


@pytest.mark.unit
def test_a_metric_says_whether_it_is_a_share_and_otherwise_its_scores_do(monkeypatch):
    monkeypatch.setitem(built_in_metrics(), "calls", Metric(len, is_share=False))
    highs = [scored(metric, [1, 1, 1, 0])["high"] for metric in ("exact_match", "mine.py:f", "calls")]
    assert highs == pytest.approx([0.9544, 0.9544, 2.1666], abs=1e-3)
    assert scored("length", [0.9, 1, 0.7])["high"] == 1 < scored("mine.py:f", [0.9, 1, 0.7])["high"]


@pytest.mark.unit
def test_students_t_is_that_of_the_tables():
    assert [intervals.student(n) for n in (1, 5, 30)] == pytest.approx([12.706205, 2.570582, 2.042272], abs=1e-6)
