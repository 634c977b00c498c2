"""The intervals of metrics of a whole set, in seeded simulations: samples from populations whose values are known."""

import json
import time
from functools import lru_cache

import numpy as np
import pytest
from scipy.special import expit, logit
from scripted import labelled, replied

from snaketune.evaluation import bootstrap
from snaketune.scoring.metric import built_in_metrics
from snaketune.scoring.set_metrics import add_up

slow = pytest.mark.slow


@lru_cache(maxsize=1)
def population(metric, labels, skew, accuracy, temperature, size, rows):
    """Two models' counts on the same rows, and their values. The second is weaker, and less sure than it should be.

    A label's share falls with its rank to the power `skew`. Rows of a group of `size` are about as hard. Below a
    `temperature` of 1, the first model is too sure.
    """
    draw, shares = np.random.default_rng(0), np.arange(1.0, labels + 1) ** -skew
    right, luck = draw.choice(labels, rows, p=shares / shares.sum()), draw.random(rows)
    ease = draw.beta(3 * accuracy, 3 * (1 - accuracy), rows // size).repeat(size).clip(1e-6, 1 - 1e-6)
    wrong, sides, known = (right + draw.integers(1, min(4, labels), rows)) % labels, [], built_in_metrics()[metric]
    for shift, scale in ((0, temperature), (-0.5, 1.3)):
        chance, luck = expit(logit(ease) + shift), np.where(draw.random(rows) < 0.3, draw.random(rows), luck)
        given, sure = np.where(luck < chance, right, wrong).tolist(), expit(logit(chance) / scale).tolist()
        if metric == "field_f1":
            made = (replied(fields(a, b), fields(b, b)) for a, b in zip(given, right.tolist(), strict=True))
        else:
            made = map(labelled, map(str, given), map(str, right.tolist()), sure)
        sides.append(list(map(known.score, made)))
    return sides, [known.aggregate.value(add_up(side)) for side in sides]


def fields(label, right):
    return json.dumps({"intent": label, "slots": {f"s{n}": right + (n > 0) * label for n in range(label % 4)}})


def coverage(metric, rows, labels, skew, accuracy, temperature, size, times, among):
    """Returns how often the first model's interval holds its true value, and how often the paired one does."""
    sides, truths = population(metric, labels, skew, accuracy, temperature, size, among)
    aggregate, draw, covered = built_in_metrics()[metric].aggregate, np.random.default_rng(1), np.zeros(2)
    groups = np.arange(rows // size).repeat(size).tolist()
    for _ in range(times):
        taken = (draw.integers(among // size, size=(rows // size, 1)) * size + np.arange(size)).ravel().tolist()
        drawn = [[side[row] for row in taken] for side in sides]
        values = [aggregate.value(add_up(side)) for side in drawn]
        one = bootstrap.for_value(aggregate, values[0], drawn[0], groups)
        paired = bootstrap.for_difference(aggregate, values, drawn, groups)
        covered += [one.low <= truths[0] <= one.high, paired.low <= truths[0] - truths[1] <= paired.high]
    return covered / times


@pytest.mark.parametrize(
    "metric", ["macro_f1", *(pytest.param(m, marks=slow) for m in ("field_f1", "calibration_error"))]
)
def test_intervals_of_a_whole_set_cover_the_truth_95_times_in_100(metric):
    found = coverage(metric, 300, 5, 0, 0.8, 0.5, 1, times=1000, among=10_000)
    assert all(0.93 <= rate <= 0.97 for rate in found), found


# The metric, rows, labels, skew, accuracy, temperature and the size of a group.
CASES = [
    ("macro_f1", 3080, 77, 0, 0.92, 1, 1),
    ("macro_f1", 3080, 77, 1, 0.92, 1, 1),
    ("macro_f1", 3080, 77, 0, 0.92, 1, 8),
    ("macro_f1", 500, 77, 0, 0.8, 1, 1),
    ("macro_f1", 300, 10, 1, 0.8, 1, 1),
    ("macro_f1", 100, 3, 0, 0.9, 1, 1),
    ("macro_f1", 6000, 10, 1, 0.9, 1, 1),
    ("field_f1", 700, 7, 0, 0.92, 1, 1),
    ("field_f1", 400, 7, 0, 0.7, 1, 8),
    ("calibration_error", 3080, 77, 0, 0.92, 1, 1),
    ("calibration_error", 3080, 77, 0, 0.92, 0.85, 1),
    ("calibration_error", 3080, 77, 0, 0.92, 0.5, 1),
    ("calibration_error", 3080, 77, 0, 0.92, 0.7, 8),
    ("calibration_error", 1000, 5, 0, 0.6, 0.8, 1),
    ("calibration_error", 300, 5, 0, 0.8, 1, 1),
    ("calibration_error", 300, 5, 0, 0.8, 0.5, 1),
]


@slow
@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)))
def test_they_cover_with_many_labels_groups_and_any_calibration(case):
    found = coverage(*case, times=1000, among=200_000)
    print(case, found)
    # 93 to 97, with the error of 1,000 samples: among so many figures, some fall just outside by chance.
    assert all(0.92 <= rate <= 0.98 for rate in found), found


@slow
@pytest.mark.parametrize("metric", ["macro_f1", "calibration_error", "field_f1"])
def test_100000_rows_take_seconds(metric):
    sides, values = population(metric, 77, 0, 0.92, 1, 1, 100_000)
    aggregate, start = built_in_metrics()[metric].aggregate, time.process_time()
    bootstrap.for_value(aggregate, values[0], sides[0], range(100_000))
    bootstrap.for_difference(aggregate, values, sides, range(100_000))
    print(f"{metric}: {time.process_time() - start:.2f} s")
    assert time.process_time() - start < 5


@pytest.mark.unit
def test_a_few_rows_that_are_all_right_prove_little_and_one_unit_nothing():
    aggregate, rows = built_in_metrics()["macro_f1"].aggregate, [{"tp a": 1}, {"tp b": 1}] * 5
    assert bootstrap.for_value(aggregate, 1, rows, range(10)) == pytest.approx((1, 0.722, 1), abs=1e-3)
    assert bootstrap.for_value(aggregate, 1, rows, [0] * 10) == (1, None, None)
    assert bootstrap.for_difference(aggregate, [1, 1], [rows, rows], range(10)).high > 0.2
