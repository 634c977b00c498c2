"""Results are joined by row: in any order, with rows lacking, and as any release stored them."""

import random
import subprocess
import sys

import pytest
from stored_results import write

from snaketune.config.releases import Gate, Release
from snaketune.errors import UserError
from snaketune.evaluation import baseline, best_model, diff, gates
from snaketune.evaluation.compare import Comparison, changes_for_gates

ROWS = [
    *((f"f:{n}", 0, f"question {n}") for n in range(12)),
    *((f"f:{n}", 0, "asked again") for n in range(12, 16)),
    *(("f:16", 0, f"built from one line {n}") for n in range(4)),
    *((f"f:{n}", turn, f"turn {turn}") for n in (17, 18) for turn in (1, 2, 3)),
]
"""Each one's place, turn and prompt."""
MINE = "mine.py:f"


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def lines(scores, order=None, metric=MINE):
    """As an eval writes the rows of these numbers: a conversation is one group, numbered as it comes."""
    found, groups = [], {}
    for number in range(len(ROWS)) if order is None else order:
        place, turn, text = ROWS[number]
        entry = {"place": place, "group": groups.setdefault(place, len(groups)), "reply": f"reply to {number}"}
        prompt = [{"role": "user", "content": each} for each in (*["history"] * turn, text)]
        entry |= {
            "prompt": prompt,
            "prompt_digest": hash(text),
            "scores": {metric: scores[number]},
            "tokens": number + 1,
        }
        found.append(entry | ({"turn": turn} if turn else {}))
    return found


def drawn(seed):
    """Two models' scores, far apart from row to row and close on each; and an order of the rows."""
    draw = random.Random(seed)
    theirs = [100.0 * number for number in range(len(ROWS))]
    return [score + draw.uniform(1, 2) for score in theirs], theirs, draw.sample(range(len(ROWS)), len(ROWS))


def change(ours, theirs, metric=MINE):
    return Comparison(write("a", ours).column(metric), write("b", theirs).column(metric)).change_if_comparable()


@pytest.mark.unit
@pytest.mark.parametrize("metric", [MINE, "loss"])
@pytest.mark.parametrize("seed", range(3))
def test_rows_in_another_order_give_the_same_change_and_interval(seed, metric):
    ours, theirs, order = drawn(seed)
    expected = change(lines(ours, None, metric), lines(theirs, None, metric), metric)
    assert 1 < expected["low"] < expected["high"] < 2
    assert change(lines(ours, None, metric), lines(theirs, order, metric), metric) == pytest.approx(expected)
    assert change(lines(ours, order, metric), lines(theirs, None, metric), metric) == pytest.approx(expected)


@pytest.mark.unit
@pytest.mark.parametrize("lacking", [[0], [12], [16, 18], [20, 24]], ids=["row", "repeat", "one place", "turns"])
def test_rows_that_one_lacks_shift_no_other(lacking):
    ours, theirs, order = drawn(0)
    kept = [number for number in order if number not in lacking]
    expected = change(lines(ours, kept), lines(theirs, kept))
    assert change(lines(ours), lines(theirs, kept)) == pytest.approx(expected)
    assert change(lines(ours, kept), lines(theirs)) == pytest.approx(expected)
    shown = list(diff.row_diffs(write("a", lines(ours)), write("b", lines(theirs, kept)), [MINE]))
    assert [(row.asked, *row.replies) for row in shown] == [
        (ROWS[number][2], f"reply to {number}", f"reply to {number}") for number in sorted(kept)
    ]


@pytest.mark.unit
def test_whole_prompts_come_back_in_any_order():
    ours, _, order = drawn(0)
    stored = write("a", entries := lines(ours, order))
    assert list(stored.rows().values()) == entries


@pytest.mark.unit
def test_rows_that_nothing_tells_apart_pair_in_order_and_only_if_both_have_all():
    ours, theirs = (lines(scores, [0, 0, 0, *range(1, 12)]) for scores in drawn(0)[:2])
    for entries in (ours, theirs):
        entries[1]["scores"] = {MINE: entries[1]["scores"][MINE] + 5000}
    assert 1 < change(ours, theirs)["value"] < 2
    assert change(ours, theirs[1:]) == pytest.approx(change(ours[3:], theirs[3:]))


@pytest.mark.unit
def test_results_that_share_less_than_half_of_their_rows_are_not_compared():
    ours, theirs, _ = drawn(0)
    assert change(lines(ours), lines(theirs, range(12))) is None
    assert change(lines(ours), lines(theirs, range(13))) is not None


@pytest.mark.unit
def test_the_best_model_is_chosen_on_the_same_rows():
    ours, theirs, order = drawn(0)
    write("ahead", lines(ours, order))
    write("lacks the hardest", lines(theirs, range(1, len(ROWS))))
    made = best_model.choose(Release(model=["lacks the hardest", "ahead"], best={"eval": "e", "metric": MINE}))
    assert made.model == "ahead"
    assert 1 < made.values["ahead"] - made.values["lacks the hardest"] < 2


@pytest.mark.unit
def test_rows_that_the_model_trained_on_do_not_make_it_clearly_better():
    def entries(scores):
        return [{"place": f"f:{n}", "group": n, "scores": {"exact_match": score}} for n, score in enumerate(scores)]

    ours = entries([1] * 11 + [0] * 9 + [1] * 40)
    result = write("a", ours[:20] + [entry | {"leaked": True} for entry in ours[20:]])
    rival = write("b", entries([1] * 10 + [0] * 50))
    gate = Gate(eval="e", metric="exact_match", against="b", max_regression=-0.05)
    (check,) = gates.check_gate(gate, result, changes_for_gates(result, rival))
    assert (check.passed, check.figures["difference"]["value"]) == (False, pytest.approx(0.05))


@pytest.mark.unit
def test_a_result_of_the_first_release_pairs_with_one_of_today():
    """It has no scores of its start, no trivial replies and no scales."""
    right = [float(number % 4 > 0) for number in range(len(ROWS))]
    commonest = {"commonest": {"label": "yes", "accuracy": 0.4}}
    old = write("old", lines(right, range(20), "label_accuracy"), commonest, baseline=0.5)
    today = [entry | {"start": entry["scores"]} for entry in lines(right, reversed(range(20)), "label_accuracy")]
    assert changes_for_gates(write("new", today), old)["label_accuracy"]["value"] == 0
    assert (old.trivial_value("label_accuracy"), old.split) == (0.4, "test")
    (check,) = gates.check_gate(Gate(eval="e", metric="label_accuracy", max_regression=-0.25), old, {})
    assert check.passed


@pytest.mark.unit
@pytest.mark.parametrize("other", [{}, {"tool_call_match": "not_applicable"}])
def test_turns_that_a_metric_is_not_about_are_no_rows_of_the_start(other):
    """Most of a conversation's turns may have no call."""
    scores = [{"tool_call_match": 1.0}] * 10 + [other] * 16
    entries = [entry | {"scores": own} for entry, own in zip(lines([0] * len(ROWS)), scores, strict=True)]
    gate = Gate(eval="e", metric="tool_call_match", max_regression=0)
    assert [check.passed for check in gates.check_gate(gate, write("a", entries, baseline=0.5), {})] == [True]


@pytest.mark.unit
def test_each_row_gets_its_own_line_of_the_baseline_which_must_have_them_all():
    ours, theirs, order = drawn(0)
    found = baseline.start_rows(write("start", lines(theirs, order)).folder, lines(ours))
    assert [entry["scores"][MINE] for entry in found] == theirs
    with pytest.raises(UserError, match=r"lacks 1 of the eval's rows \(first: f:0\).* --force evals/e/start"):
        baseline.start_rows(write("start", lines(theirs, range(1, len(ROWS)))).folder, lines(ours))


def test_judging_a_gate_imports_neither_numpy_nor_torch():
    write("a", lines(drawn(0)[0]), baseline=0)
    code = f"""
import sys
from snaketune.config.releases import Release
from snaketune.release import verdict
assert verdict.judge("r", Release(model=["a"], require=[dict(eval="e", metric="{MINE}", max_regression=0)])).passed
assert not sys.modules.keys() & {{"numpy", "torch"}}
"""
    subprocess.run([sys.executable, "-c", code], check=True)
