"""`datasets` sorts a repo's files into splits by their names, or by the patterns of its dataset card."""

import pytest

from snaketune.upstream import dataset_splits

pytestmark = pytest.mark.unit


def test_usual_names_say_the_split():
    found = dataset_splits.by_split(["en/train.csv", "en/dev.csv", "de/train.csv"], {}, "en")
    assert found == {"train": ["en/train.csv"], "validation": ["en/dev.csv"]}


def test_a_dataset_cards_patterns_win_and_must_match():
    rules = dataset_splits.rules([{"split": "test", "path": "train.csv"}])
    assert dataset_splits.by_split(["train.csv", "test.csv"], rules) == {"test": ["train.csv"]}
    with pytest.raises(FileNotFoundError):
        dataset_splits.by_split(["test.csv"], rules)
