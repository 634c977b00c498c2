"""Images on a GPU, in its half precision."""

from pathlib import Path

import pictures
import pytest
import tiny
import torch
from workspaces import model

from snaketune.compute import self_check
from snaketune.errors import UserError
from snaketune.models import hardware

GRPO = {"num_generations": 4, "max_completion_length": 6}
LORA = {"r": 4, "lora_alpha": 8}  # with a larger scale, fp16 skips its first steps
RUNS = {
    "frozen": ("qwen3-vl", {"lora": LORA}),
    "projector": ("smolvlm", {"images": {"train": "projector"}}),
    "all": ("mistral3", {"images": {"train": "all"}}),
    "padded": ("gemma3", {"lora": LORA}),
}


@pytest.mark.parametrize(
    "run", [pytest.param(name, marks=() if name == "frozen" else pytest.mark.slow) for name in RUNS]
)
def test_half_precision_follows_fp32_and_every_reply_is_scored(workspace, run):
    family, settings = RUNS[run]
    pictures.save("base", family)
    tiny.write_rows(Path("chat.jsonl"), pictures.rows(3, 6))
    models = {f"m{half:d}": model({"max_steps": 2, "bf16": half}, **settings) for half in (False, True)}
    evals = {"e": {"data": "chat", "models": "m1", "metrics": "exact_match", "max_new_tokens": 4}}
    workspace.build(models=models, evals=evals)
    whole, half = (workspace.read(f"models/{name}/training.json") for name in models)
    assert list(half["fast_paths"]["dropped"]) == [self_check.NAME] * (family in pictures.PADDED)
    assert half["loss"] == pytest.approx(whole["loss"], rel=0.03)
    assert (
        workspace.read("evals/e/m1/metrics.json")["exact_match"]["n"]
        == workspace.read("datasets/chat/summary.json")["test"]
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", pictures.FAMILIES)
def test_a_trained_projector_gives_the_same_loss_in_an_eval(workspace, family, request):
    """Training holds fp32 weights under autocast, and an eval half-precision ones without it."""
    if family == "gemma4" and hardware.detect().dtype == torch.float16:
        reason = "the image check refuses it: its gradients differ by 0.11, and fp16 is allowed 0.1"
        request.applymarker(pytest.mark.xfail(raises=UserError, reason=reason))
    pictures.save("base", family)
    tiny.write_rows(Path("chat.jsonl"), pictures.rows(3, 6))
    train = {"max_steps": 12, "bf16": True, "eval_strategy": "steps", "eval_steps": 12}  # fp16 skips the first
    workspace.build(models={"m": model(train, images={"train": "projector"})}, evals={"e": {"data": "chat"}})
    (in_training,) = workspace.read("models/m/training.json")["test_loss"]
    assert workspace.read("evals/e/m/metrics.json")["loss"]["value"] == pytest.approx(in_training["loss"], rel=0.01)


@pytest.mark.slow
def test_grpo_replays_its_graphs_after_images(workspace):
    pictures.save("base", "qwen3-vl")
    tiny.write_rows(Path("chat.jsonl"), pictures.rows(3, 4))
    Path("reward.py").write_text(
        "def longer(completions, **_):\n    return [len(each[0]['content']) for each in completions]"
    )
    spec = model(GRPO | {"max_steps": 3, "bf16": True}, method="grpo", rewards="reward.py:longer", lora={"r": 4})
    workspace.build(models={"m": spec})
    paths = workspace.read("models/m/training.json")["fast_paths"]
    assert paths["dropped"] == {} and "graphs kept between steps" in paths["ran"]
