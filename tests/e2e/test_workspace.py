"""The doors for programs: `Workspace` and `check --json`."""

import json
import sys
from pathlib import Path

import pytest
from weights import plain_loss
from workspaces import model

from snaketune import UserError, Workspace
from snaketune.cli import main


def test_a_program_plans_runs_reads_and_loads_from_anywhere(workspace, monkeypatch, tmp_path):
    workspace.write(models={"m": model(lora={})}, evals={"e": {"data": "chat"}})
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    space = Workspace("~/ws")
    assert space.plan()["models/m"] == "not built yet"
    with pytest.raises(UserError, match="evals/e/m is not current"):
        space.metrics("e", "m")
    space.run("datasets")
    assert ("datasets/chat" in space.plan(), "models/m" in space.plan(), Path.cwd()) == (False, True, tmp_path)

    monkeypatch.chdir(workspace.folder)
    workspace.build()
    monkeypatch.chdir(tmp_path)
    loaded, tokenizer = space.load("m")
    assert (space.plan(), bool(tokenizer.chat_template)) == ({}, True)
    monkeypatch.chdir(workspace.folder)
    assert plain_loss(loaded, "results/models/m") == pytest.approx(space.metrics("e", "m")["loss"]["value"], rel=1e-3)

    workspace.write(releases={"r": {"model": "m", "require": [{"eval": "e", "metric": "loss", "max": 0}]}})
    with pytest.raises(UserError, match="^releases/r is withheld"):
        space.run("releases/r")
    with pytest.raises(UserError, match="Did you mean 'm'"):
        space.load("M")


def test_planning_from_a_program_loads_no_heavy_library(workspace):
    workspace.write(models={"m": model()}, evals={"e": {"data": "chat"}}, releases={"r": {"model": "m"}})
    code = "import sys; from snaketune import Workspace; Workspace().plan(); print(*sys.modules)"
    loaded = set(workspace.run(sys.executable, "-c", code).split())
    assert loaded & {"snaketune.kinds.report", "torch", "numpy", "scipy", "matplotlib"} == {"snaketune.kinds.report"}


def test_check_as_json_has_the_plan_the_figures_and_the_errors(workspace, capsys):
    workspace.write(models={"m": model(), "wrong": model({"max_length": 9999})})
    assert main(["check", "--json"]) == 1
    found = json.loads(capsys.readouterr().out)
    assert (found["plan"]["models/m"], found["models"]["m"]["steps"]) == ("not built yet", 4)
    assert (found["datasets"]["chat"]["summary"]["read"], list(found["errors"])) == (48, ["tokens/wrong"])
    workspace.write(modles={})
    assert main(["check", "--json"]) == 1
    assert "Did you mean 'models'" in json.loads(capsys.readouterr().out)["errors"]["config"]
