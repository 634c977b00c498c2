"""A kind of stage has one home, and its work never sees the config."""

import ast
import dataclasses
import re
from pathlib import Path

import pytest
from workspaces import model

import snaketune
from snaketune import kinds, workflow
from snaketune.backends.dvc import dvc_file
from snaketune.build import graph
from snaketune.config import Config
from snaketune.workflow import end_of_run

PACKAGE = Path(snaketune.__file__).parent
PROJECT = Path(__file__).parents[2]
WORKERS = (
    "data",
    "tokens",
    "models",
    "tasks",
    "training",
    "evaluation",
    "compute",
    "scoring",
    "rollouts",
    "generate",
    "release",
    "report",
)


@pytest.fixture
def documented_kind(tmp_path, monkeypatch):
    """The example of CONTRIBUTING.md, as one new module and one more name."""
    (example,) = re.findall(
        r"```python\n(# src/snaketune/kinds/sizes.py.*?)```", (PROJECT / "CONTRIBUTING.md").read_text(), re.S
    )
    (tmp_path / "sizes.py").write_text(example)
    monkeypatch.setattr(kinds, "__path__", [*kinds.__path__, str(tmp_path)])
    monkeypatch.setattr(kinds, "NAMES", (*kinds.NAMES, "sizes"))
    graph.kinds.cache_clear()
    yield
    graph.kinds.cache_clear()


def test_a_new_kind_is_planned_run_stored_and_summed_up(workspace, documented_kind):
    assert "sizes/m" in workspace.build(models={"m": model()})
    assert workspace.read("sizes/m/size.json")["bytes"] == len(workspace.weights("m"))
    plan = workflow.plan()
    assert (plan.stale, plan.stages["sizes/m"].rule) == ([], "measure_m")
    assert "snaketune run sizes/m" in dvc_file.text(plan)
    assert "results/sizes/m" in end_of_run.summary(plan)
    assert "sizes/m" in workspace.build(models={"m": model({"max_steps": 1})})


def test_the_machinery_names_no_kind():
    names = (
        "build/plan build/runner build/store backends/dvc/dvc_file backends/dvc/commit build/dvc_cache cli/gc cli/run"
    )
    files = [*(PACKAGE / f"{name}.py" for name in names.split()), *(PACKAGE / "workflow").glob("*.py")]
    trees = {file.name: ast.parse(file.read_bytes()) for file in files}
    texts = {
        (name, node.value) for name, tree in trees.items() for node in ast.walk(tree) if isinstance(node, ast.Constant)
    }
    assert not [(name, text) for name, text in texts if str(text).partition("/")[0] in kinds.NAMES]


def test_no_work_module_imports_the_whole_config_or_a_later_layer():
    later = r"(?m)^\s*from snaketune(\.config\S* import .*\bConfig\b|(\.| import )(kinds|workflow|cli))"
    files = {file for name in WORKERS for file in (PACKAGE / name).rglob("*.py")}
    files.remove(PACKAGE / "models/resolved.py")  # which takes a model's own part out of the config
    assert not [file for file in files if re.search(later, file.read_text())]


def reached(value):
    yield value
    if dataclasses.is_dataclass(value):
        value = vars(value)
    for part in value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ():
        yield from reached(part)


def test_a_job_holds_its_own_models_and_no_other(workspace):
    workspace.build(
        models={"a": model(), "b": model(parent="a"), "other": model({"max_steps": 1})},
        evals={"e": {"data": "chat", "models": ["b"]}},
        releases={"r": {"model": "b"}},
    )
    plan = workflow.plan()
    for stage in plan.stages.values():
        held = list(reached(stage.kind.job(plan.config, stage, "").args))
        assert not any(isinstance(each, Config) for each in held)
        assert any(each is plan.config.models["other"] for each in held) == (
            stage.name == "other" or stage.kind_name == "report"
        )
