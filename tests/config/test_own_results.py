"""A config may not read a result that it makes itself, except by an edge of the graph."""

import re
import subprocess
from pathlib import Path

import pytest
from workspaces import model

from snaketune import workflow
from snaketune.errors import UserError

EVALS = {"e": {"data": "chat", "metrics": "loss"}}


def gated(against):
    return {"model": "a", "require": {"eval": "e", "metric": "loss", "max_regression": 0.1, "against": against}}


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        ({"models": {"b": model(base="results/models/a")}}, r"yaml:\d+: models.b.base: .*`parent: a`"),
        (
            {"models": {"b": model(base="./config/../results/releases/v1/")}},
            "models.b.base: .*releases/v1.*`parent: a`",
        ),
        ({"models": {"b": model(base="latest")}}, "models.b.base: is the result of models/a"),
        ({"releases": {"v1": gated("results/releases/v1")}}, "v1.require.0.against: .*own result.*cp -r"),
        ({"releases": {"v2": gated("results/releases/v1")}}, "v2.require.0.against: .*`against: a`"),
        ({"evals": {"e": EVALS["e"] | {"models": "results/models/a"}}}, "evals.e.models: .*`models: a`"),
        ({"datasets": {"d": {"source": "results/evals/e/*/predictions.jsonl"}}}, r'd.source: .*result\("evals/e/a"\)'),
        (
            {"evals": {"f": {"data": "chat", "metrics": "my.py:f", "options": {"by": ["results/models/a"]}}}},
            "evals.f.options.by.0: lies in the result of models/a",
        ),
    ],
)
def test_a_path_into_a_result_is_refused(workspace, sections, words):
    Path("latest").symlink_to("results/models/a")
    config = workspace.config | {"models": {"a": model()}, "evals": EVALS, "releases": {"v1": {"model": "a"}}}
    workspace.write(**{name: config[name] | sections.get(name, {}) for name in config})
    with pytest.raises(UserError, match=words):
        workflow.plan()


def test_the_advised_copy_retrains_nothing_and_a_result_that_nothing_makes_may_be_named(workspace):
    Path("results/models").mkdir(parents=True)
    subprocess.run(["cp", "-r", "base", "results/models/a"], check=True)
    workspace.build(models={"b": model({"max_steps": 1}, base="results/models/a")})
    with pytest.raises(UserError) as refusal:
        workspace.build(models=workspace.config["models"] | {"a": model()})
    command, folder = re.search(r"as by `(.*)`, and name (\S+)\.", str(refusal.value)).groups()
    subprocess.run(command, shell=True, check=True)
    workspace.write(models={"b": model({"max_steps": 1}, base=folder), "a": model()})
    assert not [stage.id for stage in workflow.plan().stale if stage.name == "b"]
