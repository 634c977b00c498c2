"""Verifier rows, and the cascade."""

from pathlib import Path

import numpy as np
import pytest
import tiny
from workspaces import model

from snaketune.data.rows import read_rows
from snaketune.evaluation.cascade import curve
from snaketune.samples import agent


def test_a_verifier_row_has_the_last_six_messages_cut_and_trains_only_its_verdict(workspace):
    context = [{"role": ("assistant", "user")[n % 2], "content": f"{n}" + "red " * 150} for n in range(1, 10)]
    tiny.write_rows(Path("chat.jsonl"), [{"context": context, "proposal": "find", "label": n} for n in (1, 0)])
    workspace.build(datasets={"chat": {"source": "chat.jsonl", "builder": "verifier", "split": {"test": 0}}})
    for row, verdict in zip(read_rows(Path("results/datasets/chat/train.jsonl")), ("ACCEPT", "REJECT"), strict=True):
        system, *recent, question, reply = row["messages"]
        assert (system["role"], question["content"], reply["content"]) == ("system", "Proposed action: find", verdict)
        assert [message["content"] for message in recent] == [message["content"][:400] for message in context[-6:]]
        assert {message["weight"] for message in recent if message["role"] == "assistant"} == {0}


def test_the_curve_runs_from_the_small_models_accuracy_to_the_large_ones():
    right, costs = np.array([[1, 1, 0, 0], [1, 0, 1, 1]]), np.array([[1] * 4, [2] * 4, [10] * 4])
    found = curve(np.array([0.9, 0.8, 0.3, 0.1]), right, costs, [0, 1, 2, 3])
    points = [found["small"], found["curve"][0], found["at_half"], found["curve"][-1], found["large"]]
    assert [point["accuracy"] for point in points] == [0.5, 0.5, 1, 0.75, 0.75]
    assert [point["cost"] for point in points] == pytest.approx([0.1, 0.3, 0.8, 1.3, 1])


def test_raw_conversations_become_a_cascade_split_by_task(workspace):
    agent.write()
    tiny.save(Path("base"), max_position_embeddings=1024)
    source = {"source": "data/agent/conversations.jsonl", "split": {"test": 0.2, "group_by": "task_id"}}
    roles = {"proposer": "actions", "verifier": "verdicts", "large": "actions"}
    workspace.build(
        datasets={"actions": source | {"builder": "next_action"}, "verdicts": source | {"builder": "verifier"}},
        models={role: model(data=data) for role, data in roles.items()},
        evals={
            "e": {"data": "actions", "metrics": ["label_accuracy"], "cascade": {role: role for role in roles}},
            "v": {"data": "verdicts", "models": ["verifier"], "metrics": ["label_accuracy", "false_accepts"]},
        },
    )
    trained, held = (
        {row["task_id"] for row in read_rows(Path(f"results/datasets/{file}.jsonl"))}
        for file in ("verdicts/train", "actions/test")
    )
    assert not trained & held
    found, small = workspace.read("cascades/e/cascade.json"), workspace.read("evals/e/proposer/metrics.json")
    assert found["curve"][0]["accuracy"] == small["label_accuracy"]["value"]
    assert found["commonest"] == pytest.approx(1 / 3)
    table = workspace.read("evals/v/verifier/summary.json")["confusion"]["REJECT"]
    false_accepts = workspace.read("evals/v/verifier/metrics.json")["false_accepts"]
    assert false_accepts["value"] == table.get("ACCEPT", 0) / false_accepts["n"]
    assert false_accepts["n"] == sum(table.values())
    assert "the commonest action" in Path("results/report.html").read_text()
