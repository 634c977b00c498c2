import json
import shutil
from pathlib import Path

import pytest
import tiny
from transformers import AutoConfig
from workspaces import crash

from snaketune import workflow
from snaketune.build import preflight
from snaketune.cli import main
from snaketune.errors import UserError
from snaketune.models.resolved import ResolvedModel
from snaketune.training import defaults

BARE = {"base": "base", "data": "chat"}
ONE_EPOCH = {"num_train_epochs": 1, "bf16": False}
TRLS = {"learning_rate": 2e-5, "warmup_steps": 0, "per_device_train_batch_size": 8}


def resolved(workspace, **settings):
    workspace.write(models={"m": BARE | settings})
    return ResolvedModel.from_config(workflow.plan().config, "m")


@pytest.mark.parametrize(
    ("hidden", "settings", "rate"),
    [
        (576, {}, 2e-4),
        (576, {"lora": {"r": 16}}, 2e-3),
        (576, {"lora": {"r": 64}}, 2e-3),
        (576, {"lora": {"lora_alpha": 128}}, 9e-4),
        (576, {"lora": {"use_rslora": True}}, 2e-3),
        (576, {"lora": {}, "loraplus_lr_ratio": 16}, 4e-4),
        (64, {"lora": {}}, 2e-3),
        (4096, {}, 2e-5),
        (4096, {"lora": {}}, 2e-4),
        (4096, {"method": "dpo"}, 1e-6),
        (4096, {"train": {"optim": "lion_8bit"}}, 8e-6),
    ],
)
def test_the_rate_follows_the_method_the_adapter_and_the_width(workspace, hidden, settings, rate):
    AutoConfig.from_pretrained("base", hidden_size=hidden).save_pretrained("base")
    assert defaults.learning_rate(resolved(workspace, **settings)) == rate


def test_the_batch_and_the_warm_up_follow_the_rows_and_yield_to_what_is_written(workspace):
    workspace.config["datasets"]["chat"]["split"] = {"test": 0}
    workspace.make("datasets/chat", "tokens/m", models={"m": BARE})
    rows = workspace.read("tokens/m/summary.json")["train"]["rows"]

    def chosen(in_all_epochs, train=None, **settings):
        train = {"num_train_epochs": in_all_epochs / rows, "learning_rate": 1} | (train or {})
        return tuple(defaults.choose(resolved(workspace, train=train, **settings)).values())

    assert rows == 48
    assert [chosen(n) for n in (48, 384, 480, 24_000, 960_000)] == [
        (4, 1, 0),
        (4, 1, 4),
        (8, 1, 3),
        (8, 2, 75),
        (8, 8, 1000),
    ]
    assert chosen(480, {"per_device_train_batch_size": 2}) == (12,)
    assert chosen(48, {"max_steps": 100}) == (5,)
    assert chosen(24_000, group_size=2) == (150,)
    assert chosen(480, {"warmup_ratio": 0}) == (8, 1)
    assert chosen(480, {"lr_scheduler_type": "constant"}) == (8, 1, 0)


def test_it_trains_what_check_prints_and_written_values_are_other_work(workspace, capsys):
    workspace.write(models={"m": BARE | {"lora": {"r": 4}, "train": {"num_train_epochs": 3, "bf16": False}}})
    assert main(["check"]) == 0
    printed = "chosen: learning_rate 2e-3, lora_alpha 32, per_device_train_batch_size 4, warmup_steps 1"
    assert printed in capsys.readouterr().out
    train = workspace.config["models"]["m"]["train"] | {"learning_rate": 2e-3, "per_device_train_batch_size": 4}
    written = BARE | {"lora": {"r": 4, "lora_alpha": 32}, "train": train | {"warmup_steps": 1}}
    workspace.build(models=workspace.config["models"] | {"written": written}, releases={"r": {"model": "m"}})
    assert workspace.weights("m") == workspace.weights("written")
    assert workspace.read("models/m/training.json")["learning_rate"] == 2e-3
    for page in ("report.html", "releases/r/README.md"):
        assert "lora.lora_alpha: 32" in (text := Path("results", page).read_text())
        assert "train.learning_rate: 2e-3" in text

    workspace.config["models"]["m"]["train"]["learning_rate"] = 2e-5
    assert workspace.write() and workflow.plan().verdicts["models/m"].reason == "train.learning_rate chosen -> 2e-5"


def test_a_model_that_was_given_trls_values_does_not_stand_in_for_chosen_ones(workspace, at_step):
    workspace.build(models={"m": BARE | {"train": ONE_EPOCH | TRLS}})
    workspace.write(models={"m": BARE | {"train": ONE_EPOCH}})
    assert "train.learning_rate 2e-5 -> chosen" in workflow.plan().verdicts["models/m"].reason

    shutil.rmtree("results/models")
    at_step(3, crash)
    with pytest.raises(KeyboardInterrupt):
        workspace.build(models={"m": BARE | {"train": ONE_EPOCH | TRLS | {"save_steps": 2}}})
    workspace.build(models={"m": BARE | {"train": ONE_EPOCH}})
    training = workspace.read("models/m/training.json")
    assert (training["resumed_from_step"], training["learning_rate"]) == (0, 2e-4)


def test_a_committed_model_of_trls_values_is_not_missed_by_one_of_chosen_values(tracked):
    tracked.build(models={"old": BARE | {"train": ONE_EPOCH | TRLS}})
    tracked.run("sh", "-c", "git add snaketune.lock && git commit -qm trained")
    assert "models/new" in tracked.build(models=tracked.config["models"] | {"new": BARE | {"train": ONE_EPOCH}})


def test_a_run_goes_on_with_the_values_that_it_began_with(workspace, at_step, monkeypatch):
    at_step(3, crash)
    with pytest.raises(KeyboardInterrupt):
        workspace.build(models={"m": BARE | {"train": ONE_EPOCH | {"save_steps": 2}}})
    monkeypatch.setattr(defaults, "SMALL_BATCH", 2)
    workspace.build()
    training = workspace.read("models/m/training.json")
    assert (training["resumed_from_step"], training["chosen"]["per_device_train_batch_size"]) == (2, 4)


def test_a_child_goes_on_with_its_parents_adapter_and_cannot_rescale_it(workspace):
    short = {"data": "chat", "train": {"max_steps": 1}, "lora": {"r": 4}}
    rescaled = short | {"parent": "m", "lora": {"r": 4, "lora_alpha": 8}}
    plan = workspace.write(models={"m": short | {"base": "base"}, "child": rescaled}) and workflow.plan()
    with pytest.raises(UserError, match="adapter of 'm', whose value is chosen"):
        preflight.require(plan.config, plan.stale, write_access=False)
    workspace.build(models={"m": short | {"base": "base"}, "child": short | {"parent": "m"}})
    assert workspace.read("models/child/adapter_config.json")["lora_alpha"] == 32
    assert workspace.read("models/child/training.json")["chosen"] == {"learning_rate": 2e-3, "warmup_steps": 0}
    workspace.config["models"]["child"]["lora"] = {"r": 4, "lora_alpha": 8}
    workspace.config["models"]["child"]["train"] = {"max_steps": 2}
    with pytest.raises(UserError, match="lora_alpha: it goes on with an adapter whose value is 32"):
        workspace.build()


@pytest.mark.parametrize(
    ("train", "advice"),
    [
        ({"learning_rate": 1e-6, "max_steps": 2}, "learning rate of 1e-6 is far from the 2e-4 that suits it"),
        ({"max_steps": 2}, "it trained for only 2 steps. Raise `train.max_steps`"),
    ],
)
def test_a_model_that_is_no_better_than_trivial_is_told_what_to_change(workspace, train, advice):
    tiny.write_rows(Path("chat.jsonl"), [{"prompt": f"w{n} w{n % 7}", "completion": f"w{n % 2}"} for n in range(60)])
    evals = {"e": {"data": "chat", "metrics": ["exact_match"], "max_new_tokens": 4}}
    workspace.build(models={"m": BARE | {"train": train}}, evals=evals)
    assert advice in json.dumps(workspace.read("evals/e/m/summary.json")["warnings"])
