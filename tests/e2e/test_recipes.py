"""The recipes keep their settings, and plan offline."""

from pathlib import Path

import pytest
import torch
from transformers import AutoConfig
from workspaces import Workspace

from snaketune import config, samples, tasks, workflow
from snaketune.build import runner
from snaketune.cli.init import SNAKEFILE
from snaketune.data.output.spec import OutputSpec
from snaketune.data.rows import read_rows
from snaketune.installation import BUNDLED
from snaketune.models.hardware import Hardware
from snaketune.models.resolved import ResolvedModel
from snaketune.training import memory

FOLDER = BUNDLED / "config/recipes"
NAMES = [
    *("speculative-actions", "text-to-sql", "medication-grpo", "top-up", "oasst-qlora", "sql-agent"),
    *("classify", "extract", "visual-qa"),
]


def steps(epochs, rate, batch, accumulation, **others):
    shape = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation}
    return {"num_train_epochs": epochs, "learning_rate": rate, **shape, **others}


ACTIONS = {"max_length": 2048, "activation_checkpointing": True, "save_strategy": "epoch", "eval_strategy": "epoch"}
COSINE = {"lr_scheduler_type": "cosine", "save_total_limit": 1}
OASST = steps(1, 5e-6, 2, 4, warmup_steps=0.1, save_steps=10, fp16=True, **COSINE)
SAMPLING = {"num_generations": 4, "temperature": 0.9, "beta": 0.1, "max_prompt_length": 512}
SETTINGS = {
    "speculative-actions": {
        "proposer": ("Qwen/Qwen3-1.7B", steps(3, 2e-5, 4, 4, **ACTIONS)),
        "verifier": ("Qwen/Qwen3-4B", steps(2, 2e-5, 4, 4, **ACTIONS)),
        "large": ("Qwen/Qwen3-8B", steps(3, 2e-5, 2, 8, **ACTIONS)),
    },
    "text-to-sql": {
        "sql": ("Qwen/", steps(4, 2e-5, 1, 16, warmup_steps=0.05, max_length=6144, eval_strategy="epoch", **COSINE))
    },
    "medication-grpo": {
        "grpo": (
            "Qwen/Qwen2.5-1.5B-Instruct",
            steps(2, 1e-5, 2, 8, max_completion_length=512, save_steps=50, save_total_limit=2, **SAMPLING),
        )
    },
    "top-up": {
        "v4": ("YOUR-NAME/", steps(3, 5e-6, 1, 16, warmup_steps=0.1, weight_decay=0.01, max_length=1024, **COSINE))
    },
    "sql-agent": {"agent": ("Qwen/", {"num_generations": 8, "max_completion_length": 256})},
    "oasst-qlora": {"grpo": ("microsoft/phi-2", OASST | {"num_generations": 2}), "dpo": ("microsoft/phi-2", OASST)},
    "classify": {"classifier": ("Qwen/", steps(3, 5e-5, 32, 1, max_length=512))},
    "extract": {"extractor": ("Qwen/", steps(3, 2e-5, 16, 1, max_length=2048))},
    "visual-qa": {"reader": ("Qwen/", steps(3, 2e-4, 32, 1, max_length=2048))},
}


def load(name):
    return config.load([FOLDER / f"{name}.yaml"], tasks.catalog())[0]


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.unit
def test_a_recipe_has_its_settings_and_gates_and_pushes_every_release(name):
    recipe = load(name)
    for model, (base, settings) in SETTINGS[name].items():
        assert recipe.base_of(model).startswith(base)
        assert {key: recipe.models[model].setting(key) for key in settings} == settings
        assert (recipe.adapter_owner(model) is not None) == (name in ("medication-grpo", "oasst-qlora", "visual-qa"))
        assert any(model in release.model and release.hub and release.require for release in recipe.releases.values())
    small = load(f"{name}-small")
    assert {model.method for model in small.models.values()} == {model.method for model in recipe.models.values()}
    assert not any(release.hub for release in small.releases.values())


@pytest.mark.unit
def test_the_rl_recipes_keep_their_rewards_and_adapters():
    recipe = load("medication-grpo")
    grpo, episodes = recipe.models["grpo"], recipe.datasets["episodes"].episodes
    weights = {"format_schema": 0.2, "clinical_safety": 0.45, "process_grounding": 0.2, "anti_hack": 0.15}
    assert {each.name.partition(".")[2]: each.weight for each in grpo.rewards} == weights
    assert [grpo.reward_sum.apply(total) for total in (0, 0.12345, 1)] == [0.001, 0.123, 0.999]
    assert ({each.timeout for each in grpo.rewards}, episodes.train, episodes.seed) == ({30}, 256, 42)
    assert (recipe.adapter_owner("grpo"), grpo.train["report_to"], grpo.resources.runtime) == ("sft", "trackio", 240)

    recipe = load("oasst-qlora")
    for model in recipe.models.values():
        assert (model.quantize, model.lora) == ("nf4", {"r": 16, "lora_alpha": 32, "lora_dropout": 0.05})
    assert [each.name for each in recipe.models["grpo"].rewards] == ["judge", "length"]
    assert recipe.datasets["pairs"].options == {"limit": 1000}


@pytest.mark.parametrize(("name", "data"), [("classify", "intents"), ("extract", "orders")])
def test_a_twins_data_keeps_to_its_output_and_fills_the_slice_that_is_gated(tmp_path, monkeypatch, name, data):
    monkeypatch.chdir(tmp_path)
    for sample in samples.for_recipe(f"{name}-small"):
        sample.write()
    plan = workflow.plan([FOLDER / f"{name}-small.yaml"])
    runner.run(plan.config, stage := plan.stages[f"datasets/{data}"])
    assert OutputSpec.read(stage.result) and load(name).datasets[data].output
    gate = next(iter(plan.config.releases.values())).require[-1]
    assert sum(row["channel"] == "email" for row in read_rows(stage.result / "test.jsonl")) >= gate.min_rows


@pytest.mark.parametrize("name", NAMES)
def test_a_recipe_is_planned_offline(tmp_path, monkeypatch, local_hub, name):
    monkeypatch.chdir(tmp_path)
    rules = {stage.rule for stage in workflow.plan([FOLDER / f"{name}.yaml"]).stale}
    assert ({f"train_{model}" for model in SETTINGS[name]} - rules, local_hub.requests) == (set(), [])


@pytest.mark.parametrize("name", [NAMES[0], *(pytest.param(name, marks=pytest.mark.slow) for name in NAMES[1:])])
def test_a_recipe_passes_a_dry_run_offline(tmp_path, hub, name):
    (tmp_path / "Snakefile").write_text(SNAKEFILE)
    said = Workspace(tmp_path).snakemake("-n", "--configfile", str(FOLDER / f"{name}.yaml"), **hub.variables())
    assert all(f"train_{model}" in said for model in SETTINGS[name])
    assert "push_" in said
    assert not hub.requests


def test_the_8b_proposer_fits_80_gb(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shape = {"hidden_size": 4096, "intermediate_size": 12288, "num_attention_heads": 32, "num_key_value_heads": 8}
    AutoConfig.for_model("qwen3", num_hidden_layers=36, vocab_size=151936, **shape).save_pretrained("Qwen/Qwen3-8B")
    gpu, recipe = Hardware(torch.device("cuda"), torch.bfloat16, "gpu", 80 * 10**9), load("speculative-actions")
    estimate = memory.estimate(ResolvedModel.from_config(recipe, "large"), Path("Qwen/Qwen3-8B"), 2048, gpu)
    assert estimate.shape.trainable > 8.1e9
    assert estimate.fits, estimate
    assert recipe.models["large"].stochastic_rounding


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_small_twin_runs_to_its_report(tmp_path, name):
    Workspace(tmp_path).run("snaketune", "init", "ws", "--recipe", f"{name}-small")
    assert "Releases:" in Workspace(tmp_path / "ws").snakemake()
    assert "passed its gates" in (tmp_path / "ws/results/report.html").read_text()
