"""The loop against transformers' `Trainer`: the same updates, logs, evaluations and checkpoints, at the same steps."""

import ast
import re
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
from workspaces import model

from snaketune.tokens.store import TokenRows

RUN = {"max_steps": 7, "per_device_train_batch_size": 2, "learning_rate": 0.01, "logging_steps": 1}
COMPARED = ("loss", "grad_norm", "learning_rate", "eval_loss", "train_loss", "epoch")
BY_EPOCH = dict.fromkeys(("logging_strategy", "eval_strategy", "save_strategy"), "epoch")
BY_LOSS = {"eval_strategy": "steps", "eval_steps": 1, "optim": "sgd", "learning_rate": 0.2}
CASES = {
    "adamw": {"weight_decay": 0.5, "adam_beta1": 0.8, "adam_beta2": 0.9, "adam_epsilon": 1e-3, "max_grad_norm": 0.3}
    | {"lr_scheduler_type": "cosine", "warmup_steps": 0.2, "logging_steps": 3, "logging_first_step": True}
    | {"eval_strategy": "steps", "eval_steps": 2, "eval_delay": 3, "eval_on_start": True, "save_steps": 2}
    | {"save_total_limit": 2, "activation_checkpointing": True}
    | {"activation_checkpointing_kwargs": {"use_reentrant": True, "every_n_layers": 2}},
    "epochs": BY_EPOCH
    | {"optim": "sgd", "optim_args": "momentum=0.9", "max_grad_norm": 0}
    | {"lr_scheduler_type": "polynomial", "lr_scheduler_kwargs": {"power": 2}},
    "plateau": BY_LOSS
    | {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0, "threshold": 0.2}}
    | {"save_steps": 7},
    "best": BY_LOSS | {"save_strategy": "best", "metric_for_best_model": "loss", "greater_is_better": True},
    "greedy": BY_LOSS | {"lr_scheduler_type": "greedy", "lr_scheduler_kwargs": {"patience": 1}, "save_steps": 7},
    **{name: {"optim": name, "save_steps": 7} for name in ("adafactor", "adagrad", "rmsprop", "adamw_8bit")},
}
SLOW = ("greedy", "adafactor", "adagrad", "rmsprop", "adamw_8bit")


def labelled(split):
    rows = TokenRows(Path("results/tokens/m"), split)
    sequences = (rows[row][0] for row in range(len(rows)))
    return [
        {"input_ids": ids.tolist(), "labels": np.where(trained, ids.astype(int), -100).tolist()}
        for ids, trained in sequences
    ]


def compared(logs):
    """Each figure by its step and its name. A run's summary is told from a step's log by `train_loss`."""
    return {(step, name): figures[name] for step, figures in logs for name in COMPARED if name in figures}


@pytest.mark.parametrize("case", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in CASES])
def test_it_does_what_the_trainer_does(workspace, capsys, case):
    """All training rows are alike, so that their order does not matter. An epoch has three steps."""
    row, held_out, test = tiny.rows(3)
    files = {"train": [row] * 6, "validation": [held_out], "test": [test]}
    source = {split: tiny.write_rows(Path(f"{split}.jsonl"), rows).name for split, rows in files.items()}
    train = RUN | CASES[case]
    workspace.build(datasets={"chat": {"source": source, "deduplicate": False}}, models={"m": model(train)})
    printed = re.findall(r"step (\d+): (\{.*)", capsys.readouterr().out)

    theirs = AutoModelForCausalLM.from_pretrained("base")
    before = {name: value.clone() for name, value in theirs.state_dict().items()}
    args = TrainingArguments("stock", use_cpu=True, disable_tqdm=True, **train)
    trainer = Trainer(theirs, args, train_dataset=labelled("train"), eval_dataset=labelled("validation"))
    trainer.train()

    expected = compared((entry["step"], entry) for entry in trainer.state.log_history)
    tolerance = 0.02 if case in SLOW else 2e-3  # they divide gradients that are rounding error by their own size
    assert compared((int(step), ast.literal_eval(text)) for step, text in printed) == pytest.approx(expected, tolerance)
    ours = load(workspace.weights("m"))
    updates = [
        torch.cat([(each[name] - before[name]).flatten() for name in ours]) for each in (ours, theirs.state_dict())
    ]
    assert (updates[0] - updates[1]).norm() < tolerance * updates[1].norm()
    kept = {path.name for path in Path(".snaketune/checkpoints").glob("m/*/checkpoint-*")}
    assert kept == {path.name for path in Path("stock").glob("checkpoint-*")}
