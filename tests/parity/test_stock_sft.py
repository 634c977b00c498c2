"""Whole SFT runs on seeded random trees against stock `SFTTrainer`, on whichever device is here.

With plain SGD on one fixed batch, equal updates mean equal gradients.
"""

import random
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
import trl
from datasets import Dataset
from safetensors.torch import load
from transformers import AutoModelForCausalLM
from workspaces import model

from snaketune.tokens.store import TokenRows

ROWS = 10
SGD = {"optim": "sgd", "learning_rate": 0.05, "max_steps": 2, "max_grad_norm": 0, "lr_scheduler_type": "constant"}
EXPERTS = {"num_experts_per_tok": 2, "router_aux_loss_coef": 0.5}
LAYOUTS = {
    "full attention": ("qwen3", {}),
    "a window": ("mistral", {"sliding_window": 12}),
    "soft caps": ("gemma2", {"sliding_window": 12, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 1.0}),
    "sinks": ("gpt_oss", EXPERTS | {"sliding_window": 12, "num_local_experts": 4}),
    "a balance loss": ("qwen3_moe", EXPERTS | {"num_experts": 4, "moe_intermediate_size": 32}),
}


def random_conversations(seed):
    """Each starts as an earlier one does, up to the middle of a message, and some replies are context only."""
    draw, made = random.Random(seed), []
    for number in range(ROWS):
        earlier = draw.choice(made)["messages"] if made and draw.random() < 0.85 else []
        kept = draw.randint(len(earlier) // 2, len(earlier))
        messages = [dict(message) for message in earlier[:kept]]
        if messages:
            messages[-1]["content"] += f" {number}"
        while len(messages) <= kept or len(messages) % 2:
            words = " ".join(draw.choices(tiny.WORDS, k=draw.randint(1, 9)))
            reply = {"role": "assistant", "weight": int(draw.random() < 0.6)}
            messages.append((reply if len(messages) % 2 else {"role": "user"}) | {"content": words})
        messages[-1]["weight"] = 1
        made.append({"messages": messages})
    return made


def stock(train):
    """Its losses and weights, in fp32 with the model's own attention formula."""
    rows = TokenRows(Path("results/tokens/whole"), "train")
    sequences = [sequence for row in range(len(rows)) for sequence in rows[row]]
    labelled = [{"input_ids": ids, "labels": np.where(trained, ids.astype(int), -100)} for ids, trained in sequences]
    fixed = {"use_cpu": not torch.cuda.is_available(), "bf16": False, "logging_steps": 1, "save_strategy": "no"}
    trainer = trl.SFTTrainer(
        AutoModelForCausalLM.from_pretrained("base", attn_implementation="eager"),
        trl.SFTConfig("trl", activation_checkpointing=False, disable_tqdm=True, **train | fixed),
        train_dataset=Dataset.from_list(labelled),
    )
    trainer.train()
    trainer.save_model("trl")
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return losses, load(Path("trl/model.safetensors").read_bytes())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_loss_and_updates_are_those_of_sft_trainer(workspace, monkeypatch, layout):
    monkeypatch.setattr("trl.trainer.base_trainer._BaseTrainer._send_telemetry", lambda _: None)
    family, changes = LAYOUTS[layout]
    tiny.save(Path("base"), family, **changes)
    tiny.write_rows(Path("chat.jsonl"), random_conversations(layout))
    train = SGD | {"per_device_train_batch_size": ROWS}
    if "router_aux_loss_coef" in changes:
        train["router_aux_loss_coef"] = changes["router_aux_loss_coef"]
    ways = {"whole": model(train), "cut": model(train, tokens_per_pass=16)}
    if torch.cuda.is_available() and "num_experts_per_tok" not in changes:  # rounding may pick another expert
        ways["half"] = model(train | {"bf16": True})
    workspace.build(datasets={"chat": {"source": "chat.jsonl", "split": {"test": 0}}}, models=ways)

    losses, theirs = stock(train)
    before = load(Path("base/model.safetensors").read_bytes())
    for name in ways:
        training, ours = workspace.read(f"models/{name}/training.json"), load(workspace.weights(name))
        assert training["shared_prefixes"] and not training["fast_paths"]["dropped"]
        if name == "half" and training["hardware"].endswith("fp16"):
            continue  # the loss scaler may skip a first step
        tolerance = 0.05 if name == "half" else 1e-4
        assert training["loss"] == pytest.approx(losses, rel=tolerance), name
        updates = [torch.cat([(state[key] - before[key]).flatten() for key in before]) for state in (ours, theirs)]
        assert (updates[0] - updates[1]).norm() < tolerance * updates[1].norm(), name
    whole, cut = (workspace.read(f"models/{name}/training.json") for name in ("whole", "cut"))
    assert whole["tokens"] > 1.3 * whole["tokens_computed"] < 1.3 * cut["tokens_computed"]
