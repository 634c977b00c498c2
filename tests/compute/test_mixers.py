"""Gated delta layers along a tree's forks, and experts under autocast."""

import pytest
import torch
from comparing import DEVICE, alone, assert_same, load, random_rows, shared, takes_trees

from snaketune.compute import delta_rule, fast_paths, mixers
from snaketune.compute.fused import experts
from snaketune.models import hardware

DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16}


def remembering(folder, mode="full"):
    """As it is made, such a layer forgets within a few tokens, which would hide a wrong state at a fork."""
    runner = load(folder, "qwen3_5_text", mode, device=DEVICE, **DELTA)
    for name, weight in runner.model.named_parameters():
        if name.endswith("A_log"):
            weight.data.fill_(-4)
    return runner


@pytest.mark.parametrize(("seed", "mode"), [(0, "full"), (1, "full"), (2, "lora")])
def test_the_delta_rule_on_a_tree_gives_the_gradients_of_rows_alone(tmp_path, seed, mode):
    runner, rows = remembering(tmp_path, mode), random_rows(seed, longest=90)
    plain = alone(runner, rows)
    assert takes_trees(runner, rows)
    assert_same(shared(runner, rows, size=2048), plain)
    assert fast_paths.taken[delta_rule.NAME] and not fast_paths.taken[mixers.NAME]


def test_a_delta_rule_that_loses_its_state_at_forks_gives_way_to_padded_paths(tmp_path, monkeypatch):
    monkeypatch.setattr(delta_rule.Span, "level", 0)
    runner, rows = remembering(tmp_path), random_rows(0)
    plain = alone(runner, rows)
    assert takes_trees(runner, rows)
    assert_same(shared(runner, rows), plain)
    assert "differ from the plain path's" in fast_paths.dropped[delta_rule.NAME]


def test_experts_multiply_in_half_precision_and_train_in_fp32(tmp_path):
    half = hardware.Hardware(DEVICE.device, torch.bfloat16, "", 0)
    changes = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}  # rounding picks no other
    runner, rows = load(tmp_path, "qwen3_moe", device=DEVICE, **changes), random_rows(0)
    plain = alone(runner, rows)
    assert takes_trees(runner, rows, half)
    with half.autocast():
        assert_same(shared(runner, rows), plain, 0.05)
    assert fast_paths.taken[experts.NAME]
