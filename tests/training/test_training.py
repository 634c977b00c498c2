import json
import math
import os
import signal
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load, load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig
from weights import distance, plain_loss
from workspaces import crash, model

from snaketune.errors import Interrupted, UserError
from snaketune.models.hardware import Hardware
from snaketune.training import memory, model_size

SLOW = pytest.mark.slow
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
MODES = {"full": {}, "lora": {"lora": {"r": 4}}, "qlora": {"lora": {"r": 4}, "quantize": "nf4"}}


@pytest.mark.parametrize("mode", ["full", pytest.param("lora", marks=SLOW), "qlora"])
def test_results_load_with_plain_libraries_and_give_the_reported_loss(workspace, mode):
    workspace.build(
        models={"m": model({"max_steps": 8, "bf16": True}, **MODES[mode])},
        evals={"e": {"data": "chat"}},
        releases={"r": {"model": "m"}},
    )
    loss, folder = workspace.read("evals/e/m/metrics.json")["loss"], "results/models/m"
    options = {"quantization_config": BitsAndBytesConfig(**NF4), "device_map": "cpu"} if mode == "qlora" else {}
    loaded = (AutoModelForCausalLM if mode == "full" else AutoPeftModelForCausalLM).from_pretrained(folder, **options)
    released = AutoModelForCausalLM.from_pretrained("results/releases/r")
    assert plain_loss(loaded, folder) == pytest.approx(loss["value"], rel=1e-4)
    assert plain_loss(released, "results/releases/r") == pytest.approx(loss["value"], rel=1e-4)
    assert plain_loss(AutoModelForCausalLM.from_pretrained("base"), "base") == pytest.approx(loss["baseline"], rel=1e-4)
    assert loss["low"] < loss["value"] < loss["high"]
    assert loss["value"] < loss["baseline"]
    assert {tensor.dtype for tensor in load(workspace.weights("m")).values()} == {torch.float32}
    training = workspace.read("models/m/training.json")
    assert len(training["loss"]) == 8
    assert training["tokens"] > 1.5 * training["tokens_computed"]
    assert training["weights_changed"] > 0.7
    assert not list(Path("results").rglob("*.bin"))
    assert str(workspace.folder) not in "".join(p.read_text("latin-1") for p in Path("results/releases/r").iterdir())


def test_batch_shape_sharing_and_checkpointing_do_not_change_what_is_learnt(workspace):
    sgd = {"optim": "sgd", "learning_rate": 0.1}
    workspace.build(
        models={
            "tree": model(sgd, group_size=1),
            "plain": model(sgd, share_prefixes=False),
            "ones": model(
                sgd | {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8}, share_prefixes=False
            ),
            "small": model(sgd | {"activation_checkpointing": True}, group_size=1, tokens_per_pass=16),
            "selective": model(
                sgd | {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"selective": True}},
                group_size=1,
            ),
            "other": model(sgd | {"seed": 1}, group_size=1),
        }
    )
    assert max(distance(workspace, "tree", name) for name in ("plain", "ones", "small", "selective")) < 1e-6
    assert distance(workspace, "tree", "other") > 1e-3


def test_children_start_from_their_parents(workspace):
    lora, still = {"lora": {"r": 4}}, {"learning_rate": 1e-7}
    models = {
        "full": model(),
        "adapter": model(parent="full", **lora),
        "continued": model(still, parent="adapter"),
        "stacked": model(still, parent="continued", lora={"r": 2}),
    }
    workspace.build(models=models, evals={"e": {"data": "chat"}}, releases={"r": {"model": "stacked"}})
    losses = [workspace.read(f"evals/e/{name}/metrics.json")["loss"] for name in models]
    assert [loss["baseline"] for loss in losses[1:]] == [loss["value"] for loss in losses[:-1]]
    assert losses[3]["value"] == pytest.approx(losses[1]["value"], rel=1e-3)
    assert 0 < distance(workspace, "adapter", "continued") < 1e-5
    stacked = AutoPeftModelForCausalLM.from_pretrained("results/models/stacked")
    assert plain_loss(stacked, "results/models/stacked") == pytest.approx(losses[3]["value"], rel=1e-4)


@pytest.mark.parametrize("mode", [pytest.param("full", marks=SLOW), "lora", pytest.param("qlora", marks=SLOW)])
def test_a_resumed_run_ends_with_the_bytes_of_an_unbroken_one(workspace, at_step, mode):
    dropout = {"lora": {"r": 4, "lora_dropout": 0.1}} if mode == "lora" else {}
    spec = model({"max_steps": 12, "save_steps": 3, "bf16": True}, **MODES[mode] | dropout)
    workspace.build(models={"whole": spec})
    at_step(11, crash)
    with pytest.raises(KeyboardInterrupt):
        workspace.build(models={"whole": spec, "broken": spec})
    newest = next(path for path in workspace.checkpoints("broken") if path.name == "checkpoint-9")
    os.truncate(newest / "optimizer.pt", 100)
    workspace.build()
    whole, broken = (workspace.read(f"models/{name}/training.json") for name in ("whole", "broken"))
    assert (whole["resumed_from_step"], broken["resumed_from_step"]) == (0, 6)
    assert (whole["loss"], whole["tokens"]) == (broken["loss"], broken["tokens"])
    assert workspace.weights("whole") == workspace.weights("broken")


def test_sigterm_saves_and_stops(workspace, at_step):
    at_step(2, lambda _: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(Interrupted, match="after saving step 2"):
        workspace.build(models={"m": model()})
    assert [path.name for path in workspace.checkpoints("m")] == ["checkpoint-2"]


@pytest.mark.parametrize(("minutes", "saved"), [(15, "checkpoint-1"), (1e-9, "checkpoint-3")])
def test_a_time_warning_or_the_clock_saves_and_goes_on(workspace, at_step, minutes, saved):
    at_step(1, lambda _: signal.raise_signal(signal.SIGUSR1))
    at_step(4, crash)
    with pytest.raises(KeyboardInterrupt):
        workspace.build(models={"m": model(save_minutes=minutes)})
    assert [path.name for path in workspace.checkpoints("m")] == [saved]


@pytest.mark.parametrize("save_steps", [pytest.param(2, marks=SLOW), 4])
def test_the_best_step_can_be_the_result_whether_or_not_a_checkpoint_is_due_there(workspace, at_step, save_steps):
    at_step(3, lambda trainer: trainer.model.lm_head.weight.data.mul_(30))
    workspace.config["datasets"]["chat"]["split"]["validation"] = 0.25
    best = {
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_steps": save_steps,
        "save_total_limit": 1,
        "load_best_model_at_end": True,
    }
    workspace.build(models={"m": model(best)}, evals={"e": {"data": "chat", "split": "validation"}})
    training = workspace.read("models/m/training.json")
    assert training["kept_step"] == 2
    assert workspace.read("evals/e/m/metrics.json")["loss"]["value"] == pytest.approx(
        training["test_loss"][0]["loss"], 1e-4
    )


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda trainer: trainer.model.lm_head.weight.data.fill_(math.nan), "nan at step 3"),
        (lambda _: torch.empty(2**60, dtype=torch.uint8), "out of memory.*activation_checkpointing: true"),
    ],
)
def test_a_failed_retrain_says_why_and_keeps_the_good_model(workspace, at_step, fault, words):
    workspace.build(models={"m": model()})
    good = workspace.weights("m")
    at_step(3, fault)
    with pytest.raises(UserError, match=words):
        workspace.build(models={"m": model({"learning_rate": 0.1})})
    assert workspace.weights("m") == good


@pytest.mark.parametrize(
    ("train", "words"),
    [
        ({"save_strategy": "best"}, "save_strategy: `best` needs `metric_for_best_model: loss`"),
        ({"optim": "galore_adamw"}, "the optimizer or its scheduler cannot be made"),
        ({"lr_scheduler_type": "cosine", "lr_scheduler_kwargs": {"cycles": 2}}, "scheduler cannot be made.*cycles"),
        ({"activation_checkpointing_kwargs": {"selective": True, "use_reentrant": True}}, "does not go with"),
    ],
    ids=str,
)
def test_settings_that_cannot_work_are_named_before_the_first_step(workspace, train, words):
    with pytest.raises(UserError, match=f"models.m.train.*{words}"):
        workspace.build(models={"m": model(train)})


def test_a_run_that_changes_nothing_fails(workspace):
    with pytest.raises(UserError, match="changed no weight"):
        workspace.build(models={"m": model({"max_steps": 1, "warmup_steps": 5})})


def test_lora_names_must_match_and_all_linear_layers_are_the_default(workspace):
    tiny.save(Path("phi"), "phi", template=None, eos="<|endoftext|>", eos_token_id=0)
    with pytest.raises(UserError, match="'o_proj' matches no layer.*dense, fc1"):
        workspace.build(models={"m": model(base="phi", lora={"target_modules": ["q_proj", "o_proj"]})})
    workspace.build(models={"m": model(base="phi", lora={}, quantize="nf4")})
    reached = {name.split(".")[-3] for name in load(workspace.weights("m"))}
    assert reached == {"q_proj", "k_proj", "v_proj", "dense", "fc1", "fc2"}


@pytest.mark.parametrize("tied", [False, pytest.param(True, marks=SLOW)])
def test_lora_learns_a_stop_token_that_the_base_never_used(workspace, tied):
    tiny.save(Path("raw"), template=None, eos="<|endoftext|>", eos_token_id=0, tie_word_embeddings=tied)
    spec = model({"max_steps": 30, "learning_rate": 0.02}, base="raw", lora={}, template="qwen")
    evals = {"e": {"data": "chat", "metrics": ["stop_rate"], "max_new_tokens": 8}}
    workspace.build(models={"m": spec}, evals=evals, releases={"r": {"model": "m"}})
    stops = workspace.read("evals/e/m/metrics.json")["stop_rate"]
    assert stops["baseline"] < 0.6 < 0.9 < stops["value"]
    assert workspace.read("releases/r/generation_config.json")["eos_token_id"] == [2, 0]


def test_the_bases_generation_config_neither_steers_nor_breaks_anything(workspace):
    evals = {"e": {"data": "chat", "metrics": ["exact_match"], "max_new_tokens": 4}}
    workspace.build(models={"m": model()}, evals=evals)
    before = Path("results/evals/e/m/predictions.jsonl").read_text()
    Path("base/generation_config.json").write_text(
        json.dumps({"temperature": 9, "top_k": 3, "repetition_penalty": 9.0})
    )
    assert "models/m" in workspace.build()
    assert Path("results/evals/e/m/predictions.jsonl").read_text() == before


def test_missing_weights_are_an_error(workspace):
    weights = load_file("base/model.safetensors")
    del weights["model.norm.weight"]
    save_file(weights, "base/model.safetensors", {"format": "pt"})
    with pytest.raises(UserError, match="left random: model.norm.weight"):
        workspace.build(models={"m": model()})


def test_a_models_own_code_needs_the_key(workspace):
    config = json.loads(Path("base/config.json").read_text())
    custom = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}}
    Path("base/config.json").write_text(json.dumps(config | custom))
    Path("base/mine.py").write_text("open('ran', 'w')")
    with pytest.raises(UserError, match="trust_remote_code: true"):
        workspace.build(models={"m": model()})
    assert not Path("ran").exists()


def test_the_estimate_names_settings_that_fit_an_8b_model_on_one_gpu(tmp_path):
    shape = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32, "num_key_value_heads": 8}
    AutoConfig.for_model("qwen3", num_hidden_layers=36, vocab_size=151936, **shape).save_pretrained(tmp_path)
    gpu = Hardware(torch.device("cuda"), torch.bfloat16, "gpu", 24 * 10**9)
    estimate = memory.Estimate(model_size.measure(tmp_path, None, False), gpu, False, "adamw_torch", 1, 2048, 0, 32768)
    assert estimate.shape.parameters == pytest.approx(8.19e9, rel=0.01)
    assert not estimate.fits
    assert "lora" in estimate.remedies()
    assert estimate.remedies().startswith("With")
    assert "lora" not in replace(estimate, takes_adapter=False).remedies()


@pytest.mark.parametrize("optim", ["adamw_torch", pytest.param("adamw_8bit", marks=SLOW)])
def test_stochastic_rounding_keeps_small_updates_in_bf16_and_resumes(workspace, at_step, optim):
    tiny.model().bfloat16().save_pretrained("base")
    train = {"learning_rate": 2e-5, "max_steps": 12, "bf16": True, "save_steps": 4, "optim": optim}
    models = {"exact": model(train), "rounded": model(train, stochastic_rounding=True)}
    workspace.build(models=models)
    start = load_file("base/model.safetensors")
    exact, rounded = (
        torch.cat([(weights[name].float() - start[name].float()).flatten() for name in start if "proj" in name])
        for weights in (load(workspace.weights(name)) for name in models)
    )
    assert rounded @ exact / (exact @ exact) == pytest.approx(1, abs=0.1)
    assert {tensor.dtype for tensor in load(workspace.weights("rounded")).values()} == {torch.bfloat16}
    at_step(7, crash)
    with pytest.raises(KeyboardInterrupt):
        workspace.build(models={"broken": models["rounded"]})
    workspace.build()
    assert workspace.weights("broken") == workspace.weights("rounded")
