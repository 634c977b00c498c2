"""Each method against stock TRL. With plain SGD on one fixed batch, equal updates mean equal gradients."""

import random
from pathlib import Path

import pytest
import tiny
import torch
import trl
from datasets import Dataset
from safetensors.torch import load
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from workspaces import model

from snaketune.models import generation

ROWS, GROUP = 6, 4
SGD = {"optim": "sgd", "learning_rate": 0.05, "max_steps": 3, "max_grad_norm": 0, "lr_scheduler_type": "constant"}
REWARDS = """
def brevity(completion_ids, **columns):
    return [-len(ids) / 4 for ids in completion_ids]

def letters(completions, level, **columns):
    return [reply[0]["content"].count("e") * each for reply, each in zip(completions, level)]
"""
SHARING = {
    "tree": {},
    "several_passes": {"tokens_per_pass": 16},
    "plain": {"share_prefixes": False},
}


@pytest.fixture
def compare(workspace, monkeypatch):
    # TRL also trains whatever follows the stop token, so here nothing does.
    tiny.save(Path("base"), template=tiny.CHATML.replace("<|im_end|>\n", "<|im_end|>"), pad_token_id=0)
    tokenizer = AutoTokenizer.from_pretrained("base", pad_token="<|endoftext|>")
    tokenizer.save_pretrained("base")
    monkeypatch.setattr("trl.trainer.base_trainer._BaseTrainer._send_telemetry", lambda _: None)

    def run(method, stock, settings, rows, train, start=None, batch=ROWS, spec=None, **arguments):
        tiny.write_rows(Path("chat.jsonl"), rows)
        shape = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": batch // 2}
        ours = {n: model(SGD | train | shape, method=method, **(spec or {}), **how) for n, how in SHARING.items()}
        workspace.build(datasets={"chat": {"source": "chat.jsonl", "split": {"test": 0}}}, models=ours)

        theirs = start() if start else AutoModelForCausalLM.from_pretrained("base")
        before = {name: value.clone() for name, value in theirs.state_dict().items()}
        fixed = {"use_cpu": True, "bf16": False, "logging_steps": 1, "save_strategy": "no", "disable_tqdm": True}
        fixed |= arguments.pop("settings_too", {})
        trainer = stock(
            theirs,
            args=settings("trl", per_device_train_batch_size=batch, **SGD | train | fixed),
            train_dataset=Dataset.from_list(rows),
            processing_class=tokenizer,
            **arguments,
        )
        trainer.train()
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        for name in SHARING:
            training, weights = workspace.read(f"models/{name}/training.json"), load(workspace.weights(name))
            assert training["shared_prefixes"] == (name != "plain")
            assert training["loss"] == pytest.approx(losses, rel=1e-4, abs=1e-6), name
            updates = [
                torch.cat([(state[key] - before[key]).flatten() for key in weights])
                for state in (weights, theirs.state_dict())
            ]
            assert (updates[0] - updates[1]).norm() < 1e-4 * updates[1].norm(), name
        shared = workspace.read("models/tree/training.json")
        assert shared["tokens"] > 1.3 * shared["tokens_computed"]
        return trainer.state.log_history

    return run


@pytest.mark.parametrize("train", [{}, {"loss_type": ["ipo", "sft"], "loss_weights": [0.1, 0.5], "beta": 0.5}])
def test_dpo(compare, train):
    compare("dpo", trl.DPOTrainer, trl.DPOConfig, tiny.pairs(ROWS), train)


@pytest.mark.parametrize("train", [{"undesirable_weight": 1.5}, {"loss_type": "apo_zero_unpaired"}])
def test_kto(compare, monkeypatch, train):
    monkeypatch.setattr(Dataset, "shuffle", lambda rows, **_: rows)  # the order decides which rows the KL term mixes
    rows = [
        {"prompt": pair["prompt"], "completion": pair["chosen" if n else "rejected"], "label": bool(n)}
        for n, pair in enumerate(tiny.pairs(ROWS))
    ]
    logs = compare("kto", trl.KTOTrainer, trl.KTOConfig, rows, train)
    assert "loss_type" in train or logs[2]["kl"] > 0.01


def test_reward(compare):
    def start():
        torch.manual_seed(42)
        return AutoModelForSequenceClassification.from_pretrained("base", num_labels=1)

    rows = [pair | {"margin": n / 10} for n, pair in enumerate(tiny.pairs(ROWS))]
    compare("reward", trl.RewardTrainer, trl.RewardConfig, rows, {"center_rewards_coefficient": 0.1}, start)


def fixed_replies(prompts):
    """Some stop, and some are clipped."""
    draws = [random.Random(str([list(prompt), number % GROUP])) for number, prompt in enumerate(prompts)]
    return [([draw.randrange(270, 340) for _ in range(draw.randint(1, 7))] + [2])[:6] for draw in draws]


@pytest.mark.parametrize(
    "train",
    [
        {},
        {"beta": 0.3, "temperature": 0.7, "loss_type": "grpo", "scale_rewards": "batch"},
        {"beta": 0.3, "loss_type": "bnpo", "mask_truncated_completions": True},
    ],
)
def test_grpo(compare, monkeypatch, train):
    class Stock(trl.GRPOTrainer):
        def _generate_single_turn(self, prompts, *_):
            return fixed_replies(prompts), None, None

    monkeypatch.setattr(generation, "generate", lambda _, prompts, *__, **___: fixed_replies(prompts))
    Path("mine.py").write_text(REWARDS)
    exec(REWARDS, functions := {})
    compare(
        "grpo",
        Stock,
        trl.GRPOConfig,
        [{"prompt": row["messages"][:2], "level": n + 1} for n, row in enumerate(tiny.rows(3))],
        train | {"num_generations": GROUP, "max_completion_length": 6},
        batch=3 * GROUP,
        spec={"rewards": [{"name": "mine.py:brevity", "weight": 0.8}, {"name": "mine.py:letters", "weight": 0.2}]},
        reward_funcs=[functions["brevity"], functions["letters"]],
        settings_too={"reward_weights": [0.8, 0.2]},
    )
