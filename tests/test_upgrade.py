"""What was written against the first release, and what was stored with it, still works."""

import ast
import importlib
import inspect
import io
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import tiny
from test_templates import CASES, FOLDER, TOOLS
from workspaces import Workspace, model

from snaketune import released as doors
from snaketune import workflow
from snaketune.cli import main
from snaketune.cli.show import harmless
from snaketune.data.rows import read_rows
from snaketune.stages import runner
from snaketune.workflow import work

RELEASED = "7debe3f"
FILES = ("src", "Snakefile", "rules")
GONE = {
    *("stages.graph.REPORT", "stages.graph.VERBS", "stages.plan.OLDER_SHOWN", "jobs.mirror.MIRRORED", "cli.gc.DEPTH"),
    *(
        "workflow.closing.LISTED",
        "workflow.driver.ONLY_LOOKING",
        "workflow.markers.PREVIEW",
        "workflow.markers.SAME_TIME",
    ),
    *(
        "evaluation.intervals.T_FOR_FEW",
        "workflow.failures.SHOWN",
        "workflow.failures.HIDDEN",
        "workflow.preflight.DEFINED",
        "workflow.preflight.TRACKERS",
    ),
}
"""Constants of mechanisms that no longer exist."""
FAKES = {"Referenced.trl_loss", "Stepwise.alone", "training.stepwise.NOT_MEASURED"}
"""What put a fake model and accelerator in front of TRL."""
REWARD = "def reward(completions, **_):\n    return [len(each[0]['content']) for each in completions]\n"
BUILD = """
import sys
from snaketune import workflow
from snaketune.stages import dvc_file, runner
from snaketune.training.stepwise import Stepwise
from snaketune.workflow import work

assert workflow.__file__.startswith(sys.argv[1])
plan, step = workflow.plan(), Stepwise.training_step
dvc_file.refresh(plan)

def training_step(trainer, *arguments):
    if trainer.trainee.name == "half" and trainer.state.global_step == 3:
        raise KeyboardInterrupt
    return step(trainer, *arguments)

Stepwise.training_step = training_step
for stage in sorted(plan.stale, key=lambda stage: stage.id == "models/half"):
    try:
        stage.kind == "report" or runner.run(plan.config, stage, work.do)
    except KeyboardInterrupt:
        pass
"""
UNMADE = {"models/half", "gates", "report"}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """Its source folder."""
    archive = subprocess.run(["git", "archive", RELEASED, *FILES], cwd=Path(__file__).parents[1], capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the commit {RELEASED}; `git fetch --unshallow` gets it")
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        for member in filter(tarfile.TarInfo.isfile, files):
            (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
            (folder / member.name).write_bytes(files.extractfile(member).read())
    return folder / "src"


@pytest.fixture(scope="module")
def stored(released, tmp_path_factory):
    """A workspace that it built, but for the report and the second half of one run."""
    space = Workspace(tmp_path_factory.mktemp("stored")).fill()
    (space.folder / "mine.py").write_text(REWARD)
    tiny.save(space.folder / "thinker", template=(FOLDER / "qwen3.jinja").read_text(), max_position_embeddings=2048)
    rows = [{"messages": CASES["reasoning"]}, {"messages": CASES["tool calls"], "tools": TOOLS}]
    tiny.write_rows(space.folder / "agent.jsonl", rows)
    space.config["datasets"]["agent"] = {"source": "agent.jsonl", "split": {"test": 0}}
    run, sampling = {"max_steps": 6, "save_steps": 2}, {"num_generations": 4, "max_completion_length": 6}
    space.write(
        models={
            "full": model(run),
            "lora": model(lora={}),
            "grpo": model(sampling, parent="lora", method="grpo", rewards=["mine.py:reward"]),
            "agent": model({"max_steps": 1, "per_device_train_batch_size": 2}, base="thinker", data="agent"),
            "half": model(run | {"max_grad_norm": 1.0000001}),
        },
        evals={"e": {"data": "chat", "models": ["full", "lora"], "metrics": ["loss", "exact_match", "mine.py:reward"]}},
        releases={"r": {"model": "lora", "require": [{"eval": "e", "metric": "loss", "max_regression": 0}]}},
    )
    space.run(sys.executable, "-c", BUILD, str(released), PYTHONPATH=str(released))
    return space


@pytest.fixture
def upgraded(stored, tmp_path, monkeypatch):
    space = Workspace(shutil.copytree(stored.folder, tmp_path / "ws"))
    space.config = stored.config
    monkeypatch.chdir(space.folder)
    return space


def test_nothing_is_done_again_and_a_checkpoint_resumes(upgraded):
    assert {stage.id for stage in workflow.plan().stale} == UNMADE
    assert "snaketune run --force datasets/chat" in workflow.plan().notices[0]
    assert sorted(upgraded.build()) == ["gates", "models/half", "report"]
    half, full = (upgraded.read(f"models/{name}/training.json") for name in ("half", "full"))
    assert (half["resumed_from_step"], half["loss"]) == (2, pytest.approx(full["loss"], abs=1e-4))


@pytest.mark.parametrize("engine", ["dvc", "snakemake", "its copy of the rules"])
def test_its_own_snakefile_and_dvc_file_still_work(upgraded, released, engine):
    assert Path("dvc.yaml").read_text().startswith("# Generated by snaketune")
    upgraded.run("dvc", "init", "--no-scm")
    if engine == "its copy of the rules":
        shutil.copyfile(released.parent / "Snakefile", "Snakefile")
        shutil.copytree(released.parent / "rules", "rules")
    upgraded.build()
    Path("results/report.html").unlink()
    said = upgraded.run("dvc", "repro", "releases_r") if engine == "dvc" else upgraded.snakemake()
    assert ("running:" in said, "releases_r" in Path("dvc.lock").read_text()) == (False, True)
    assert "chat.jsonl" in Path("dvc.yaml").read_text()
    assert engine == "dvc" or not workflow.plan().stale


def test_its_results_are_found_after_a_rename_and_a_move(upgraded):
    workflow.plan()
    Path("chat.jsonl").rename("rows.jsonl")
    file = Path("config/config.yaml")
    file.write_text(file.read_text().replace("chat.jsonl", "rows.jsonl").replace("full", "whole"))
    plan = workflow.plan()
    assert {stage.id for stage in plan.stale if not plan.verdicts[stage.id].kept} == UNMADE


def test_calls_with_the_whole_config_do_what_they_did(upgraded, tmp_path):
    from snaketune.evaluation import run
    from snaketune.release import card
    from snaketune.report import page
    from snaketune.stages import gates, graph

    upgraded.build()
    plan = workflow.plan()
    runner.run(plan.config, plan.stages["releases/r"], work.do, force=True)
    upgraded.build()
    plan = workflow.plan()
    assert card.text(plan.config, "r", "lora") == Path("results/releases/r/README.md").read_text()
    assert page.render(plan.config, plan.verdicts["report"].identity.key) == Path("results/report.html").read_text()
    assert (gates.chosen(config=plan.config, name="r"), graph.view(plan.config, "full")) == ("lora", {})
    run.evaluate(plan.config, plan.stages["evals/e/full"], out=tmp_path)
    assert (
        list(read_rows(tmp_path / "predictions.jsonl"))[0]["reply"]
        == next(read_rows(Path("results/evals/e/full/predictions.jsonl")))["reply"]
    )


def test_rows_tokens_and_scores_that_are_made_again_are_the_same(upgraded):
    before, plan = {name: upgraded.read(f"evals/e/{name}/metrics.json") for name in ("full", "lora")}, workflow.plan()
    for kinds in (("datasets", "tokens"), ("baselines", "evals")):
        assert {stage.id for stage in workflow.plan().stale} == UNMADE
        for stage in (stage for stage in plan.stages.values() if stage.kind in kinds):
            runner.run(plan.config, stage, work.do, force=True)
    assert not workflow.plan().notices
    for name, metrics in before.items():
        after = upgraded.read(f"evals/e/{name}/metrics.json")
        for metric, figures in metrics.items():
            assert {key: after[metric][key] for key in figures} == pytest.approx(figures, abs=1e-4)


@pytest.mark.parametrize("name", ["full", "lora"])
def test_a_stored_model_chats_as_it_was_evaluated(upgraded, monkeypatch, capsys, name):
    made = next(read_rows(Path(f"results/evals/e/{name}/predictions.jsonl")))
    system, asked = (message["content"] for message in made["prompt"])
    monkeypatch.setattr("sys.stdin", io.StringIO(asked))
    assert main(["chat", name, "--system", system, "--max-new-tokens", "64"]) == 0
    assert letters(capsys.readouterr().out) == letters(made["reply"])


def letters(text):
    """Without what `chat` leaves out or writes as an escape."""
    for token in tiny.SPECIAL:
        text = text.replace(token, "")
    return harmless(text.strip())


def lost(body, owner):
    """Each name that a module or class defined and that is now missing, or that takes its arguments otherwise."""
    for node in body:
        targets = node.targets if isinstance(node, ast.Assign) else [getattr(node, "target", None)]
        names = [node.name] if hasattr(node, "name") else [each.id for each in targets if isinstance(each, ast.Name)]
        for name in (name for name in names if not name.startswith("_") or name == "__init__"):
            if not hasattr(owner, name):
                if f"{owner.__name__}.{name}".removeprefix("snaketune.") in GONE | FAKES:
                    continue
                if not any(name in getattr(each, "__annotations__", ()) for each in getattr(owner, "__mro__", [owner])):
                    yield f"{owner.__name__}.{name}"
            elif isinstance(node, ast.ClassDef):
                yield from lost(node.body, getattr(owner, name))
            elif isinstance(node, ast.FunctionDef) and inspect.isfunction(now := getattr(owner, name)):
                given = [each.arg for each in node.args.args]
                parameters = list(inspect.signature(now).parameters.values())
                if hasattr(now, "__wrapped__") and "config" in given:
                    first = [
                        *parameters[: name == "__init__"],
                        *inspect.signature(doors.translator(now)).parameters.values(),
                    ]
                    names, rest = [each.name for each in parameters], given[len(first) :]
                    parameters = first + (parameters[names.index(rest[0]) :] if rest else [])
                added = [each for each in parameters[len(given) :] if each.kind is each.POSITIONAL_OR_KEYWORD]
                if [each.name for each in parameters[: len(given)]] != given or any(
                    p.default is p.empty for p in added
                ):
                    yield f"{owner.__name__}.{name}()"


def test_every_public_name_and_argument_is_still_there(released):
    files = [file for file in (released / "snaketune").rglob("*.py") if file.stem != "__main__"]
    names = [".".join(file.relative_to(released).with_suffix("").parts).removesuffix(".__init__") for file in files]
    found = [
        each
        for file, name in zip(files, names, strict=True)
        for each in lost(ast.parse(file.read_bytes()).body, importlib.import_module(name))
    ]
    assert (len(files) > 90, found) == (True, [])
