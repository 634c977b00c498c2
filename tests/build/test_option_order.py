"""The order of a mapping is in a key only where code or a template can see it."""

from pathlib import Path

import pytest

from snaketune import workflow
from snaketune.build import option_order
from snaketune.data.rows import read_rows

BUILDER = "def rows(row, labels): return {'prompt': row['messages'][1]['content'], 'completion': ' '.join(labels)}"


def datasets(*labels):
    return {"chat": {"source": "chat.jsonl", "builder": "my.py:rows", "options": {"labels": dict.fromkeys(labels, 1)}}}


def reasons():
    return [verdict.reason for name, verdict in workflow.plan().verdicts.items() if name == "datasets/chat"]


def test_reordering_a_mapping_reruns_its_builder(workspace):
    Path("my.py").write_text(BUILDER)
    workspace.make("datasets/chat", datasets=datasets("b", "a"))
    assert reasons() == [""]
    workspace.write(datasets=datasets("a", "b"))
    assert reasons() == ["the order of options.labels changed"]
    workspace.make("datasets/chat")
    assert next(read_rows(Path("results/datasets/chat/train.jsonl")))["messages"][-1]["content"] == "a b"
    assert reasons() == [""]
    workspace.write(datasets=datasets("b", "a"))
    assert reasons() == ["the order of options.labels changed; the earlier result returns"]


@pytest.mark.unit
def test_only_an_order_that_can_be_seen_counts():
    two = {"b": 1, "a": 2}
    model = {"train": two, "rewards": {"my.py:f": {"weight": 1, "options": {"x": 1, "by": [two]}}}}
    assert option_order.order_of(model) == {"rewards.my.py:f.options.by.0": ["b", "a"]}
    assert option_order.order_of({"builder": "my.py:f", "options": two, "tools": [two]}).keys() == {
        "options",
        "tools.0",
    }
    assert option_order.order_of({"environment": "my.py:E", "options": {"by": two}}) == {}
