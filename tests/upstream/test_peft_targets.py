"""PEFT's private and undocumented names do what `upstream/peft_targets.py` says."""

import pytest
import tiny
from peft import LoraConfig

from snaketune.upstream import peft_targets

pytestmark = pytest.mark.unit


def test_mambas_output_projection_is_refused_and_no_other():
    mamba = tiny.model("mamba")
    assert peft_targets.refuses_layer(mamba, "backbone.layers.0.mixer.out_proj")
    assert not peft_targets.refuses_layer(mamba, "backbone.layers.0.mixer.in_proj")
    assert not peft_targets.refuses_layer(tiny.model(), "layers.0.out_proj")


def test_a_target_is_a_whole_ending_that_is_not_excluded():
    config = LoraConfig(target_modules=["q_proj"], exclude_modules=r"visual\..*")
    names = ["layers.0.q_proj", "layers.0.kq_proj", "visual.0.q_proj"]
    assert [name for name in names if peft_targets.is_target(config, name)] == names[:1]


def test_the_names_of_experts_become_their_stacked_weights_in_a_copy():
    model = tiny.model("qwen3_moe", num_experts=2, num_experts_per_tok=2, moe_intermediate_size=32)
    config = LoraConfig(target_modules=["q_proj", "down_proj"])
    converted = peft_targets.for_stacked_experts(config, model)
    assert (set(converted.target_modules), set(converted.target_parameters)) == ({"q_proj"}, {"down_proj"})
    assert config.target_modules == {"q_proj", "down_proj"}
