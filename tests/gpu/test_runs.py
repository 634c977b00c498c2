"""Whole stages on a GPU, in its half precision, with no network."""

import socket
from collections import Counter
from pathlib import Path

import pytest
import tiny
import torch
from comparing import alone, assert_same, load, random_rows, shared, takes_trees
from workspaces import crash, model

from snaketune.compute import compiled_regions, head, self_check
from snaketune.compute.attention import efficient, flash
from snaketune.compute.fused import gate, lora, norm, rotary
from snaketune.errors import UserError
from snaketune.inference import engine
from snaketune.inference.engine import cuda_graphs, decode_attention, decode_options, slots
from snaketune.models import hardware

HALF = {"bf16": True, "max_steps": 3}
GRPO = HALF | {"num_generations": 4, "max_completion_length": 6, "beta": 0.1, "max_steps": 2}
REWARD = "def high(completion_ids, **_):\n    return [sum(ids) / len(ids) / 100 for ids in completion_ids]\n"
RUNS = {
    "full": model(HALF),
    "lora": model(HALF, lora={"r": 4}),
    "qlora": model(HALF, lora={"r": 4}, quantize="nf4"),
    "dpo": model(HALF, method="dpo", data="pairs"),
    "grpo": model(GRPO, method="grpo", lora={"r": 4}, rewards=["mine.py:high"]),
}


def has_flash():
    return torch.cuda.get_device_capability()[0] >= 8


@pytest.fixture
def offline(monkeypatch):
    def refuse(*_):
        raise AssertionError("a stage used the network")

    monkeypatch.setattr(socket.socket, "connect", refuse)


@pytest.mark.parametrize("name", RUNS)
def test_it_trains_on_every_fast_path_and_says_so(workspace, offline, name):
    if name == "qlora":
        pytest.importorskip("bitsandbytes")
    Path("mine.py").write_text(REWARD)
    tiny.write_rows(Path("pairs.jsonl"), tiny.pairs(24))
    workspace.config["datasets"]["pairs"] = {"source": "pairs.jsonl", "split": {"test": 0}}
    evals = {"e": {"data": "chat", "metrics": ["loss", "stop_rate"], "max_new_tokens": 4, "limit": 6}}
    workspace.build(models={"m": RUNS[name]}, evals=evals if name in ("full", "qlora") else {})
    training = workspace.read("models/m/training.json")
    expected = [self_check, head, norm, gate, rotary, flash if has_flash() else efficient]
    expected += [lora] * ("lora" in RUNS[name]) + [compiled_regions] * compiled_regions.compiles(torch.device("cuda"))
    names = {each.NAME for each in expected}
    if name == "grpo":
        names |= {
            slots.NAME,
            cuda_graphs.NAME,
            decode_options.MERGED,
            decode_options.KEPT,
            decode_attention.FLASH if has_flash() else decode_attention.MASKED,
        }
    assert training["fast_paths"] == {"ran": sorted(names), "dropped": {}}
    assert training["hardware"].endswith("in bf16" if has_flash() else "in fp16")
    assert training["weights_changed"] > 0.3
    if name in ("full", "qlora"):
        loss = workspace.read("evals/e/m/metrics.json")["loss"]
        assert loss["value"] < loss["baseline"]


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3", {}),
        ("mistral", {"sliding_window": 40}),
        ("gemma2", {"sliding_window": 40, "attn_logit_softcapping": 2.0}),
    ],
)
def test_half_precision_gives_the_gradients_of_fp32(tmp_path, family, changes):
    gpu = hardware.detect()
    runner, rows = load(tmp_path, family, device=gpu, **changes), random_rows(0, count=5, longest=150)
    plain = alone(runner, rows)
    assert takes_trees(runner, rows, gpu)
    with gpu.autocast():
        assert_same(shared(runner, rows, size=512), plain, 0.05)


def test_cudnn_is_never_asked_to_plan_for_a_shape():
    torch.backends.cuda.enable_cudnn_sdp(True)
    hardware.detect()
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_a_step_that_overflows_fp16_is_named(workspace, capsys):
    spec = model({"fp16": True, "max_steps": 2}, lora={"r": 4, "lora_alpha": 100_000})
    with pytest.raises(UserError, match="fp16 overflowed until the last step"):
        workspace.build(models={"m": spec})
    assert "step 2 is skipped" in capsys.readouterr().err


def test_a_resumed_run_has_the_loss_scale_and_the_dropout_of_an_unbroken_one(workspace, at_step):
    spec = model(HALF | {"save_steps": 1}, lora={"r": 4, "lora_dropout": 0.2})
    workspace.build(models={"whole": spec})
    at_step(3, crash)
    with pytest.raises(KeyboardInterrupt):
        workspace.build(models={"whole": spec, "broken": spec})
    loops = []
    at_step(3, loops.append)
    workspace.build()
    whole, broken = (workspace.read(f"models/{name}/training.json") for name in ("whole", "broken"))
    assert (broken["resumed_from_step"], broken["loss"]) == (2, pytest.approx(whole["loss"], rel=1e-5))
    (saved,) = Path(".snaketune/checkpoints/whole").glob("*/checkpoint-3")
    scaler = loops[0].accelerator.scaler
    assert has_flash() or scaler.state_dict() == torch.load(saved / "scaler.pt")


def test_stochastic_rounding_is_refused_without_bf16(workspace):
    if has_flash():
        pytest.skip("this GPU has bf16")
    with pytest.raises(UserError, match="models.m.stochastic_rounding: needs bf16, which .* lacks"):
        workspace.build(models={"m": model(HALF, stochastic_rounding=True)})


@pytest.mark.parametrize("settings", [{}, {"lora": {"r": 4}}], ids=["full", "lora"])
def test_a_step_makes_one_attention_call_a_layer_and_waits_once(workspace, at_step, simulated, settings):
    noted = []
    for step in (2, 3):
        at_step(
            step,
            lambda trainer: noted.append((simulated.COUNTS.copy(), simulated.SYNCS.copy(), trainer.gradients.ahead)),
        )
    workspace.build(models={"m": model(HALF, **settings)})
    (counts, waits, ahead), (later_counts, later_waits, _) = noted
    kernel = "_flash_attention" if has_flash() else "_efficient_attention"
    calls = {name: count for name, count in (later_counts - counts).items() if "attention" in name}
    assert calls == {f"{kernel}_forward": 2, f"{kernel}_backward": 2}
    assert len(ahead.passes[0].tree.segments) > 4
    ours = Counter({place: n for place, n in (later_waits - waits).items() if "accelerate/" not in place})
    assert ours.total() == 1, later_waits - waits
    assert not has_flash() or ours == later_waits - waits, "only fp16's loss scaler may wait too"


def test_a_generated_token_meets_no_new_shape_and_no_wait(tmp_path, simulated):
    from simulated_card import attention

    gpu = hardware.detect()
    runner, rows = load(tmp_path, "qwen3", "lora", device=gpu), random_rows(0, count=2)
    runner.model.to(gpu.dtype).eval()
    assert takes_trees(runner, rows)
    costs, prompts = [], [row.ids.tolist() for row in rows]
    for limit in (1, 9, 25):
        attention.SHAPES.clear()
        simulated.COUNTS.clear()
        simulated.SYNCS.clear()
        engine.generate(runner, prompts, [limit] * len(prompts), [-1])
        costs.append((len(attention.SHAPES), simulated.COUNTS.copy(), simulated.SYNCS.total()))
    _, (shapes, counts, waits), (more_shapes, more_counts, more_waits) = costs
    assert shapes == more_shapes <= 1
    assert more_waits - waits == 2
    assert (more_counts - counts).pop("graph") == 16
    assert (more_counts - counts).total() < 2 * 16


def test_idle_slots_are_left_out_and_no_reply_changes(tmp_path, monkeypatch):
    gpu, sizes, own = hardware.detect(), [], slots.Slots._step
    runner, rows = load(tmp_path, "qwen3", device=gpu), random_rows(0, count=7)
    runner.model.to(gpu.dtype).eval()
    assert takes_trees(runner, rows)
    prompts, limits = [row.ids.tolist() for row in rows[:7]], [3, 3, 12, 3, 3, 20, 12]
    all_slots = engine.generate(runner, prompts, limits, [-1])
    monkeypatch.setattr(slots, "FEWEST_ON_A_GPU", 1)
    monkeypatch.setattr(slots.Slots, "_step", lambda self: sizes.append(self.live) or own(self))
    fewer = engine.generate(runner, prompts, limits, [-1])
    assert list(dict.fromkeys(sizes)) == [7, 4, 1]
    assert sum(one == other for one, other in zip(fewer, all_slots, strict=True)) >= 6  # a GPU rounds by the shape
