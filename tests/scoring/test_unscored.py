"""The one rule for rows without a score."""

import math

import pytest
from scripted import replied

from snaketune.errors import UserError
from snaketune.scoring import unscored
from snaketune.scoring.metric import ScoreSpec

pytestmark = pytest.mark.unit

SCORES = [0.5, "step_raised", "timed_out", "too_long", "no_reference"]


def column(name, scores, weight=1, row=None):
    trajectories = [replied("", row=row, place=f"rows:{number}") for number in range(len(scores))]
    return unscored.ScoreColumn(ScoreSpec(name, {}, 30, weight=weight), None, trajectories, scores)


def test_an_eval_stores_the_worst_only_for_a_replys_own_fault():
    assert column("exact_match", SCORES).with_faults_at_worst() == [0.5, 0, 0, "too_long", "no_reference"]
    assert column("mine.py:f", [-2, *SCORES[1:]]).with_faults_at_worst() == [-2, -2, *SCORES[2:]]


def test_every_missing_row_stands_at_the_worst_where_there_is_one():
    assert column("false_calls", SCORES, -1).with_missing_at_worst() == [0.5, 1, 1, 1, "no_reference"]
    assert column("mine.py:f", SCORES).with_missing_at_worst() == SCORES


@pytest.mark.parametrize(
    ("name", "weight", "worst"),
    [("mine.py:f", 1, 0.25), ("mine.py:f", -1, 0.5), ("exact_match", 1, 0), ("environment", 1, 0)],
)
def test_a_reward_that_fails_never_pays(name, weight, worst):
    scores = [0.25, 0.5, "timed_out", "not_applicable", *["timed_out"] * 4]
    found = column(name, scores, weight, {"environment": {"name": "medication"}}).as_rewards(4)
    assert found == pytest.approx([0.25, 0.5, worst, *[math.nan] * 5], nan_ok=True)


def test_a_total_needs_every_score_that_applies():
    columns = {"a": column("a", [1, 1, 1], 2), "b": column("b", [0.5, "not_applicable", "timed_out"], -1)}
    assert [unscored.weighted_sum(columns, index) for index in range(3)] == [1.5, 2, None]


def test_nan_names_its_row():
    with pytest.raises(UserError, match="rows:1: mine.py:f returned NaN"):
        column("mine.py:f", [1, "not_finite"]).require_finite()
