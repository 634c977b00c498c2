"""A key hashes mappings sorted, so their order stands beside it."""

from pathlib import Path

import pytest

from snaketune import workflow
from snaketune.build import option_order
from snaketune.data.rows import read_rows
from snaketune.system.files import read_json, write_json

BUILDER = "def rows(row, labels): return {'prompt': row['messages'][1]['content'], 'completion': ' '.join(labels)}"


def datasets(*labels):
    return {"chat": {"source": "chat.jsonl", "builder": "my.py:rows", "options": {"labels": dict.fromkeys(labels, 1)}}}


def reasons():
    return [verdict.reason for name, verdict in workflow.plan().verdicts.items() if name == "datasets/chat"]


@pytest.mark.parametrize("is_older", [False, True], ids=["new stamp", "stamp without the order"])
def test_reordering_a_mapping_reruns_its_builder(workspace, is_older):
    Path("my.py").write_text(BUILDER)
    workspace.make("datasets/chat", datasets=datasets("b", "a"))
    stamp = read_json(file := Path("results/datasets/chat/stamp.json"))
    write_json(file, {key: part for key, part in stamp.items() if not (is_older and key == "order")})
    assert reasons() == [""]
    workspace.write(datasets=datasets("a", "b"))
    assert reasons() == ["the order of options.labels changed"]
    workspace.make("datasets/chat")
    assert next(read_rows(file.with_name("train.jsonl")))["messages"][-1]["content"] == "a b"
    assert (reasons(), read_json(file)["key"]) == ([""], stamp["key"])
    workspace.write(datasets=datasets("b", "a"))
    assert reasons() == ["the order of options.labels changed; the earlier result returns"]


def test_only_an_order_that_can_be_seen_counts():
    two = {"b": 1, "a": 2}
    model = {"train": two, "rewards": {"my.py:f": {"weight": 1, "options": {"x": 1, "by": [two]}}}}
    assert option_order.order_of(model) == {"rewards.my.py:f.options.by.0": ["b", "a"]}
    assert option_order.order_of({"builder": "my.py:f", "options": two, "tools": [two]}).keys() == {
        "options",
        "tools.0",
    }
    assert option_order.order_of({"environment": "my.py:E", "options": {"by": two}}) == {}
