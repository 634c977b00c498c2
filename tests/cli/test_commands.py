import errno
import json
import shutil
import sys
from pathlib import Path

import pytest
import tiny
from workspaces import Workspace, model

from snaketune.build import stamps
from snaketune.cli import main
from snaketune.workflow.job import cause

PROJECT = Path(__file__).parents[2]


def test_show_marks_the_trained_tokens(workspace, capsys):
    tiny.write_rows(Path("chat.jsonl"), [{"prompt": "hi \x1b[2J", "completion": "yes"}])
    workspace.write(datasets={"chat": {"source": "chat.jsonl", "split": {"test": 0}}}, models={"m": model()})
    assert main(["show", "m"]) == 0
    assert "hi \\x1b[2J<|im_end|>\n<|im_start|>assistant\n⟦yes<|im_end|>⟧" in capsys.readouterr().out


def test_check_loads_no_weights_and_predicts_the_run(workspace, capsys):
    weights = Path("base/model.safetensors").rename("aside")
    workspace.write(models={"m": model({"max_steps": 5})})
    assert main(["check", "--gpu-gb", "0.5"]) == 0
    said = capsys.readouterr().out
    assert all(words in said for words in ("48 rows read", "p99", "5 steps of 8 rows", "does not fit", "models/m"))
    weights.rename("base/model.safetensors")
    assert "models/m" in workspace.build()
    training = workspace.read("models/m/training.json")
    assert f"about {training['tokens'] / training['tokens_computed']:.2f}x" in said


def test_check_reports_each_models_fault(workspace, capsys):
    workspace.write(models={"a": model(lora={"target_modules": ["nope"]}), "b": model({"max_length": 9999})})
    assert main(["check"]) == 1
    assert capsys.readouterr().err.count("error: ") == 2


def test_init_overwrites_nothing(workspace, capsys):
    before = workspace.write().folder.joinpath("config/config.yaml").read_text()
    assert main(["init", "."]) == 1
    assert "exists already" in capsys.readouterr().err
    assert Path("config/config.yaml").read_text() == before


def test_each_failure_is_one_message_and_earlier_results_stay_whole(workspace, hub):
    workspace.build()
    sound = workspace.config["datasets"]["chat"]
    faults = [
        (
            {"chat": sound | {"source": "chats.jsonl"}},
            {},
            "config/config.yaml:3: datasets.chat.source: there is no file",
        ),
        ({"chat": sound | {"colums": {}}}, {}, "Did you mean 'columns'?"),
        ({"chat": sound}, {"m": model(base="nobody/nothing")}, "cannot get the model 'nobody/nothing'"),
        ({"chat": sound}, {"m": model(resources={"gpu": 2})}, "--resources grants gpu=1"),
    ]
    for datasets, models, words in faults:
        said = workspace.write(datasets=datasets, models=models).snakemake(fails=True, **hub.variables())
        assert words in said
        assert said.lower().count("error") == 1, said
    said = workspace.run("snakemake", "--cores", "1", "--resources", "gpu=2", fails=True, CUDA_VISIBLE_DEVICES="0")
    assert "this machine shows 1 GPU" in said
    folder = Path("results/datasets/chat")
    assert stamps.damage(folder, stamps.read(folder)) is None


def test_a_dry_run_needs_no_network_and_another_config_replaces_the_default(workspace, hub):
    Path("other.yaml").write_text(json.dumps(workspace.config | {"models": {"m": model(base="a/b")}}))
    workspace.write(models={"unwanted": model()})
    said = workspace.snakemake("-n", "--configfile", "other.yaml", **hub.variables())
    assert "models/m: not built yet" in said
    assert "unwanted" not in said
    assert not hub.requests
    assert "train_unwanted" in workspace.snakemake("--dag")
    workspace.snakemake("datasets")
    assert [path.name for path in Path("results").iterdir()] == ["datasets"]


def test_a_full_disk_loses_no_earlier_result(workspace, monkeypatch):
    workspace.build()
    before, opened = Path("results/datasets/chat/train.jsonl").read_bytes(), Path.open

    def onto_a_full_disk(path, mode="r", *arguments, **keywords):
        return opened(Path("/dev/full") if mode == "wb" else path, mode, *arguments, **keywords)

    monkeypatch.setattr(Path, "open", onto_a_full_disk)
    with pytest.raises(OSError, match=str(errno.ENOSPC)) as error:
        workspace.build(seed=1)
    assert "disk is full" in cause(error.value)
    assert Path("results/datasets/chat/train.jsonl").read_bytes() == before


@pytest.mark.slow
def test_hub_inputs_are_pinned_and_then_need_no_network(workspace, hub):
    def lines(count):
        return "".join(json.dumps(row) + "\n" for row in tiny.rows(count, seed=count)).encode()

    hub.commit("models/me/tiny", {path.name: path.read_bytes() for path in Path("base").iterdir()})
    pinned = hub.commit(
        "datasets/me/rows", {"train.jsonl": lines(9), "test.jsonl": lines(4), "extra/more.jsonl": lines(5)}
    )
    sources = {"chat": "", "split": "/test", "file": "/extra/more.jsonl"}
    datasets = {name: {"source": f"hf://datasets/me/rows{part}"} for name, part in sources.items()}
    workspace.write(datasets=datasets, models={"m": model(base="me/tiny", lora={})})
    assert "hf auth login" in workspace.run("snaketune", "show", "m", fails=True, **hub.variables(token=""))
    workspace.snakemake(**hub.variables())
    assert [workspace.read(f"datasets/{name}/summary.json")["read"] for name in sources] == [13, 4, 5]
    assert workspace.read("datasets/chat/summary.json")["test"] == 4
    assert pinned in Path("snaketune.lock").read_text()
    assert workspace.read("models/m/adapter_config.json")["base_model_name_or_path"] == "me/tiny"
    hub.commit("datasets/me/rows", {"train.jsonl": lines(2)})
    hub.requests.clear()
    assert "Nothing to be done" in workspace.snakemake(**hub.variables())
    assert not hub.requests
    shutil.rmtree(".snaketune/hub")  # as in a clone, where a new model must download the base of a current one
    workspace.config["models"]["more"] = model({"max_steps": 1}, base="me/tiny")
    said = workspace.write().snakemake("-n")
    assert ["fetch_me--tiny" in said, "train_more" in said, "report" in said] == [True] * 3


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_runs_the_demo(tmp_path, source):
    outside = Workspace(tmp_path)
    if source == "wheel":
        outside.run(sys.executable, "-m", "build", "--wheel", "--outdir", str(tmp_path), str(PROJECT))
    package = str(next(tmp_path.glob("*.whl"))) if source == "wheel" else f"git+{PROJECT.as_uri()}"
    outside.run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", "site", package)
    variables = {"PYTHONPATH": str(tmp_path / "site")}
    assert str(tmp_path) in outside.run(sys.executable, "-c", "import snaketune as s; print(s.__file__)", **variables)
    outside.run("snaketune", "init", "ws", **variables)
    ws = Workspace(tmp_path / "ws")
    ws.snakemake(**variables)
    accuracy = ws.read("evals/execution/sql/metrics.json")["sql_execution"]
    assert accuracy["value"] >= accuracy["baseline"] + 0.4
    assert (ws.folder / "results/report.html").exists()
