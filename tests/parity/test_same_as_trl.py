"""Each method against stock TRL. With plain SGD on one fixed batch, equal updates mean equal gradients."""

import ast
import math
import random
import re
from pathlib import Path

import pytest
import tiny
import torch
import trl
from datasets import Dataset
from safetensors.torch import load
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
from trl.generation import vllm_generation
from trl.trainer import grpo_trainer
from workspaces import model

from snaketune.config import methods
from snaketune.errors import UserError
from snaketune.inference import engine

ROWS, GROUP = 6, 4
SGD = {"optim": "sgd", "learning_rate": 0.05, "max_steps": 3, "max_grad_norm": 0, "lr_scheduler_type": "constant"}
REWARDS = """
def brevity(completion_ids, **columns):
    return [-len(ids) / 4 for ids in completion_ids]

def letters(completions, level, **columns):
    return [reply[0]["content"].count("e") * each for reply, each in zip(completions, level)]

def sometimes(completion_ids, **columns):
    return [None if ids[0] % 3 == 0 else ids[0] / 50 for ids in completion_ids]

def seldom(completion_ids, **columns):
    return [None if ids[0] % 2 == 0 else ids[-1] / 90 for ids in completion_ids]
"""
SHARING = {
    "tree": {},
    "several_passes": {"tokens_per_pass": 16},
    "plain": {"share_prefixes": False},
}
CUT = ("several_passes",)
NOT_LOGGED = r"entropy|logits/|mean_token_accuracy|.*clip_ratio|vespo/|sampling/|step_time|grad_norm"
BY_PASS = ("min_reward", "max_reward")


@pytest.fixture
def compare(workspace, monkeypatch, capsys):
    # TRL also trains whatever follows the stop token, so here nothing does.
    tiny.save(Path("base"), template=tiny.CHATML.replace("<|im_end|>\n", "<|im_end|>"), pad_token_id=0)
    tokenizer = AutoTokenizer.from_pretrained("base", pad_token="<|endoftext|>")
    tokenizer.save_pretrained("base")
    monkeypatch.setattr("trl.trainer.base_trainer._BaseTrainer._send_telemetry", lambda _: None)

    def run(method, stock, settings, rows, train, start=None, batch=ROWS, spec=None, ways=SHARING, **arguments):
        tiny.write_rows(Path("chat.jsonl"), rows)
        shape = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": batch // 2, "logging_steps": 1}
        ours = {n: model(SGD | train | shape, method=method, **(spec or {}), **SHARING[n]) for n in ways}
        workspace.build(datasets={"chat": {"source": "chat.jsonl", "split": {"test": 0}}}, models=ours)
        logged = [ast.literal_eval(each) for each in re.findall(r"step \d: (\{'loss.*)", capsys.readouterr().out)]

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
        logs = [entry for entry in trainer.state.log_history if "loss" in entry]
        losses = [entry["loss"] for entry in logs]
        for name in ways:
            training, weights = workspace.read(f"models/{name}/training.json"), load(workspace.weights(name))
            assert training["shared_prefixes"] == (name != "plain")
            assert training["loss"] == pytest.approx(losses, rel=1e-4, abs=1e-6), name
            updates = [
                torch.cat([(state[key] - before[key]).flatten() for key in weights])
                for state in (weights, theirs.state_dict())
            ]
            assert (updates[0] - updates[1]).norm() < 1e-4 * updates[1].norm(), name
            assert name != "tree" or training["tokens"] > 1.3 * training["tokens_computed"]
        for mine, expected in zip(logged, logs * len(ways), strict=True):
            names = {name for name in expected if not re.match(NOT_LOGGED, name)} - {"step", "epoch"}
            names -= set() if method == "grpo" else {"num_tokens"}
            mine = {name.replace("mine.py:", ""): value for name, value in mine.items()}
            # In the first step DPO's rewards are rounding error, and so is its accuracy.
            for name in names if expected["step"] > 1 else ():
                assert name in mine
                assert name in BY_PASS or mine[name] == pytest.approx(expected[name], rel=1e-3, abs=1e-4), name
        return logs

    return run


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


MIXED = methods.find("dpo").choices["loss_type"].split()


@pytest.mark.parametrize(
    "train",
    [
        slow({}),
        slow({"loss_type": ["ipo", "sft"], "loss_weights": [0.1, 0.5], "beta": 0.5}),
        {"loss_type": MIXED, "loss_weights": [0.1 / n for n, _ in enumerate(MIXED, 1)], "label_smoothing": 0.2}
        | {"beta": 0.5, "learning_rate": 0.01},
    ],
    ids=["sigmoid", "two losses", "all losses"],
)
def test_dpo(compare, train):
    compare("dpo", trl.DPOTrainer, trl.DPOConfig, tiny.pairs(ROWS), train)


@pytest.mark.slow
@pytest.mark.parametrize(
    "train",
    [
        *({"loss_type": [kind], "label_smoothing": 0.2} for kind in MIXED),
        {"loss_type": ["udpo"]},
        *(
            {"loss_type": ["sigmoid", "sigmoid_norm"], "f_divergence_type": kind}
            for kind in ("forward_kl", "js_divergence", "alpha_divergence")
        ),
        {"f_divergence_type": "alpha_divergence", "f_alpha_divergence_coef": 1.0},
    ],
    ids=str,
)
def test_every_loss_of_dpo(compare, train):
    train = train | {"beta": 0.5, "learning_rate": 0.01}
    compare("dpo", trl.DPOTrainer, trl.DPOConfig, tiny.pairs(ROWS), train, ways=CUT)


@pytest.mark.parametrize("train", [{}, slow({"router_aux_loss_coef": 0.5})])
def test_dpo_adds_the_balance_loss_of_experts(workspace, train):
    tiny.save(Path("base"), family="mixtral", router_aux_loss_coef=0.1)
    tiny.write_rows(Path("chat.jsonl"), tiny.pairs(ROWS * 4))
    workspace.build(models={"m": model(train | {"max_steps": 1}, method="dpo")})
    # At first DPO's loss is log 2, and the balance loss a little over the two experts that a token takes.
    balance = (workspace.read("models/m/training.json")["loss"][0] - math.log(2)) / train.get(
        "router_aux_loss_coef", 0.1
    )
    assert 2 <= balance < 3


def test_a_balance_loss_without_experts_is_refused(workspace):
    with pytest.raises(UserError, match="models.m.train.router_aux_loss_coef: "):
        workspace.build(models={"m": model({"router_aux_loss_coef": 0.1})})


@pytest.mark.parametrize("train", [{"undesirable_weight": 1.5}, slow({"loss_type": "apo_zero_unpaired"})])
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


def vllm_scores(replies):
    """Near the tiny model's own, with some that are missing."""
    return [[-math.log(tiny.VOCABULARY) + (id % 7 - 3) / 8 if id % 11 else None for id in ids] for ids in replies]


VLLM = {"use_vllm": True, "vllm_importance_sampling_clip_min": 0.2, "vllm_importance_sampling_clip_max": 1.2}
GAPS = ("sometimes", "seldom")
"""Rewards that do not apply to every reply. Neither applies to some."""
MODE = "vllm_importance_sampling_mode"


@pytest.mark.parametrize(
    ("train", "ways"),
    [
        ({"beta": 0.3, "temperature": 0.7, "loss_type": "grpo", "scale_rewards": "batch"}, SHARING),
        ({"mask_truncated_completions": True, "rewards": GAPS}, CUT),
        ({"multi_objective_aggregation": "normalize_then_sum", "rewards": GAPS}, CUT),
        (VLLM | {MODE: "sequence_mask", "beta": 0.3, "scale_rewards": "none"}, CUT),
        slow({}, SHARING),
        *(slow({"scale_rewards": scale, "rewards": GAPS}, CUT) for scale in ("batch", "none")),
        slow({"beta": 0.3, "loss_type": "bnpo", "mask_truncated_completions": True}, SHARING),
        *(slow({"loss_type": kind, "beta": 0.3}, CUT) for kind in methods.find("grpo").choices["loss_type"].split()),
        slow({"loss_type": "cispo", "epsilon_high": 5.0, "multi_objective_aggregation": "normalize_then_sum"}, CUT),
        slow({"loss_type": "luspo", "importance_sampling_level": "sequence", "delta": 0.9}, CUT),
        slow({"beta": 0.3, "use_bias_correction_kl": not trl.GRPOConfig.use_bias_correction_kl}, CUT),
        slow(VLLM | {MODE: "token_truncate", "importance_sampling_level": "sequence"}, CUT),
        slow(VLLM | {MODE: "token_mask", "loss_type": "vespo"}, CUT),
        slow(VLLM | {MODE: "sequence_truncate", "off_policy_mask_threshold": 0.0}, CUT),
        slow({"use_vllm": True, "vllm_importance_sampling_correction": False}, CUT),
    ],
    ids=lambda each: str(each) if each not in (SHARING, CUT) else "",
)
def test_grpo(compare, monkeypatch, train, ways):
    def generate(trainer, prompts, *_):
        replies = fixed_replies(prompts)
        return replies, vllm_scores(replies) if trainer.use_vllm else None, None

    def by_engine(_, prompts, limits, stops, advance, sampler, on_tokens, *__):
        for number, reply in enumerate(replies := fixed_replies(prompts)):
            on_tokens(number, reply)
        return replies

    class Vllm:
        def __init__(self, **_):
            self.sync_weights = self._iter_named_params = list

        def generate(self, prompts, *_):
            scores = vllm_scores(replies := fixed_replies(prompts))
            return prompts, replies, [[[score] for score in reply] for reply in scores], None, None

    monkeypatch.setattr(vllm_generation, "VLLMGeneration", Vllm)
    monkeypatch.setattr(grpo_trainer, "VLLMGeneration", Vllm)
    monkeypatch.setattr(trl.GRPOTrainer, "_generate_single_turn", generate)
    monkeypatch.setattr(engine, "generate", by_engine)
    Path("mine.py").write_text(REWARDS)
    exec(REWARDS, functions := {})
    train = dict(train)
    weights = dict(zip(train.pop("rewards", ("brevity", "letters")), (0.8, 0.2), strict=True))
    compare(
        "grpo",
        trl.GRPOTrainer,
        trl.GRPOConfig,
        [{"prompt": row["messages"][:2], "level": n + 1} for n, row in enumerate(tiny.rows(3))],
        train | {"num_generations": GROUP, "max_completion_length": 6},
        batch=3 * GROUP,
        ways=ways,
        spec={"rewards": [{"name": f"mine.py:{name}", "weight": weight} for name, weight in weights.items()]},
        reward_funcs=[functions[name] for name in weights],
        settings_too={"reward_weights": list(weights.values())},
    )
