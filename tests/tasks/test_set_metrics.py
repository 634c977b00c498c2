"""The metrics of labels and of JSON, against scikit-learn's."""

import json
import random

import numpy as np
import pytest
from scripted import labelled, replied
from sklearn.calibration import calibration_curve
from sklearn.metrics import accuracy_score, f1_score
from sklearn.preprocessing import MultiLabelBinarizer

from snaketune.errors import Unscorable
from snaketune.scoring.metric import built_in_metrics
from snaketune.scoring.set_metrics import add_up

pytestmark = pytest.mark.unit


def value(metric, trajectories):
    known = built_in_metrics()[metric]
    scores = list(map(known.score, trajectories))
    return known.aggregate.value(add_up(scores)) if known.aggregate else sum(scores) / len(scores)


@pytest.mark.parametrize("seed", range(5))
def test_macro_f1_is_scikit_learns_and_an_abstention_is_nobodys_false_positive(seed):
    draw = random.Random(seed)
    right = draw.choices(["a", "b b", "tp c", "never given"], [5, 3, 1, 1], k=80)
    given = [own if own != "never given" and draw.random() < 0.6 else draw.choice(["a", "odd", ""]) for own in right]
    expected = f1_score(right, given, average="macro", labels=sorted({*right, *given} - {""}))
    assert value("macro_f1", map(labelled, given, right)) == pytest.approx(expected)
    assert value("label_accuracy", map(labelled, given, right)) == pytest.approx(accuracy_score(right, given))


@pytest.mark.parametrize("seed", range(5))
def test_several_labels_are_a_set(seed):
    draw = random.Random(seed)
    right, given = ([draw.sample("abc", draw.randrange(3)) for _ in range(60)] for _ in range(2))
    made = [labelled(json.dumps(a, separators=(",", ":")), json.dumps(b)) for a, b in zip(given, right, strict=True)]
    marks = [MultiLabelBinarizer(classes=list("abc")).fit_transform(side) for side in (right, given)]
    assert value("macro_f1", made) == pytest.approx(f1_score(*marks, average="macro"))
    assert value("label_accuracy", made) == pytest.approx(accuracy_score(*marks))
    assert value("label_accuracy", [labelled("", "[]")]) == 0


@pytest.mark.parametrize("seed", range(5))
def test_calibration_error_is_that_of_scikit_learns_curve_without_the_abstentions(seed):
    draw = np.random.default_rng(seed)
    sure = np.r_[0, 1, 0.2, draw.beta(3, 1, 300)]
    right = draw.random(len(sure)) < sure**2
    shares, means = calibration_curve(right, sure, n_bins=15)
    rows = np.unique(np.searchsorted(np.linspace(0, 1, 16)[1:-1], sure), return_counts=True)[1]
    made = [labelled("ba"[ok], "a", p) for ok, p in zip(right.tolist(), sure.tolist(), strict=True)]
    expected = np.average(abs(shares - means), weights=rows)
    assert value("calibration_error", [*made, labelled("", "a", 0.3)]) == pytest.approx(expected)
    assert value("calibration_error", [labelled("", "a", 0.3)]) is None
    with pytest.raises(Unscorable, match="no_probability"):
        value("calibration_error", [labelled("a", "a")])


@pytest.mark.parametrize("seed", range(5))
def test_field_f1_is_scikit_learns_micro_f1_of_the_leaves(seed):
    draw = random.Random(seed)
    slots = [[{key: draw.randrange(2) for key in draw.sample("xyz", 2)} for _ in range(50)] for _ in range(2)]
    made = [replied(*(json.dumps({"slots": each}) for each in row)) for row in zip(*slots, strict=True)]
    pairs = MultiLabelBinarizer().fit_transform([each.items() for side in slots for each in side])
    assert value("field_f1", made) == pytest.approx(f1_score(pairs[50:], pairs[:50], average="micro"))


@pytest.mark.parametrize(
    ("reply", "reference", "matches", "counts"),
    [
        ('{ "b":[1.0, null],\n"a": "\\u00e9"}', '{"a": "é", "b": [1, null]}', True, (3, 0, 0)),
        ('<think>hm</think> {"a": 1}', '{"a": 1}', True, (1, 0, 0)),
        ('{"a": true, "b": [false]}', '{"a": 1, "b": [0]}', False, (0, 2, 2)),
        ('{"a": "1"}', '{"a": 1}', False, (0, 1, 1)),
        ('{"a": 1e999}', '{"a": 2e999}', False, (0, 1, 1)),
        ('{"a": [2, 1]}', '{"a": [1, 2]}', False, (2, 0, 0)),
        ('{"a": [1, 1]}', '{"a": 1}', False, (1, 1, 0)),
        ('{"a.b": 1}', '{"a": {"b": 1}}', False, (0, 1, 1)),
        ("{}", '{"a": 1, "b": 2}', False, (0, 0, 2)),
        ('{"a": 1, "b": 2', '{"a": 1, "b": 2}', False, (0, 2, 2)),
        ('{"a": NaN}', '{"a": null}', False, (0, 1, 1)),
        ("", "{}", False, (0, 1, 0)),
        pytest.param("[" * 5000 + "]" * 5000, "[1]", False, (0, 1, 1), id="too deep"),
    ],
)
def test_json_is_compared_as_it_parses(reply, reference, matches, counts):
    made, known = replied(reply, reference), built_in_metrics()
    assert (known["json_match"].score(made), tuple(known["field_f1"].score(made).values())) == (matches, counts)


@pytest.mark.parametrize("metric", ["json_match", "field_f1"])
def test_a_reference_that_is_no_json_scores_nothing(metric):
    with pytest.raises(Unscorable, match="reference_not_json"):
        value(metric, [replied("yes", "yes")])
