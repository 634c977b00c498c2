"""Verifier rows, and the cascade."""

from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from workspaces import model

from snaketune.data.rows import read_rows
from snaketune.evaluation.cascade import curve
from snaketune.evaluation.formatting import cascade_verdict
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


@pytest.mark.unit
def test_the_curve_runs_from_the_small_models_accuracy_to_the_large_ones():
    right, costs = np.array([[1, 1, 0, 0], [1, 0, 1, 1]]), np.array([[1] * 4, [2] * 4, [10] * 4])
    found = curve(np.array([0.9, 0.8, 0.3, 0.1]), right, costs, [0, 1, 2, 3])
    points = [found["small"], found["curve"][0], found["at_half"], found["curve"][-1], found["large"]]
    assert [point["accuracy"] for point in points] == [0.5, 0.5, 1, 0.75, 0.75]
    assert [point["cost"] for point in points] == pytest.approx([0.1, 0.3, 0.8, 1.3, 1])


@pytest.mark.unit
def test_a_sure_proposal_stands_and_costs_no_verifier():
    right, costs = np.array([[1, 0, 0, 0], [1, 1, 1, 1]]), np.array([[1] * 4, [4] * 4, [10] * 4])
    found = curve(np.array([1, 1, 0.3, 0.1]), right, costs, [0, 1, 2, 3], np.array([True, True, False, False]))
    points = [found["curve"][0], found["at_half"], found["curve"][-1]]
    assert [point["accuracy"] for point in points] == [0.25, 0.75, 0.75]
    assert [point["cost"] for point in points] == pytest.approx([0.3, 0.8, 0.8])
    assert found["verified"] == 0.5


@pytest.mark.unit
@pytest.mark.parametrize(
    ("verifier_cost", "knows", "gain", "said"),
    [(0, True, 2 / 9, "better"), (0, False, -1 / 36, "noise"), (3, False, -7 / 36, "worse"), (4, True, 0, "or more")],
)
def test_a_cascade_is_compared_with_a_random_mix_of_equal_cost(verifier_cost, knows, gain, said):
    rows = np.arange(400)
    right, costs = np.array([rows % 2, np.ones(400)]), np.repeat([[1], [verifier_cost], [10]], 400, 1)
    found = curve(rows % 2 if knows else rows // 2 % 2, right, costs, rows.tolist())
    assert found["over_mix"]["value"] == pytest.approx(gain)
    assert said in cascade_verdict(found)
    assert cascade_verdict({key: each for key, each in found.items() if key not in ("over_mix", "verified")}) == ""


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


@pytest.mark.parametrize("metric", ["label_accuracy", pytest.param("exact_match", marks=pytest.mark.slow)])
def test_only_guesses_that_the_proposer_doubts_are_verified(workspace, metric):
    agent.write()
    tiny.save(Path("base"), max_position_embeddings=1024)
    source = {"source": "data/agent/conversations.jsonl", "split": {"test": 0.2, "group_by": "task_id"}}
    roles = {"proposer": "actions", "verifier": "verdicts", "large": "actions"}

    def build(**more):
        cascade = {role: role for role in roles} | {"costs": {"proposer": 1, "verifier": 4, "large": 10}} | more
        done = workspace.build(
            datasets={"actions": source | {"builder": "next_action"}, "verdicts": source | {"builder": "verifier"}},
            models={
                role: model({"max_steps": 24 if role == "proposer" else 1}, data=data) for role, data in roles.items()
            },
            evals={"e": {"data": "actions", "metrics": [metric], "limit": 12, "cascade": cascade}},
        )
        return done, workspace.read("cascades/e/cascade.json")

    _, every = build()
    done, none = build(verify_below=1e-30)
    assert not [stage for stage in done if stage.startswith("models/")]
    assert (every["verified"], none["verified"], none["at_half"]["cost"]) == (1, 0, pytest.approx(0.1))

    entries = list(read_rows(Path("results/evals/e/proposer/predictions.jsonl")))
    tokenizer, plain = (k.from_pretrained("results/models/proposer") for k in (AutoTokenizer, AutoModelForCausalLM))
    tools = next(read_rows(Path("results/datasets/actions/test.jsonl"))).get("tools")
    for entry in entries:
        prompt = tokenizer.apply_chat_template(entry["prompt"], tools=tools, add_generation_prompt=True)["input_ids"]
        reply = [
            *tokenizer.encode(entry.get("label") or entry["reply"], add_special_tokens=False),
            tokenizer.eos_token_id,
        ]
        loss = plain(torch.tensor([prompt + reply]), labels=torch.tensor([[-100] * len(prompt) + reply])).loss
        assert entry["probability"] == pytest.approx(np.exp(-loss.item() * len(reply)), rel=1e-3)

    probabilities = np.array([entry["probability"] for entry in entries])
    doubted = probabilities < (bound := float(np.median(probabilities)))
    done, some = build(verify_below=bound)
    assert [stage for stage in done if "/" in stage] == ["cascades/e"]
    assert 0 < some["verified"] == doubted.mean() < 1
    assert some["accepting"] == pytest.approx(np.where(doubted, every["accepting"], 1).tolist(), abs=1e-4)
    assert f"The verifier reads {doubted.mean():.0%} of the proposals" in Path("results/report.html").read_text()
