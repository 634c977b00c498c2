"""What reruns after each kind of change."""

import json
import os
import shutil
from pathlib import Path

import pytest
import tiny
from huggingface_hub import hf_hub_download
from workspaces import Workspace, model

from snaketune import workflow
from snaketune.backends.dvc import dvc_file
from snaketune.build import graph
from snaketune.build.keys import Keys
from snaketune.build.migrations import format_1, trl_defaults
from snaketune.cli import main
from snaketune.config import Config
from snaketune.config.hub import hub_model
from snaketune.errors import UserError
from snaketune.hub import pins

BUILDER = (
    "from wording import SUFFIX\n\n\ndef rows(row):\n    row['messages'][1]['content'] += SUFFIX\n    return row\n"
)


def edit_keeping_size_and_mtime(path, old, new):
    status = path.stat()
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert path.stat().st_size == status.st_size


@pytest.mark.slow
def test_the_matrix_of_changes_through_both_engines(tmp_path):
    ws = Workspace(tmp_path)
    ws.run("snaketune", "init", "ws")
    ws = Workspace(tmp_path / "ws").fill()
    (ws.folder / "mine.py").write_text(BUILDER)
    (ws.folder / "wording.py").write_text("SUFFIX = '?'\n")
    ws.config["datasets"]["chat"]["builder"] = "mine.py:rows"
    models = {"a.1": model(), "child": model(parent="a.1")}

    def retrained(engine, fails=False):
        output = ws.snakemake(fails=fails) if engine == "snakemake" else ws.run("dvc", "repro", fails=fails)
        ws.said = output
        return [name for name in models if f"[models/{name}] training on" in output]

    ws.write(models=models)
    assert retrained("dvc", fails=True) == []
    assert "Run `dvc repro` again" in ws.said
    assert retrained("dvc") == ["a.1", "child"]
    first = ws.weights("a.1"), ws.weights("child")
    assert retrained("snakemake") == []
    assert "Nothing to be done" in ws.said

    (ws.folder / "chat.jsonl").touch()
    unkeyed = {"logging_steps": 1, "weight_decay": 0.0, "lr_scheduler_type": "linear", "save_steps": 2}
    models["a.1"] = dict(reversed(model(unkeyed, resources={"mem_mb": 900}, method="sft", share_prefixes=True).items()))
    ws.write(seed=42)
    with (ws.folder / "config/config.yaml").open("a") as file:
        file.write("# a comment\n")
    assert retrained("dvc") == retrained("snakemake") == []

    (ws.folder / "mine.py").write_text(BUILDER + "# the same rows\n")
    models["other"] = model({"max_steps": 2})
    ws.write(evals={"e": {"data": "chat", "models": ["a.1"]}})
    assert retrained("snakemake") == ["other"]
    assert "[datasets/chat] running: mine.py changed" in ws.said
    ws.run("git", "add", "-A")
    ws.run("git", "commit", "-m", "first")
    ws.run("dvc", "remote", "add", "--local", "-d", "store", str(tmp_path / "store"))
    ws.run("dvc", "push")

    models["a.1"] = model({"learning_rate": 0.001})
    ws.write()
    assert retrained("dvc") == ["a.1", "child"]
    assert "train.learning_rate 3e-3 -> 1e-3" in ws.said
    assert "loss.value" in ws.run("dvc", "metrics", "diff")
    assert "models_child" in ws.run("dvc", "dag", "--dot")
    assert len(json.loads(ws.run("dvc", "plots", "show", "--json"))["data"]) == 1
    second = ws.weights("a.1")

    models["a.1"] = model()
    ws.write()
    assert retrained("snakemake") == []
    assert (ws.weights("a.1"), ws.weights("child")) == first != (second, first[1])

    models["a.1"] = model({"learning_rate": 1e30})
    ws.write()
    assert retrained("snakemake", fails=True) == ["a.1"]
    assert "logs/models/a.1.log" in ws.said
    assert ws.weights("a.1") == first[0]

    models["a.1"] = model()
    del models["child"], models["other"]
    ws.write(evals={})
    edit_keeping_size_and_mtime(ws.folder / "chat.jsonl", "apple", "stone")
    assert retrained("snakemake") == ["a.1"]
    edit_keeping_size_and_mtime(ws.folder / "wording.py", "?", "!")
    assert retrained("dvc") == ["a.1"]
    assert not list((ws.folder / "results").rglob("checkpoint-*"))

    ws.run("git", "checkout", ".")
    ws.run("dvc", "checkout", "--force")
    assert ws.weights("child") == first[1]
    models |= {"child": None, "other": None}
    ws.folder = ws.folder.rename(tmp_path / "moved")
    assert retrained("snakemake") == []

    ws.run("git", "clone", ".", "../clone")
    ws.folder = tmp_path / "clone"
    assert retrained("snakemake", fails=True) == []
    assert "`dvc pull`" in ws.said
    ws.run("dvc", "remote", "add", "--local", "-d", "store", str(tmp_path / "store"))
    ws.run("dvc", "pull", "--force")
    assert retrained("dvc") == retrained("snakemake") == []
    assert ws.weights("child") == first[1]

    (ws.folder / "results/models/child/model.safetensors").write_bytes(b"damaged")
    assert retrained("snakemake") == []
    assert ws.weights("child") == first[1]
    ws.said = ws.snakemake("-R", "train_other")
    assert [name for name in models if f"[models/{name}] training on" in ws.said] == ["other"]


@pytest.mark.unit
def test_keys_of_released_configs_never_change(tmp_path, monkeypatch):
    """If this fails, an upgrade would retrain users' models. Most keys are the same in both formats."""
    monkeypatch.chdir(tmp_path)
    Path("rows.jsonl").write_text("{}\n")
    Path("snaketune.lock").write_text(json.dumps({"hub": {"models/a/b@main": "c0ffee"}}))
    config = Config.model_validate(
        {
            "datasets": {name: {"source": "rows.jsonl"} for name in ("chat", "old")}
            | {"sums": {"environment": "medication"}},
            "models": {"m": model(base="a/b", lora={"r": 4}), "n": model(parent="m")}
            | {method: model(parent="n", method=method, replay={"old": 0.1}) for method in ("dpo", "kto", "reward")}
            | {"grpo": model(parent="n", method="grpo", data="sums", rewards=["reward", "length"])},
            "evals": {"e": {"data": "chat", "models": ["m", "n"], "limit": 5}},
            "releases": {"r": {"model": "n", "require": [{"eval": "e", "metric": "loss", "max": 1}], "hub": "a/c"}},
        }
    )
    keys = Keys(
        config, lambda stage: {"key": stage, "files": {"train.ids": "1", "test.jsonl": "2", "tokenizer/t": "3"}}
    )
    found = {stage.id: stage.identity(keys) for stage in graph.build(config).values() if stage.kind.version}
    chosen = found["models/m"].key[:8]
    found["models/m"] = trl_defaults.former(found["models/m"])
    assert chosen == "76931ed8"
    former = {stage: format_1.former_identity(identity).key[:8] for stage, identity in found.items()}
    assert {stage: identity.key[:8] for stage, identity in found.items() if identity.key[:8] != former[stage]} == {
        "datasets/chat": "4dc22512",
        "datasets/old": "4dc22512",
        "datasets/sums": "ab55154b",
        "tokens/m": "b7c6aea9",
        "tokens/n": "be999665",
        "tokens/dpo": "2c43387e",
        "tokens/kto": "829f75d7",
        "tokens/reward": "39298d10",
        "tokens/grpo": "29f2a7c4",
        "models/grpo": "1a237775",
    }
    assert former == {
        "datasets/chat": "3b1214cd",
        "datasets/old": "3b1214cd",
        "datasets/sums": "8a56cbe7",
        "tokens/m": "f04d3e0d",
        "models/m": "534d7d52",
        "tokens/n": "8f8b5843",
        "models/n": "ca0e4c5e",
        "tokens/dpo": "33c3e07f",
        "models/dpo": "f3b6f5b6",
        "tokens/kto": "d6d35534",
        "models/kto": "0eac2cd0",
        "tokens/reward": "5ebc5524",
        "models/reward": "286fca58",
        "tokens/grpo": "0aae3660",
        "models/grpo": "47e0c5eb",
        "baselines/e/a--b": "2e82f907",
        "evals/e/m": "e3ee1b04",
        "evals/e/n": "b76352e3",
        "releases/r": "9a0b8a9a",
        "pushes/r": "d0d8b7bd",
    }


def test_a_newer_stage_version_retrains_nothing_and_says_how_to(workspace, monkeypatch):
    workspace.build()
    monkeypatch.setattr(kind := graph.kinds()["datasets"], "version", kind.version + 1)
    assert workspace.build() == []
    assert "snaketune run --force datasets/chat" in workflow.plan().notices[0]


def test_another_tokenizer_or_template_gives_new_tokens(workspace):
    workspace.build(models={"m": model()})
    tiny.tokenizer(
        tiny.CHATML.replace("\n{{ m.content", "\n\n{{ m.content").replace("assistant\n", "assistant\n\n")
    ).save_pretrained("base")
    assert workspace.build() == ["tokens/m", "models/m", "report"]


def test_a_file_that_changes_while_it_is_read_gives_no_result(workspace):
    Path("mine.py").write_text(
        "def rows(row):\n    open('notes.txt', 'a').write('x')\n    return row\n".replace("row)", "row, notes)")
    )
    Path("notes.txt").write_text("")
    workspace.config["datasets"]["chat"] |= {"builder": "mine.py:rows", "options": {"notes": "notes.txt"}}
    with pytest.raises(UserError, match="while it ran, notes.txt changed"):
        workspace.build()
    assert not Path("results").exists()


def test_a_crash_between_the_two_renames_loses_nothing(workspace):
    workspace.build()
    key = workspace.read("datasets/chat/stamp.json")["key"]
    shutil.move("results/datasets/chat", f".snaketune/displaced/datasets/chat/{key}")
    assert workspace.build() == []
    assert workspace.read("datasets/chat/stamp.json")["key"] == key


def test_gc_frees_only_what_no_stage_will_use(workspace, capsys):
    for seed in (1, 2, 3):
        workspace.build(seed=seed)
    workspace.write(seed=1)
    kept = Path(".snaketune/displaced/datasets/chat")
    assert (main(["gc"]), len(list(kept.iterdir()))) == (0, 2)
    assert capsys.readouterr().out.count("displaced result") == 1
    assert (main(["gc", "--delete"]), len(list(kept.iterdir()))) == (0, 1)
    assert workspace.build() == ["report"]
    assert "datasets/chat" not in workspace.build(seed=3)


@pytest.mark.unit
def test_similar_names_get_stages_of_their_own_in_dvc():
    names = ["a.b", "a-b", "a_b"]
    config = Config.model_validate({"datasets": dict.fromkeys(names, {"source": "x"})})
    assert len({stage.dvc_name for stage in graph.build(config).values()}) == len(names) + 1


def test_the_projects_own_dvc_file_is_current(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[2])
    assert dvc_file.FILE.read_text() == dvc_file.text(workflow.plan())


def test_the_files_behind_system_and_tools_are_inputs_and_where_is_a_setting(workspace):
    Path("system.txt").write_text("Be brief.")
    Path("tools.json").write_text('[{"name": "stock"}]')
    dataset = workspace.config["datasets"]["chat"]
    dataset |= {"system": "system.txt", "tools": "tools.json"}

    def reason():
        workspace.write()
        found = workflow.plan().verdicts["datasets/chat"].reason
        workspace.build()
        return found

    assert [reason(), reason()] == ["not built yet", ""]
    for file, old, new in (("system.txt", "brief", "quick"), ("tools.json", "stock", "price")):
        edit_keeping_size_and_mtime(Path(file), old, new)
        assert reason() == f"{file} changed"
    dataset["where"] = {"reward": 1}
    workspace.write()
    assert "where.reward" in workflow.plan().verdicts["datasets/chat"].reason
    dataset["system"] = "sistem.txt"
    workspace.write()
    with pytest.raises(UserError, match=r"config.yaml:\d+: datasets.chat.system: .*Did you mean 'system.txt'"):
        workflow.plan()


@pytest.mark.parametrize("known_by", ["its pin", "the cache"])
def test_quantize_without_lora_on_a_whole_hub_model_is_refused_at_planning(workspace, local_hub, known_by):
    local_hub.commit("models/me/tiny", {path.name: path.read_bytes() for path in Path("base").iterdir()})
    workspace.write(models={"m": model(base="me/tiny", quantize="nf4")})
    assert "Add `lora:`" in workflow.plan().notices[0]
    if known_by == "its pin":
        pins.commit_of(hub_model("me/tiny"))
    else:
        hf_hub_download("me/tiny", "config.json")
    with pytest.raises(UserError, match=r"config.yaml:\d+: models.m.quantize: .*Add `lora:`"):
        workflow.plan()
