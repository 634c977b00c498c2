"""A release has its base's dtype, and other programs read it as snaketune did."""

import json
import subprocess
import sys
from pathlib import Path

import architectures
import families
import llama
import pytest
import read_with
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file
from templates import CASES, NAMES, TOOLS, encoder_for, trained
from transformers import AutoConfig, AutoTokenizer
from transformers.utils.chat_parsing import parse_response
from workspaces import environment, model

from snaketune.errors import UserError
from snaketune.models import saving
from snaketune.release import model_card, older_transformers
from snaketune.release.request_defaults import RequestDefaults
from snaketune.tokens import response_templates

RELEASE = Path("results/releases/r")
UNLIKE = ("Apertus", "Dbrx", "Doge", "Fuyu", "Gemma3n", "Mllama", "ModernBertDecoder", "Zamba2")
"""Tiny models of these fail or differ under 4.57."""


def dtypes(folder):
    return {name: each.dtype for name, each in load_file(Path(folder, "model.safetensors")).items()}


def test_a_release_has_the_dtypes_of_its_base_greedy_decoding_and_both_spellings(workspace):
    file = families.save("family", "qwen3-moe") / "model.safetensors"
    save_file({n: t.float() if n == "model.norm.weight" else t.clone() for n, t in load_file(file).items()}, file)
    workspace.build(models={"m": model(base="family", template="qwen")}, releases={"r": {"model": "m"}})
    assert dtypes(RELEASE) == dtypes("family") != dtypes("results/models/m")
    config, generation = (workspace.read(f"releases/r/{name}config.json") for name in ("", "generation_"))
    assert (config["torch_dtype"], config["rope_theta"], config["num_experts"]) == ("bfloat16", 10000, 4)
    assert (generation["do_sample"], "temperature" in generation, generation["eos_token_id"]) == (False, False, [2])
    assert config["min_transformers_version"] == "4.57.6"
    assert "Load it with transformers 4.57.6 or later" in (RELEASE / "README.md").read_text()
    assert workspace.read("releases/r/tokenizer_config.json")["tokenizer_class"] == "PreTrainedTokenizerFast"
    reply = '<tool_call>\n{"name": "stock", "arguments": {"item": 2}}\n</tool_call><|im_end|>'
    parsed = AutoTokenizer.from_pretrained(RELEASE).parse_response(reply, prefix="<|im_start|>assistant\n")
    assert parsed["tool_calls"][0]["function"] == {"name": "stock", "arguments": {"item": 2}}


def test_an_update_below_the_bases_precision_survives_the_cast(tmp_path):
    tiny.model().bfloat16().save_pretrained(tmp_path)
    moved = tiny.model().bfloat16().float()
    weight, other = moved.lm_head.weight, moved.model.embed_tokens.weight
    before, untouched = weight.detach().clone(), other.detach().bfloat16()
    weight.data *= 1.001  # the nearest bf16 value is the old one
    saving.cast(moved, torch.bfloat16, tmp_path)
    assert (weight.float() / before).mean().item() == pytest.approx(1.001, abs=1e-4)
    assert (weight.dtype, torch.equal(other, untouched)) == (torch.bfloat16, True)


def test_what_overflows_in_the_dtype_that_ships_does_not_ship_in_it(workspace, capsys):
    """Each weight fits fp16, so only a pass in fp16 shows it."""
    base = tiny.model()
    for layer in (base.model.layers[0].mlp.up_proj, base.model.layers[0].mlp.gate_proj):
        layer.weight.data *= 2000
    base.half().save_pretrained("base")
    workspace.build(models={"m": model({"max_steps": 1})}, releases={"r": {"model": "m"}})
    assert set(dtypes(RELEASE).values()) == {torch.float32}
    for said in (capsys.readouterr().err, (RELEASE / "README.md").read_text()):
        assert "It is in float32, since its base's float16 changed" in said
    with pytest.raises(UserError, match="Set `dtype: float32`"):
        workspace.build(releases={"r": {"model": "m", "dtype": "float16"}})


@pytest.mark.parametrize(
    "name", [n if n in ("qwen3", "gemma") else pytest.param(n, marks=pytest.mark.slow) for n in NAMES]
)
def test_a_server_parses_what_was_trained_from_the_whole_prompt_and_reply(name):
    for case in ("several turns", "tool calls", "reasoning"):
        features = {"tool calls": ("tools",), "reasoning": ("reasoning",)}.get(case, ())
        encoder, tools = encoder_for(name, features), TOOLS if case == "tool calls" else None
        form = json.loads(json.dumps(response_templates.reply_format(encoder.tokenizer)))
        replies = [message for message in CASES[case] if message["role"] == "assistant"]
        for message, (prompt, ids) in zip(
            replies, trained(encoder, {"messages": CASES[case], "tools": tools}), strict=True
        ):
            found = parse_response(ids, form, prefix=prompt, tools=tools, tokenizer=encoder.tokenizer)
            calls = [{"type": "function", "function": each["function"]} for each in found.get("tool_calls") or []]
            assert (found.get("content") or "").strip() == message["content"], case
            assert (found.get("reasoning_content") or "").strip() == message.get("reasoning_content", ""), case
            assert calls == message.get("tool_calls", []), case


@pytest.fixture(scope="module")
def under_4_57(tmp_path_factory):
    """Reads folders in a process that has transformers 4.57 and its own dependencies before this environment's."""
    home = tmp_path_factory.mktemp("transformers4")
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", home, "transformers==4.57.6"], check=True)

    def read(folders):
        command = [sys.executable, read_with.__file__, home / "read.pt", *map(str, folders)]
        subprocess.run(command, env=environment(PYTHONPATH=str(home)), check=True)
        version, found = torch.load(home / "read.pt")
        assert version == "4.57.6"
        return found

    return read


def differing(found):
    gaps = {}
    for folder, old in found.items():
        (logits, facts), name = read_with.read(folder), Path(folder).name
        gaps[name] = (
            old if isinstance(old, str) else facts != old[1] and (facts, old[1]) or (logits - old[0]).abs().max().item()
        )
    print(gaps)
    return {name: gap for name, gap in gaps.items() if not (isinstance(gap, float) and gap < 1e-3)}


def with_published_vision_encoder(file):
    """A new model of transformers 5 names it otherwise, and a release keeps its base's names."""
    save_file(
        {n.replace("vision_tower.", "vision_tower.vision_model."): t.clone() for n, t in load_file(file).items()}, file
    )


@pytest.mark.slow
def test_releases_give_the_same_tokens_and_logits_under_transformers_4_57(workspace, under_4_57):
    models = {"smol": model({"max_steps": 1, "per_device_train_batch_size": 2}, base=llama.SMOL, lora={"r": 2})}
    for name in families.FAMILIES:
        file = families.save(f"bases/{name}", name) / "config.json"
        file.write_text(file.read_text().replace('"rope_theta": 1', '"rope_theta": 3'))  # or a default would do
        models[name] = model({"max_steps": 1}, base=f"bases/{name}", lora={"r": 2})
    with_published_vision_encoder(Path("bases/gemma3/model.safetensors"))
    workspace.build(models=models, releases={name: {"model": name} for name in models})
    found = {folder: each for folder, each in under_4_57(Path("results/releases").iterdir()).items() if each}
    known = {"smol", "qwen3", "qwen3-moe", "gemma3", "gpt-oss", "lfm2", "phi3", "phi4-mini", "bnb4"}
    assert {Path(folder).name for folder in found} == known
    assert not differing(found)
    assert set(dtypes("results/releases/smol").values()) == {torch.bfloat16}


@pytest.mark.slow
def test_every_rotary_architecture_that_both_know_gives_the_same_logits(tmp_path, under_4_57):
    for name in (
        name for name in architectures.NAMES if name.endswith("ForCausalLM") and not name.startswith(("Blt", *UNLIKE))
    ):
        if not hasattr(getattr(transformers, name).config_class, "rope_parameters"):
            continue
        made = architectures.model(name)
        rope = made.config.get_text_config().rope_parameters or {}
        for part in filter(None, [rope] if "rope_theta" in rope else rope.values()):
            part["rope_theta"] /= 37
        made.save_pretrained(folder := tmp_path / name)
        tiny.tokenizer().save_pretrained(folder)
        before = AutoConfig.from_pretrained(folder).get_text_config().rope_parameters
        older_transformers.config(folder, False)
        older_transformers.tokenizer(folder, False, None)
        assert AutoConfig.from_pretrained(folder).get_text_config().rope_parameters == before, name
    found = {folder: each for folder, each in under_4_57(tmp_path.iterdir()).items() if each}
    assert not differing(found)
    assert {Path(folder).name for folder in found} | {
        "Gemma3ForConditionalGeneration"
    } == older_transformers.same_under_oldest()


def test_an_architecture_that_4_57_reads_otherwise_names_todays_version(tmp_path):
    assert not [name for name in older_transformers.same_under_oldest() if name.startswith(UNLIKE)]
    AutoConfig.for_model("apertus", architectures=["ApertusForCausalLM"]).save_pretrained(tmp_path)
    older_transformers.config(tmp_path, False)
    assert AutoConfig.from_pretrained(tmp_path).min_transformers_version == transformers.__version__
    assert f"transformers {transformers.__version__} or later" in model_card.usage(tmp_path, RequestDefaults(), [])
