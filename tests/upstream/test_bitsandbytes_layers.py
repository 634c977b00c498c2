"""bitsandbytes' switches, and what transformers keeps of them, do what `upstream/` says."""

import json

import torch
from comparing import alone, assert_same, load, random_rows
from safetensors.torch import load_file

from snaketune.models import quantization
from snaketune.models.loaded import LoadedModel


def test_an_evaluation_leaves_4_bit_gradients_as_they_were(tmp_path):
    """Loading disables the repacking. Only a CPU with AVX512-BF16 would do it."""
    model, rows = load(tmp_path, "llama", "4-bit").model, random_rows(0, count=2)
    before = alone(model, rows)
    with torch.no_grad():
        model.eval()(input_ids=torch.tensor([[5, 6]]))
    assert_same(alone(model.train(), rows), before, 1e-6)


def test_an_expanded_model_is_saved_as_a_plain_one(tmp_path):
    model = load(tmp_path, "llama", "4-bit").model.unload()
    quantization.expand(LoadedModel(model), torch.float32)
    model.save_pretrained(tmp_path / "out")
    assert not quantization.are_in(model)
    assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())
    assert load_file(tmp_path / "out/model.safetensors").keys() == load_file(tmp_path / "model.safetensors").keys()
