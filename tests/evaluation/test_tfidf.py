"""The classical text classifier."""

import csv

import numpy as np
import pytest

from snaketune.evaluation.tfidf import TfidfClassifier

TEXTS = ["my card is lost", "lost my card today", "refund my order", "a refund please", "where is the bank"]


@pytest.mark.unit
def test_it_gives_each_text_a_probability_for_each_label_also_with_a_word_misspelt():
    model = TfidfClassifier(TEXTS, ["card", "card", "refund", "refund", "bank"])
    found = model.probabilities(["cards lostt", "refunds?"])
    assert [model.labels[at] for at in found.argmax(1)] == ["card", "refund"]
    assert found.sum(1) == pytest.approx([1, 1])


@pytest.mark.unit
@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        ([["card", "urgent"], ["card", "urgent"], ["refund"], ["refund"], []], [True, False, True]),
        ([["card"], ["card"], [], [], []], [True]),
    ],
)
def test_a_text_may_have_several_labels_or_none(labels, expected):
    assert (TfidfClassifier(TEXTS, labels).probabilities(["lost card"]) > 0.5).tolist() == [expected]


@pytest.mark.unit
def test_with_nothing_to_tell_apart_it_gives_the_shares():
    assert TfidfClassifier(TEXTS, ["a"] * 5).probabilities(["x", "y"]).tolist() == [[1], [1]]
    assert TfidfClassifier([" "] * 4, list("abbb")).probabilities(["x"]).tolist() == [[0.25, 0.75]]


@pytest.mark.slow
def test_its_accuracy_on_banking77(public_data):
    def read(name):
        with (public_data / "banking77" / name).open(newline="") as file:
            return zip(*list(csv.reader(file))[1:], strict=True)

    model, (texts, labels) = TfidfClassifier(*read("train.csv")), read("test.csv")
    accuracy = (np.array(model.labels)[model.probabilities(texts).argmax(1)] == labels).mean()
    print(f"accuracy {accuracy:.4f}")
    assert accuracy > 0.91
