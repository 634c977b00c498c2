"""Episodes with turns, through the stages: GRPO, evals, `generate` and the report."""

from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load
from talks import TALK, talking
from transformers import AutoModelForCausalLM, AutoTokenizer
from workspaces import crash, model

from snaketune.data.rows import read_rows
from snaketune.errors import UserError
from snaketune.inference.engine import dialogues
from snaketune.training.sampling import GroupSampler

LOCKER = """
import random

WORDS = ["red", "green", "blue", "apple"]

def peek(episode):
    return episode["word"]

class Locker:
    tools = [peek]

    def reset(self, seed):
        return {"prompt": "Repeat", "word": random.Random(seed).choice(WORDS), "number": seed}

    def expert(self, episode):
        return episode["word"] if len(episode["messages"]) > 1 else {"tool_calls": [{"name": "peek"}]}

    def score(self, episode, reply):
        return float(reply == episode["word"])
"""
REWRITING = tiny.CHATML.replace("m.content", "m.content[:2] if m.role == 'assistant' and not loop.last else m.content")


@pytest.mark.parametrize(
    ("template", "loss", "share"),
    [
        pytest.param(tiny.CHATML, "dapo", True, marks=pytest.mark.slow),
        (REWRITING, "grpo", True),
        (REWRITING, "dapo", False),
    ],
    ids=["plain", "rewriting", "unshared"],
)
def test_loss_and_gradients_are_those_of_each_turn_alone(workspace, monkeypatch, template, loss, share):
    tiny.save(Path("base"), template=template)
    rollouts, own = [], GroupSampler.sample
    monkeypatch.setattr(GroupSampler, "sample", lambda *given: rollouts.extend(found := own(*given)) or found)
    train = {"optim": "sgd", "learning_rate": 1.0, "max_steps": 1, "max_grad_norm": 0, "temperature": 0.8, "beta": 0.1}
    workspace.build(models={"m": talking(workspace, train | {"loss_type": loss}, share_prefixes=share)})

    plain, tokenizer = AutoModelForCausalLM.from_pretrained("base"), AutoTokenizer.from_pretrained("base")
    transcripts = [each.opening + each.transcript for each in rollouts]
    assert {len(each.turns) for each in rollouts} > {4}
    rewards = np.array([sum(len(m["content"]) for m in each[1::2]) / 10 for each in transcripts]).reshape(2, 4)
    advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, ddof=1, keepdims=True) + 1e-4)
    sizes, total, respelt = [len(each.completion.ids) for each in rollouts], 0, 0
    for rollout, messages, advantage, size in zip(rollouts, transcripts, advantages.flat, sizes, strict=True):
        shown = [m | {"content": m["content"].replace("<|", "< |")} for m in messages]
        for number, (_, answer) in enumerate(rollout.turns):
            prompt = tokenizer.apply_chat_template(shown[: 2 * number + 1], add_generation_prompt=True)["input_ids"]
            logits = plain(torch.tensor([prompt + answer.ids])).logits[0, len(prompt) - 1 : -1] / 0.8
            scores = logits.log_softmax(-1)[range(len(answer.ids)), answer.ids]
            total -= advantage * (scores - scores.detach()).exp().sum() / (sum(sizes) if loss == "dapo" else 8 * size)
            respelt += tokenizer.encode(tokenizer.decode(answer.ids), add_special_tokens=False) != answer.ids
    total.backward()
    assert respelt, "some replies must be tokens that their text would not give"

    training, after = workspace.read("models/m/training.json"), load(workspace.weights("m"))
    assert training["loss"] == pytest.approx([total.item()], abs=1e-5)
    for name, weight in plain.named_parameters():
        assert (weight - after[name] - weight.grad).norm() < 1e-4 * weight.grad.norm() + 2e-6, name
    assert (dialogues.NAME in training["fast_paths"]["ran"]) == share
    assert (training["tokens_computed"] < 0.7 * training["tokens"]) == share


@pytest.mark.slow
def test_a_resumed_run_ends_with_the_bytes_of_an_unbroken_one(workspace, at_step):
    stopping = {"metric": "environment", "every": 3, "max_new_tokens": 4}
    train = {"max_steps": 6, "save_steps": 2, "beta": 0.1, "bf16": True}
    code = "import random\n" + TALK.replace("stone", "{random.random():.2}")
    spec = talking(workspace, train, code, early_stopping=stopping)
    workspace.build(models={"whole": spec})
    at_step(6, crash)
    with pytest.raises(KeyboardInterrupt):
        workspace.build(models={"whole": spec, "broken": spec})
    workspace.build()
    whole, broken = (workspace.read(f"models/{name}/training.json") for name in ("whole", "broken"))
    assert broken["resumed_from_step"] == 4
    assert [broken[key] for key in ("curves", "episodes", "checks")] == [
        whole[k] for k in ("curves", "episodes", "checks")
    ]
    # Three of the 12 prompts are drawn for validation, so the epoch's last step has one prompt and not two.
    assert (workspace.read("models/whole/drawn.json")["rows"], sum(whole["episodes"]["ended"].values())) == (3, 44)
    assert workspace.weights("whole") == workspace.weights("broken")


def test_a_failed_episode_is_named_and_gets_the_worst_score(workspace, capsys):
    code = TALK.replace(
        "        if len(", "        1 / (episode['seed'] % 12 != 7 or episode['heard'][0] < 0)\n        if len("
    )
    spec = talking(workspace, {"max_steps": 6}, code, max_failed_episodes=0.5)
    scored = {"data": "chat", "metrics": "environment", "max_new_tokens": 4, "max_turns": 1}
    workspace.build(models={"m": spec}, evals={"e": scored})
    assert (
        "talk.py:Talk:seed 43: talk.py:Talk, at turn 1: raised ZeroDivisionError at talk.py:8"
        in capsys.readouterr().err
    )
    assert workspace.read("models/m/training.json")["episodes"]["ended"]["step_raised"] == 4
    found, rows = workspace.read("evals/e/m/metrics.json"), list(read_rows(Path("results/evals/e/m/predictions.jsonl")))
    assert (found["environment"]["n"], found["environment"]["step_raised"]) == (8, 1)
    assert (rows[1]["ended"], rows[1]["scores"], max(row["turns"] for row in rows)) == (
        "step_raised",
        {"environment": 0},
        1,
    )
    assert "ZeroDivisionError" in Path("results/report.html").read_text()
    Path("talk.py").write_text(code.replace("% 12 != 7", "% 2"))
    with pytest.raises(UserError, match=r"evals.e: the environment failed in 3 of 8 episodes.*max_failed_episodes"):
        workspace.build()


@pytest.mark.slow
def test_an_expert_teaches_a_tool_and_successful_episodes_become_rows(workspace, monkeypatch):
    Path("locker.py").write_text(LOCKER)
    episodes = {"environment": "locker.py:Locker", "episodes": {"train": 16, "test": 12}, "deduplicate": False}
    tries = {"model": "m", "prompts": "chat", "samples": 2, "max_new_tokens": 64, "scores": "environment"}
    scored = {"data": "chat", "models": "m", "metrics": ["environment", "tool_name", "loss"], "max_turns": 3}
    workspace.build(
        datasets={"chat": episodes, "tries": {"generate": tries | {"min_score": 1, "temperature": 0.3}}},
        models={
            "m": model({"max_steps": 200, "learning_rate": 0.003}),
            "again": model({"max_steps": 1}, parent="m", data="tries"),
        },
        evals={"e": scored},
    )
    found, summary = workspace.read("evals/e/m/metrics.json"), workspace.read("evals/e/m/summary.json")
    assert (found["environment"]["baseline"], found["environment"]["value"], found["tool_name"]["value"]) == (0, 1, 1)
    assert 0.25 <= found["environment"]["trivial"] < 0.6
    assert summary["episodes"] == {"ended": {"finished": 12}, "turns": {"2": 12}, "noted": {}}
    assert not any("leak" in warning for warning in summary["warnings"]), "the episodes only open alike"
    rows = list(read_rows(Path("results/datasets/tries/train.jsonl")))
    assert len(rows) == 4
    for row in rows:
        assert [m["role"] for m in row["messages"]] == ["user", "assistant", "tool", "assistant"]
        assert row["messages"][2]["content"] == row["messages"][3]["content"] == row["episode"]["word"]
    assert "<b>assistant</b>peek({})" in Path("results/report.html").read_text()

    monkeypatch.setattr(dialogues.Dialogues, "advance", None)
    tries["min_score"] = 0.5
    workspace.config["datasets"]["tries"] = {"generate": tries | {"temperature": 0.3}}
    assert "datasets/tries" in workspace.build(), "and every turn came from the cache"


def test_an_endpoint_plays_and_is_not_paid_twice(workspace, server):
    talking(workspace)
    scored = {"data": "chat", "metrics": ["environment"], "max_turns": 2}
    workspace.build(models={"api": server.model()}, evals={"e": scored})
    assert workspace.read("evals/e/api/summary.json")["episodes"]["turns"] == {"2": 8}
    assert len(server.requests) == 16
    scored["metrics"].append("word_count")
    assert "evals/e/api" in workspace.build()
    assert len(server.requests) == 16


def test_an_episode_that_outgrows_its_prompt_ends_and_is_still_trained(workspace):
    code = TALK.replace("stone", "stone " * 9).replace("% 4", "+ 1")
    workspace.build(models={"m": talking(workspace, {"max_prompt_length": 80}, code, max_turns=9)})
    assert workspace.read("models/m/training.json")["episodes"]["ended"] == {"too_long": 32}


def test_settings_of_turns_are_never_ignored(workspace):
    with pytest.raises(UserError, match="evals.e.max_turns: is for episodes"):
        workspace.build(models={"m": model()}, evals={"e": {"data": "chat", "max_turns": 3}})
    spec = talking(workspace, code=TALK.replace("def step", "def other"))
    with pytest.raises(UserError, match="models.m.max_turns: the environment has no `step`"):
        workspace.build(models={"m": spec}, evals={})
    with pytest.raises(UserError, match="models.m.max_turns: only GRPO and early stopping"):
        workspace.build(models={"m": model(max_turns=3)})
