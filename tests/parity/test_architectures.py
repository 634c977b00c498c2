"""Each class that transformers generates text with trains as it does in plain transformers, or `check` says why not.

With `-s`, the outcomes are listed at the end.
"""

import random
from argparse import Namespace
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import architectures
import pytest
import tiny
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func
from workspaces import model

from snaketune import workflow
from snaketune.cli import check
from snaketune.compute import self_check
from snaketune.errors import UserError
from snaketune.inference import engine, frozen_model
from snaketune.models import adapters, hardware, loading
from snaketune.models.resolved import ResolvedModel
from snaketune.tokens.store import TokenRows

QUICK = {
    "BloomForCausalLM",
    "DeepseekV3ForCausalLM",
    "FalconH1ForCausalLM",
    "GPT2LMHeadModel",
    "JambaForCausalLM",
    "Llama4ForConditionalGeneration",
    "Mamba2ForCausalLM",
    "ProphetNetForCausalLM",
    "Qwen3VLMoeForConditionalGeneration",
    "Qwen2AudioForConditionalGeneration",
    "Blip2ForConditionalGeneration",
    "T5ForConditionalGeneration",
    "XLNetLMHeadModel",
}
QUICK_ADAPTERS = {"MambaForCausalLM", "RobertaForCausalLM"}
ONE_PLAIN_STEP = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "max_steps": 1, "warmup_steps": 0}
"""It takes each gradient from its weight, so the saved model shows the gradients."""
TOLERANCE = 1e-3


@pytest.fixture(scope="module")
def outcomes():
    found = defaultdict(list)
    yield found
    for outcome, names in sorted(found.items()):
        print(f"\n{len(names)} {outcome}: {' '.join(names)}", end="")
    for kind in ("shared", "not shared", "refused"):
        print(f"\n{kind}: {sum(len(names) for outcome, names in found.items() if outcome.startswith(kind))}", end="")


def conversations():
    """They outgrow the tiny models' windows. Most share a long start, and one shares next to nothing."""
    draw = random.Random(0)
    system = " ".join(draw.choices(tiny.WORDS, k=architectures.WINDOW))
    turns = [
        {"system": system if number else "yes", "user": " ".join(draw.choices(tiny.WORDS, k=2 + 3 * number))}
        | {"assistant": " ".join(draw.choices(tiny.WORDS, k=9 - number))}
        for number in range(4)
    ]
    return [{"messages": [{"role": role, "content": text} for role, text in each.items()]} for each in turns]


def without_weights(workspace, name, **settings):
    """The base's folder, in a workspace that is to take one step from it."""
    architectures.config_of(name).save_pretrained(base := Path("family"))
    tiny.tokenizer().save_pretrained(base)
    tiny.write_rows(Path("chat.jsonl"), conversations())
    workspace.write(
        datasets={"chat": {"source": "chat.jsonl", "split": {"test": 0}}},
        models={"m": model(ONE_PLAIN_STEP, base="family", **settings)},
    )
    return base


def plain_step(plain, rows):
    """The loss of each row alone, and any balance loss as TRL defines it. The gradients stay in the model."""
    ids, trained = ([torch.tensor(row[part].astype(int)) for row in rows] for part in range(2))
    batch = {"input_ids": ids, "attention_mask": [torch.ones_like(row) for row in ids]}
    batch = {name: pad_sequence(values, batch_first=True) for name, values in batch.items()}

    def run(**inputs):
        types = {"mm_token_type_ids": 0 * inputs["input_ids"]} if plain.config.model_type == "molmo2" else {}
        return plain(**inputs, **types, use_cache=False)

    logits = [run(input_ids=row[None]).logits[0] for row in ids]
    loss = sum(
        cross_entropy(scores[:-1], row[1:], reduction="none") @ targets[1:].float()
        for scores, row, targets in zip(logits, ids, trained, strict=True)
    ) / sum(map(sum, trained))
    text = plain.config.get_text_config()
    if hasattr(text, "output_router_logits") and getattr(text, "router_aux_loss_coef", 0):
        output = run(**batch, output_router_logits=True)
        balance, routers = output.get("aux_loss"), output.get("router_logits")
        if balance is None and routers:  # TRL takes Mixtral's
            balance = load_balancing_loss_func(
                routers, routers[0].shape[-1], text.num_experts_per_tok, batch["attention_mask"]
            )
        loss = loss + text.router_aux_loss_coef * (balance or 0)
    loss.backward()
    return loss.item()


@torch.no_grad()
def sees_ahead(plain):
    ids = torch.arange(20, 60)[None]
    one, other = (plain(input_ids=each, use_cache=False).logits[0, :20] for each in (ids, ids.clamp(max=40)))
    return not torch.allclose(one, other, atol=1e-4)


def true_cause(name, refusal):
    """What the refusal says, once plain transformers has shown it to be so."""
    if "is an encoder-decoder" in refusal:
        assert architectures.config_of(name).is_encoder_decoder
        return "an encoder-decoder"
    if "Install what it names" in refusal:
        with pytest.raises(ImportError):
            architectures.model(name)
        return "needs a package"
    plain = architectures.model(name).eval()
    if "sees the tokens after it" in refusal:
        assert sees_ahead(plain)
        return "not causal"
    if "does not predict a next token" in refusal:
        assert plain(input_ids=torch.arange(20, 60)[None]).logits.shape[:-1] != (1, 40)
        return "not causal"
    if "does not train on plain rows" in refusal:
        with pytest.raises(ValueError, match="multiple of"):
            plain.train()(input_ids=torch.arange(20, 165)[None])
        return "trains only on rows of certain lengths"
    assert "does not run on text alone" in refusal
    with pytest.raises((TypeError, ValueError, RuntimeError, AttributeError)):
        sees_ahead(plain)
    return "needs more than text"


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in architectures.NAMES]
)
def test_a_step_equals_plain_transformers_or_check_refuses_with_the_cause(workspace, capsys, outcomes, name):
    base, kind = without_weights(workspace, name), getattr(transformers, name)
    try:
        check.main(Namespace(configfile=[], gpu_gb=None, json=False))
    except UserError as refusal:
        outcomes[f"refused, {true_cause(name, str(refusal))}"].append(name)
        return
    architectures.model(name).save_pretrained(base)
    workspace.build()

    plain = kind.from_pretrained(base, attn_implementation="eager").eval()
    assert not sees_ahead(plain)
    rows, report = TokenRows(next(Path("results/tokens").iterdir()), "train"), workspace.read("models/m/training.json")
    expected = plain_step(plain.train(), [rows[row][0] for row in range(len(rows))])
    assert report["loss"] == [pytest.approx(expected, rel=2e-5)]
    after = dict(kind.from_pretrained("results/models/m").named_parameters())
    for key, weight in plain.named_parameters():
        gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
        rounding = 2e-7 * weight.norm() + 1e-6
        assert (weight - after[key] - gradient).norm() <= TOLERANCE * gradient.norm() + rounding, key

    if report["shared_prefixes"]:
        assert report["tokens_computed"] < 0.6 * report["tokens"]
        outcomes["shared"].append(name)
    else:
        reason = report["fast_paths"]["dropped"][self_check.NAME]
        assert reason in capsys.readouterr().err
        outcomes[f"not shared, {reason}"].append(name)


def test_layers_that_share_a_weight_are_neither_adapted_nor_merged(workspace):
    architectures.model("ZambaForCausalLM").save_pretrained(base := without_weights(workspace, "ZambaForCausalLM"))
    loaded = loading.empty(base, False)
    with pytest.raises(UserError, match="'q_proj' is a layer that LoRA cannot adapt"):
        adapters.add(loaded, {"target_modules": ["q_proj"]})
    stored = get_peft_model(transformers.ZambaForCausalLM.from_pretrained(base), LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(UserError, match="q_proj shares its weight with another layer"):
        adapters.merged(replace(loaded, model=stored))


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in QUICK_ADAPTERS else pytest.mark.slow) for name in architectures.NAMES],
)
def test_an_adapter_trains_and_its_release_has_every_tensor_and_gives_the_same_replies(workspace, name):
    base, kind = without_weights(workspace, name, lora={"r": 2}), getattr(transformers, name)
    try:
        loading.empty(base, False)
    except UserError:
        pytest.skip("it is refused")
    architectures.model(name).save_pretrained(base)
    workspace.build(releases={"r": {"model": "m"}})
    release = Path("results/releases/r")
    assert load_file(release / "model.safetensors").keys() == load_file(base / "model.safetensors").keys()

    ours = frozen_model.load(
        loading.trained_weights(ResolvedModel.from_config(workflow.plan().config, "m")), hardware.for_evaluation()
    )
    stored, plain = TokenRows(Path("results/tokens/m"), "train"), kind.from_pretrained(release)
    rows = [stored[row][0] for row in range(len(stored))]
    prompts = [row.ids[:-1].tolist() for row in rows]
    self_check.enable_fast_paths(ours, rows)
    replies = engine.generate(ours, prompts, [3] * len(rows), [2])
    for prompt, reply in zip(prompts, replies, strict=True):
        starts = (torch.tensor([prompt + reply[:written]]) for written in range(len(reply)))
        with torch.no_grad():  # token by token, since ProphetNet's logits change with the row's length
            logits = torch.stack([plain(input_ids=ids, use_cache=False).logits[0, -1] for ids in starts])
        assert logits[range(len(reply)), reply].tolist() == pytest.approx(logits.amax(1).tolist(), abs=1e-3)
