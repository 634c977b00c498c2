"""Metrics of a whole set where rows are missing, leaked, cut off or abstained on, and a user's that is faulty."""

from pathlib import Path

import pytest
import stored_results
from scripted import labelled, replied, replies, scores

from snaketune.config.releases import Gate, Release
from snaketune.errors import UserError
from snaketune.evaluation import best_model, compare, diff, gates, slices
from snaketune.report import answers
from snaketune.scoring.metric import built_in_metrics

MINE = """
def precision(completions):
    return [{"right": 1} for _ in completions]
precision.aggregate = lambda n: n["right"] / (n["right"] + n["wrong"])

def plain(completions):
    return [1 for _ in completions]
plain.aggregate = lambda n: n.right

def forgetful(completions):
    return [{"right": 1} for _ in completions]
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(MINE)


def line(number, metric, score, **fields):
    return {"place": f"f:{number}", "group": number, "prompt": [], "scores": {metric: score}} | fields


def classified(model, given, metric="macro_f1", probability=0.9):
    """The right labels are a, b, a, b and so on. `?` is too long, `-` abstains, and a capital was trained on."""
    lines = []
    for number, letter in enumerate(given):
        label, right = letter.lower().strip("-"), "ab"[number % 2]
        score = "too_long" if letter == "?" else built_in_metrics()[metric].score(labelled(label, right, probability))
        fields = {"label": label, "reference": right, "probability": probability, "leaked": letter.isupper()}
        lines.append(line(number, metric, score, **fields))
    return stored_results.write(model, lines, {"lower_is_better": ["calibration_error"]})


def figures(result, rival=None, **settings):
    gate = Gate(eval="e", metric=next(iter(result.metrics)), against=rival and rival.folder.name, **settings)
    found = gates.check_gate(gate, result, compare.changes_for_gates(result, rival) if rival else {})
    return [check.as_json() for check in found]


@pytest.mark.unit
def test_a_missing_row_is_a_wrong_one_for_a_gate_and_a_right_one_for_its_rival():
    ours, whole = classified("ours", "ab" * 8 + "????"), classified("whole", "ab" * 9 + "ba")
    (found,) = figures(ours, min=0.9)
    assert (found["value"], found["at_worst"], found["passed"]) == (1, pytest.approx(0.8), False)
    assert figures(ours, whole, max_regression=0)[0]["difference_at_worst"] == pytest.approx(-0.1)
    assert figures(whole, ours, max_regression=0)[0]["difference_at_worst"] == pytest.approx(-0.1)
    release = Release(model=["ours", "whole"], best={"eval": "e", "metric": "macro_f1"})
    assert best_model.choose(release).values == pytest.approx({"ours": 0.8, "whole": 0.9})
    (found,) = figures(classified("sure", "ab" * 9 + "??", "calibration_error"), max=0.15)
    assert (found["value"], found["at_worst"]) == pytest.approx((0.1, 0.19))


@pytest.mark.unit
def test_rows_that_it_trained_on_count_in_no_gate():
    assert figures(classified("m", "AB" * 10 + "ab" * 3 + "ba" * 3), min=0.7)[0]["value"] == 0.5
    lines = [line(n, "mine.py:precision", {"right" if n < 30 else "wrong": 1}, leaked=n < 20) for n in range(40)]
    result = stored_results.write("m", lines)
    assert (result.metrics["mine.py:precision"]["value"], figures(result, min=0.7)[0]["value"]) == (0.75, 0.5)


@pytest.mark.unit
def test_abstentions_are_counted_and_a_gate_on_calibration_needs_rows_that_were_answered():
    result = classified("m", "abab" + "-" * 16, "calibration_error")
    found = result.metrics["calibration_error"]
    assert (found["value"], found["n"], found["abstained"]) == (pytest.approx(0.1), 20, 16)
    assert [(each["passed"], each["value"]) for each in figures(result, max=0.5)][1] == (False, 4)
    assert classified("m", "-" * 20, "calibration_error").metrics["calibration_error"]["value"] is None


@pytest.mark.unit
def test_the_curve_answers_the_most_probable_rows_first_and_ends_where_the_model_abstains():
    rows = [{"probability": p, "label": label} for p, label in [(0.6, "b"), (0.9, "a"), (0.6, "a"), (0.2, "")]]
    assert answers.by_share_answered(rows, [False, True, True, False]) == [(0.25, 1), (0.75, 2 / 3)]


def extracted(model, texts):
    reference, score = '{"a": 1, "b": {"c": 2}}', built_in_metrics()["field_f1"].score
    lines = [
        line(n, "field_f1", score(replied(text, reference)), reply=text, reference=reference, stopped="}" in text)
        for n, text in enumerate(texts)
    ]
    return stored_results.write(model, lines)


@pytest.mark.unit
def test_a_rival_that_was_cut_off_is_given_every_field_and_the_report_has_each_field():
    ours, rival = extracted("ours", ['{"a": 1}'] * 12), extracted("rival", ['{"a": 1, "b": {"c"'] * 12)
    assert [(each["passed"], each.get("of")) for each in figures(ours, rival, max_regression=0.3)] == [
        (True, None),
        (False, "cut_off"),
    ]
    assert all(each["passed"] for each in figures(ours, rival, max_regression=0.34))
    assert next(diff.row_diffs(ours, rival, ["field_f1"])).scores == (2 / 3, 0)
    found = answers.section({"ours": ours})["models"]["ours"]
    assert [(each["name"], each["precision"], each["recall"]) for each in found["classes"]] == [
        ("b.c", None, 0),
        ("a", 1, 1),
    ]


@pytest.mark.unit
def test_a_slice_is_named_alike_however_its_value_is_typed():
    rows = [{"Tier": 7}, {"tier": 7.0}, {"tier": " 7"}, {"source_tier": False}, {"tier": ""}, {}]
    assert [slices.of_row(row, ["tier"])["tier"] for row in rows] == ["7", "7", "7", "false", "(none)", "(none)"]


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("precision", {"is_reward": True}, "is a metric of a whole set, and gives no score to one reply"),
        ("plain", {}, "returned 1. With an `aggregate`, return a dict"),
        ("forgetful", {}, "or give the function an `aggregate`"),
    ],
)
def test_a_users_metric_that_breaks_the_protocol_is_named(name, settings, message):
    with pytest.raises(UserError, match=message):
        scores(replies("a"), f"mine.py:{name}", **settings)


@pytest.mark.unit
def test_a_users_aggregate_that_raises_is_named_with_its_line_and_a_division_by_zero_has_no_value():
    with pytest.raises(UserError, match="mine.py:plain.aggregate raised AttributeError at mine.py:8"):
        stored_results.write("m", [line(0, "mine.py:plain", {"right": 1})])
    result = stored_results.write("m", [line(0, "mine.py:precision", {"other": 1})])
    assert result.metrics["mine.py:precision"]["value"] is None
