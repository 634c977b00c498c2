"""Quantization-aware training: its grids beside torchao's and llama.cpp's, and its steps beside TRL's."""

import subprocess
import sys
from pathlib import Path

import pytest
import stock
import tiny
import torch
from safetensors.torch import load
from trl import SFTConfig, SFTTrainer
from workspaces import environment, model

from snaketune import workflow
from snaketune.compute.fake_quantization import FORMATS, rounded
from snaketune.config.qat import GROUP_SIZES
from snaketune.errors import UserError
from snaketune.models.resolved import ResolvedModel
from snaketune.training import model_size

SLOW = pytest.mark.slow
BY_THEIR_MAKERS = """
import torch
from gguf import GGMLQuantizationType, quants
from torchao.prototype.mx_formats.config import ScaleCalculationMode
from torchao.prototype.mx_formats.mx_tensor import MXTensor
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.quantization.qat import IntxFakeQuantizeConfig, IntxFakeQuantizer

def nvfp4(x):
    return NVFP4Tensor.to_nvfp4(x, per_tensor_scale=per_tensor_amax_to_scale(x.abs().max())).dequantize(x.dtype)

x, q4_0 = torch.load("values.pt"), GGMLQuantizationType.Q4_0
mx = MXTensor.to_mx(x, torch.float4_e2m1fn_x2, 32, ScaleCalculationMode.RCEIL).dequantize(x.dtype)
int4 = IntxFakeQuantizer(IntxFakeQuantizeConfig(torch.int4, group_size=32))
int8 = IntxFakeQuantizer(IntxFakeQuantizeConfig(torch.int8, "per_token", is_symmetric=False))
found = {
    "q4_0": (torch.from_numpy(quants.dequantize(quants.quantize(x.numpy(), q4_0), q4_0)), x),
    "w4a8": (int4(x), int8(x)),
    "mxfp4": (mx, mx),
    "nvfp4": (nvfp4(x), torch.cat([nvfp4(token) for token in x.split(1)])),
}
torch.save(found, "rounded.pt")
"""


def values():
    """Rows of sizes from 0.001 to 100, and a group of zeros."""
    drawn = torch.randn(64, 128, generator=torch.Generator().manual_seed(0)) * torch.logspace(-3, 2, 64)[:, None]
    drawn[5, :32] = 0
    return drawn


@SLOW
def test_each_grid_is_that_of_the_formats_makers(tmp_path):
    packages = ["--no-deps", "--target", tmp_path / "lib", "torchao==0.18.0", "gguf"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *packages], check=True)
    torch.save(values(), tmp_path / "values.pt")
    subprocess.run([sys.executable, "-c", BY_THEIR_MAKERS], cwd=tmp_path, env=environment(PYTHONPATH="lib"), check=True)
    theirs = torch.load(tmp_path / "rounded.pt")
    assert theirs.keys() == FORMATS.keys()
    for name, sides in theirs.items():
        for rounding, expected in zip(FORMATS[name], sides, strict=True):
            same = rounded(values(), rounding, GROUP_SIZES[name]).isclose(expected, rtol=1e-5, atol=0)
            # A group's peak lies half-way between two steps of int4, so the last bit decides.
            assert same.float().mean() > 0.999, name


@pytest.mark.unit
@pytest.mark.parametrize("name", FORMATS)
def test_a_group_has_16_values_a_token_is_rounded_alone_and_gradients_pass(name):
    (weights, activations), group, exact = FORMATS[name], GROUP_SIZES[name], values().requires_grad_()
    found = rounded(exact, weights, group)
    assert max(len(each.unique()) for each in found.view(-1, group)) <= 16
    assert 0.05 < (found - exact).norm() / exact.norm() < 0.15
    assert torch.autograd.grad(found.sum(), exact)[0].eq(1).all()
    alone = torch.cat([rounded(token, activations, group) for token in exact.split(1)])
    assert rounded(exact, activations, group).equal(alone)
    assert not any(rounded(torch.zeros(2, group), rounding, group).any() for rounding in FORMATS[name])


@SLOW
def test_it_trains_as_trl_does_on_rounded_layers(workspace, capsys):
    class Rounded(SFTTrainer):
        def __init__(self, network, **others):
            for layer in (each for each in network.model.modules() if isinstance(each, torch.nn.Linear)):
                layer.forward = lambda x, own=layer: x @ rounded(own.weight, FORMATS["q4_0"].weights, 32).T
            super().__init__(network, **others)

    tiny.save("base", template=stock.TEMPLATE)
    theirs = stock.by_trl(Rounded, SFTConfig, stock.one_turn_rows(), {})
    stock.assert_same(workspace, capsys, theirs, stock.one_turn_rows(), {}, by_logs=False, qat="Q4_0")


def test_the_rounding_begins_after_its_steps(workspace):
    train = {"max_steps": 3}
    workspace.build(models={"m": model(train), "late": model(train, qat={"format": "w4a8", "after_steps": 2})})
    plain, late = (workspace.read(f"models/{name}/training.json")["loss"] for name in ("m", "late"))
    assert late[:2] == pytest.approx(plain[:2], rel=1e-5) and late[2] != pytest.approx(plain[2], rel=1e-4)
    with pytest.raises(UserError, match="after_steps: the run ends at step 3, so none is rounded"):
        workspace.build(models={"m": model(train, qat={"format": "w4a8", "after_steps": 3})})


@SLOW
@pytest.mark.parametrize("qat", [*FORMATS, {"format": "nvfp4", "after_steps": 2}], ids=str)
def test_a_run_learns_resumes_and_saves_unrounded_weights(workspace, at_step, qat):
    earlier, later = stock.assert_resumes(workspace, at_step, {}, qat=qat)
    assert later < earlier
    assert len(load(workspace.weights("whole"))["model.layers.0.mlp.up_proj.weight"][0, :32].unique()) == 32


@SLOW
def test_a_release_keeps_the_very_weights_that_were_rounded(workspace):
    tiny.model().bfloat16().save_pretrained("base")
    workspace.build(models={"m": model({"max_steps": 1}, qat="q4_0")}, releases={"r": {"model": "m"}})
    trained, released = load(workspace.weights("m")), load(Path("results/releases/r/model.safetensors").read_bytes())
    assert all(released[name].equal(trained[name]) for name in trained)


@SLOW
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_processes_give_one_processs_weights(workspace, strategy):
    stock.assert_two_processes_agree(workspace, strategy, tiny.rows, {}, qat="q4_0")


@SLOW
def test_a_layer_whose_weight_is_read_directly_stops_the_run(workspace):
    tiny.save(Path("base"), "mamba", time_step_rank=32)
    with pytest.raises(UserError, match="computes .*dt_proj in a way that cannot be rounded"):
        workspace.build(models={"m": model(qat="q4_0")})


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ({"qat": {"format": "w4a8", "group_size": 48}}, "64 inputs of model.layers.0.self_attn.q_proj make no groups"),
        ({"qat": {"format": "nvfp4", "group_size": 32}}, "is always 16 in nvfp4"),
        ({"qat": "q4"}, "'q4' is not a choice"),
        ({"qat": "q4_0", "lora": {}}, "qat: is for full fine-tuning"),
        ({"qat": "q4_0", "method": "dpo"}, "qat: does not go with dpo"),
        ({"qat": "q4_0", "early_stopping": {"metric": "exact_match"}}, "only `loss` is measured"),
        ({"qat": {"format": "q4_0", "after_steps": 2}, "early_stopping": {}}, "from before the rounding"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused_before_any_weight_is_loaded(workspace, spec, words):
    workspace.write(models={"m": model(**spec)})
    with pytest.raises(UserError, match=words):
        resolved = ResolvedModel.from_config(workflow.plan().config, "m")
        model_size.measure(Path("base"), resolved.spec.lora, False, trained=resolved)
