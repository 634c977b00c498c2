"""Every method gives the losses, replies and scores in recorded.json, so a change of structure changes no number.

After a change that is meant to alter them, `RECORD=1 pytest -m slow` on this file writes them anew. Sampled replies
follow the processor's rounding, so on another processor record the commit before your change first.
"""

import json
import os
from pathlib import Path

import pytest
import tiny
from talks import TALK
from workspaces import model

from snaketune.data.rows import read_rows

RECORDED = Path(__file__).with_name("recorded.json")
LENGTH = "def length(completion_texts, **_):\n    return [len(text) for text in completion_texts]\n"
STEPS = {"optim": "sgd", "learning_rate": 0.05, "max_steps": 4, "save_steps": 2}
SAMPLING = {"num_generations": 4, "max_completion_length": 5, "temperature": 0.8}
HISTORY = ("loss", "test_loss", "curves", "tokens", "tokens_computed", "episodes", "unscored", "checks")


def every_method(workspace):
    """Writes the rows and the code, and returns the config's models."""
    tiny.save(Path("large"), hidden_size=96, num_hidden_layers=3)
    tiny.write_rows(Path("pairs.jsonl"), tiny.pairs(32))
    Path("mine.py").write_text(LENGTH + TALK)
    workspace.config["datasets"] |= {
        "pairs": {"source": "pairs.jsonl", "split": {"test": 0.25}},
        "talks": {"environment": "mine.py:Talk", "episodes": {"train": 8, "test": 4}},
    }
    checked, grpo = STEPS | {"eval_strategy": "steps", "eval_steps": 2}, STEPS | SAMPLING | {"beta": 0.1}
    return {
        "large": {"base": "large"},
        "sft": model(checked | {"optim": "adamw_torch", "learning_rate": 0.003}),
        "lora": model(checked | {"neftune_noise_alpha": 5}, lora={"r": 4, "lora_alpha": 8, "lora_dropout": 0.1}),
        **{method: model(checked, method=method, data="pairs") for method in ("dpo", "kto", "reward", "orpo")},
        "distill": model(checked, method="distill", teacher="large"),
        "grpo": model(grpo, method="grpo", rewards=["mine.py:length", {"name": "reward", "weight": 2}]),
        "grpo_lora": model(STEPS | SAMPLING, parent="lora", method="grpo", rewards=["mine.py:length"]),
        "agent": model(grpo, method="grpo", data="talks", rewards="environment", max_turns=3),
    }


def figures(workspace):
    found = {}
    for file in sorted(Path("results").glob("models/*/training.json")):
        training = json.loads(file.read_text())
        found[str(file.relative_to("results"))] = {name: training[name] for name in HISTORY}
    for file in sorted(Path("results").glob("*/*/*/metrics.json")):
        found[str(file.relative_to("results"))] = json.loads(file.read_text())
    for file in sorted(Path("results").glob("*/*/*/predictions.jsonl")):
        found[str(file.relative_to("results"))] = [
            {name: row.get(name) for name in ("reply", "scores")} for row in read_rows(file)
        ]
    found["generated"] = [row["messages"][-1] for row in read_rows(Path("results/datasets/made/train.jsonl"))]
    return dict(flat(found))


def flat(value, path=""):
    if isinstance(value, dict | list):
        for name, part in value.items() if isinstance(value, dict) else enumerate(value):
            yield from flat(part, f"{path} {name}".strip())
    elif value is not None:
        yield path, float(f"{value:.7g}") if isinstance(value, float) else value


@pytest.mark.slow
def test_losses_replies_and_scores_are_the_recorded_ones(workspace):
    models = every_method(workspace)
    models["fluent"] = model({"max_steps": 30})
    made = {"model": "fluent", "prompts": "chat", "samples": 2, "temperature": 0.7, "scores": ["mine.py:length"]}
    workspace.config["datasets"]["made"] = {"generate": made | {"keep": "best", "max_new_tokens": 8}}
    replies = {"metrics": ["loss", "exact_match", "label_accuracy", "mine.py:length", "reward"], "max_new_tokens": 6}
    evals = {
        "chat": {"data": "chat", "models": ["fluent", "grpo_lora"]} | replies,
        "pairs": {"data": "pairs", "models": ["dpo", "reward"], "metrics": ["preference_accuracy"]},
        "talks": {"data": "talks", "models": ["agent"], "metrics": ["environment"], "max_new_tokens": 5},
    }
    workspace.build(models=models, evals=evals)
    found = figures(workspace)
    if os.environ.get("RECORD"):
        RECORDED.write_text(json.dumps(found, indent=0) + "\n")
    assert found == {
        path: pytest.approx(value, rel=1e-4, abs=1e-5) if isinstance(value, float) else value
        for path, value in json.loads(RECORDED.read_text()).items()
    }
