"""Distillation and ORPO on a GPU, in its half precision."""

from collections import Counter
from pathlib import Path

import pytest
import tiny
from workspaces import model

from snaketune.compute import self_check

pytestmark = pytest.mark.slow
METHODS = {"distill": {"teacher": "teacher"}, "orpo": {"data": "pairs"}}


def build(workspace, method, halves, **settings):
    tiny.save(Path("large"), hidden_size=96, initializer_range=0.15)
    tiny.write_rows(Path("pairs.jsonl"), tiny.pairs(32))
    workspace.config["datasets"]["pairs"] = {"source": "pairs.jsonl", "split": {"test": 0.25}}
    train, spec = {"max_steps": 3, "eval_strategy": "steps", "eval_steps": 3}, METHODS[method] | settings
    models = {f"m{half:d}": model(train | {"bf16": half}, method=method, **spec) for half in halves}
    workspace.build(models=models | {"teacher": {"base": "large"}})
    return [workspace.read(f"models/{name}/training.json") for name in models]


@pytest.mark.parametrize("settings", [{}, {"lora": {"r": 4, "lora_alpha": 8}}, {"share_prefixes": False}], ids=str)
@pytest.mark.parametrize("method", METHODS)
def test_half_precision_follows_fp32(workspace, method, settings):
    whole, half = build(workspace, method, [False, True], **settings)
    assert half["fast_paths"]["dropped"] == {}
    assert (self_check.NAME in half["fast_paths"]["ran"]) == settings.get("share_prefixes", True)
    assert half["loss"] == pytest.approx(whole["loss"], rel=0.03)
    assert half["test_loss"][0]["loss"] == pytest.approx(whole["test_loss"][0]["loss"], rel=0.03)


@pytest.mark.parametrize("method", METHODS)
def test_a_step_waits_once(workspace, at_step, simulated, method):
    waits = []
    for step in (2, 3):
        at_step(step, lambda _: waits.append(simulated.SYNCS.copy()))
    build(workspace, method, [True])
    ours = Counter({place: n for place, n in (waits[1] - waits[0]).items() if "accelerate/" not in place})
    assert ours.total() == 1, ours
