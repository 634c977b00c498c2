"""Any checkpoint that generates text loads as its own class, with its own maths and no code from the Hub."""

import json
from dataclasses import replace
from pathlib import Path

import families
import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file
from workspaces import model

from snaketune import workflow
from snaketune.errors import UserError
from snaketune.models import loading
from snaketune.models.hardware import Hardware
from snaketune.models.resolved import ResolvedModel
from snaketune.training import start

CPU = Hardware(torch.device("cpu"), torch.float32, "cpu", 2**40)
META = replace(CPU, device=torch.device("meta"))
IDS = torch.arange(20, 60)[None]


def load(folder):
    return loading.load(loading.Weights(folder), CPU, torch.float32).model


def layout(loaded):
    return {name: (each.shape, each.dtype, each.requires_grad) for name, each in loaded.named_parameters()}


def edit_config(folder, **changes):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize("family", [name for name in families.FAMILIES if name != "bnb4"])
def test_a_family_loads_as_its_own_class_and_trains_just_what_text_reaches(tmp_path, family):
    weights = loading.Weights(families.save(tmp_path, family))
    ours, kind = loading.load(weights, CPU, torch.float32).model, getattr(transformers, families.FAMILIES[family][0])
    plain = kind.from_pretrained(tmp_path, dtype=torch.float32, attn_implementation="eager")
    logits = plain(input_ids=IDS).logits
    logits.sum().backward()
    assert type(ours) is kind
    assert torch.allclose(ours(input_ids=IDS).logits, logits, atol=2e-3 if "loud" in family else 1e-4)
    assert start.trainable(ours).keys() == {name for name, each in plain.named_parameters() if each.grad is not None}
    for other in (loading.empty(tmp_path, False).model, loading.load(weights, META, torch.float32).model):
        assert (type(other), layout(other)) == (kind, layout(ours))
        assert all(each.is_meta for each in other.parameters())


@pytest.mark.parametrize("family", ["gemma2", "gpt_oss"])
def test_a_soft_cap_or_sinks_are_kept_where_a_class_wrongly_claims_fused_attention(tmp_path, monkeypatch, family):
    changes = {"attn_logit_softcapping": 0.05} if family == "gemma2" else {"num_local_experts": 4}
    plain = tiny.model(family, **changes).eval()
    plain.save_pretrained(tmp_path)
    for kind in (type(plain), type(plain.base_model)):
        monkeypatch.setattr(kind, "_supports_sdpa", True)
    monkeypatch.setattr(loading, "_PROBED", {})
    ours = load(tmp_path)
    assert ours.config._attn_implementation == "eager"
    assert torch.allclose(ours(input_ids=IDS).logits, plain(input_ids=IDS).logits, atol=1e-5)
    assert all(each.requires_grad for each in ours.parameters())


def test_a_large_model_is_traced_without_its_weights(tmp_path):
    text = {"hidden_size": 16384, "intermediate_size": 1 << 20, "num_hidden_layers": 2, "vocab_size": 262208}
    transformers.Gemma3Config(text_config=text).save_pretrained(tmp_path)
    found = loading.empty(tmp_path, False)
    assert found.model.num_parameters() > 1e11
    assert found.probe.unreached == ("model.multi_modal_projector", "model.vision_tower")


def test_training_and_evaluation_modes_leave_a_replaced_forward_in_place(tmp_path):
    loaded = load(tiny.save(tmp_path))
    norm, calls = loaded.model.norm, []
    own = norm.forward
    norm.forward = lambda hidden: calls.append(1) or own(hidden)
    loaded.train().eval().train()(input_ids=IDS)
    assert calls == [1]


def test_no_kernel_is_asked_of_the_hub_even_if_the_checkpoint_names_one(workspace, hub, monkeypatch):
    monkeypatch.delenv("LOCAL_KERNELS")
    edit_config(Path("base"), attn_implementation="kernels-community/flash-attn2", experts_implementation="sonicmoe")
    program = (
        "import pathlib, torch; from snaketune.models import hardware, loading\n"
        "weights = loading.Weights(pathlib.Path('base'), quantized=True)\n"
        "loaded = loading.load(weights, hardware.detect(False), torch.float32).model.train()\n"
        "print(loaded(input_ids=torch.tensor([[5, 6]], device=loaded.device)).logits.shape)"
    )
    said = workspace.run("python", "-c", program, **hub.variables() | {"USE_HUB_KERNELS": "YES"})
    assert "[1, 2, 384]" in said
    assert (hub.requests, "kernels-community" in said) == ([], False)


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("t5", "t5 is not a model that continues a text"),
        ("vit", "vit is not a model that continues a text"),
        ("unheard-of", "does not know its `model_type`"),
    ],
)
@pytest.mark.unit
def test_a_checkpoint_that_cannot_continue_text_is_refused_for_that(tmp_path, kind, words):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind}))
    with pytest.raises(UserError, match=words):
        loading.empty(tmp_path, False)


def test_a_checkpoint_that_was_stripped_of_its_vision_encoder_loads_as_text(tmp_path, capsys):
    file = families.save(tmp_path, "qwen35") / "model.safetensors"
    expected = load(tmp_path)(input_ids=IDS).logits
    save_file({name: each.clone() for name, each in load_file(file).items() if "visual" not in name}, file)
    assert torch.allclose(load(tmp_path)(IDS).logits, expected, atol=1e-5)
    assert "lacks its vision or audio encoder's weights" in capsys.readouterr().err


@pytest.mark.parametrize(("family", "lora"), [("gemma3", None), ("gemma3", {}), ("qwen3-moe", {}), ("bnb4", None)])
def test_a_trainee_on_the_meta_device_is_laid_out_as_the_real_one(workspace, family, lora):
    families.save("family", family)
    workspace.build(
        models={"m": model({"max_steps": 2, "save_steps": 1}, base="family", lora=lora, share_prefixes=False)}
    )
    trainee = start.Trainee(ResolvedModel.from_config(workflow.plan().config, "m"), 1, 2, Path("work"))
    half = replace(CPU, dtype=torch.bfloat16)
    for checkpoint in (None, next(Path(".snaketune/checkpoints").rglob("checkpoint-1"))):
        real, hollow = (trainee.load(replace(half, device=each.device), checkpoint).model for each in (CPU, META))
        assert layout(hollow) == layout(real)
        assert all(each.is_meta for each in hollow.parameters())
