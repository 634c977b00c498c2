"""CONTRIBUTING.md's example of a metric works as the one new file that it is said to be."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from workspaces import model

import snaketune
from snaketune import tasks, workflow
from snaketune.data.rows import read_rows
from snaketune.system import plugins


@pytest.fixture
def documented_metric(tmp_path, monkeypatch):
    """A copy of the package with that file in it, from which this process finds tasks and its workers import."""
    text = (Path(__file__).parents[2] / "CONTRIBUTING.md").read_text()
    (example,) = re.findall(r"```python\n(# src/snaketune/tasks/brevity.py.*?)```", text, re.S)
    package = shutil.copytree(Path(snaketune.__file__).parent, tmp_path / "src/snaketune")
    (package / "tasks/brevity.py").write_text(example)
    monkeypatch.setattr(tasks, "__path__", [str(package / "tasks")])
    monkeypatch.setenv("PYTHONPATH", str(package.parent), prepend=os.pathsep)
    plugins.declared.cache_clear()
    yield
    plugins.declared.cache_clear()
    sys.modules.pop("snaketune.tasks.brevity", None)


def test_the_documented_metric_is_an_evals_metric_with_options_and_a_reward(documented_metric, workspace, server):
    server.answer = lambda request: "word " * len(request["messages"][-1]["content"])
    scored = {"data": "chat", "metrics": ["short"], "options": {"words": 14}}
    workspace.build(models={"api": server.model()}, evals={"e": scored})
    rows = list(read_rows(Path("results/evals/e/api/predictions.jsonl")))
    expected = [len(row["reply"].split()) <= 14 for row in rows]
    assert [row["scores"]["short"] for row in rows] == expected
    assert 0 < workspace.read("evals/e/api/metrics.json")["short"]["value"] == sum(expected) / len(rows) < 1
    workspace.write(models={"m": model(method="grpo", rewards=["short"])}, evals={})
    assert "models/m" in workflow.plan().stages
