"""transformers' private and undocumented names do what `upstream/transformers_models.py` says."""

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file

from snaketune.upstream import transformers_models

pytestmark = pytest.mark.unit
IDS = torch.arange(20, 28)[None]
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def test_a_switch_of_attention_reaches_the_layers_and_can_be_undone():
    model, calls = tiny.model(), []
    transformers.AttentionInterface.register("noted", lambda _, query, *__, **___: (calls.append(1) or query, None))
    own = transformers_models.attention_implementation(model.config)
    for name in ("noted", own):
        transformers_models.set_attention_implementation(model.config, name)
        model(input_ids=IDS)
        assert len(calls) == model.config.num_hidden_layers


def test_only_a_model_that_looks_its_attention_up_can_have_it_replaced():
    assert transformers_models.can_replace_attention(tiny.model())
    assert not transformers_models.can_replace_attention(tiny.model("bloom"))


def test_a_model_is_built_by_its_own_class_without_the_kernels_that_its_config_names():
    named = {"attn_implementation": "no-such/kernel", "experts_implementation": "no_such_kernel"}
    config = transformers.Qwen3MoeConfig(**tiny.model("qwen3_moe", **EXPERTS).config.to_dict() | named)
    transformers_models.forget_named_kernels(config)
    model = transformers_models.from_config(transformers.Qwen3MoeForCausalLM, config, dtype=torch.bfloat16)
    assert model(input_ids=IDS).logits.dtype == torch.bfloat16


def test_fp8_and_mxfp4_can_be_expanded_as_they_load():
    methods = ("fp8", "mxfp4", "gptq", "bitsandbytes", None)
    assert list(filter(transformers_models.can_dequantize, methods)) == ["fp8", "mxfp4"]


def test_a_models_blocks_are_named_by_their_class():
    assert transformers_models.layer_classes(tiny.model()) == {"LlamaDecoderLayer"}


def test_the_output_layer_is_never_quantized():
    assert "lm_head" in transformers_models.never_quantized(tiny.model())


def test_tensors_go_between_a_checkpoints_layout_and_the_models(tmp_path):
    tiny.model("qwen3_moe", **EXPERTS).save_pretrained(tmp_path)
    saved, model = load_file(tmp_path / "model.safetensors"), transformers.Qwen3MoeForCausalLM.from_pretrained(tmp_path)
    assert saved.keys() != model.state_dict().keys()
    assert set(map(transformers_models.tensor_renamer(model), saved)) == model.state_dict().keys()
    torch.testing.assert_close(transformers_models.in_checkpoint_layout(model, model.state_dict()), saved)
