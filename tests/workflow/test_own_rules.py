"""Users' own rules and hooks beside ours, under real Snakemake."""

import os
import shutil
import signal
from pathlib import Path

import pytest
from workspaces import model, wait_for

from snaketune.config import inputs

EVALS = {"e": {"data": "chat"}}
DEPLOY = """
rule deploy:
    input: result("releases/r")
    output: "deployed"
    shell: "cp -r {input} {output}.d && mv {output}.d/README.md {output} && rm -r {output}.d && echo {input} >> runs"

rule by_marker:
    input: rules.release_r.output
    output: "marked"
    shell: "touch {output} && echo marker >> runs"

onstart:
    print("own start")

onsuccess:
    print("own success")

onerror:
    print("own error")
"""
SOURCE = """
rule make_rows:
    input: "chat.jsonl"
    output: "made/rows.jsonl"
    params: rows=config["user"]["rows"]
    shell: "head -n {params.rows} {input} > {output}"

rule count:
    input: result("datasets/{name}")
    output: "{name}.count"
    run:
        Path(output[0]).write_text(str(len(Path(input[0], "train.jsonl").read_text().splitlines())))
"""


def release(bound):
    return {"model": "m", "require": [{"eval": "e", "metric": "loss", "max": bound}]}


def runs():
    """Since it was last asked."""
    lines = sorted(Path("runs").read_text().split()) if Path("runs").exists() else []
    Path("runs").write_text("")
    return lines


def test_a_rule_reruns_when_its_result_changes_and_never_after_a_failed_gate(workspace):
    workspace.build(models={"m": model()}, evals=EVALS, releases={"r": release(99)})
    workspace.add_rules(DEPLOY)
    both = ["marker", "results/releases/r"]
    workspace.snakemake("deployed", "marked")
    assert runs() == both
    first = Path("deployed").read_text()
    assert "Nothing to be done" in workspace.snakemake("deployed", "marked")

    workspace.build(models={"m": model({"max_steps": 2})})  # in another command
    workspace.snakemake("deployed", "marked")
    assert (runs(), Path("deployed").read_text() == first) == (both, False)

    workspace.write(models={"m": model()})  # everything returns from displaced
    assert "training on" not in workspace.snakemake("deployed", "marked", "--no-hooks")
    assert (runs(), Path("deployed").read_text()) == (both, first)

    workspace.write(releases={"r": release(0.1)})
    said = workspace.snakemake("deployed", "marked", "all", fails=True)
    assert (runs(), "releases/r is withheld" in said, "own success" in said) == ([], True, False)
    assert "own error" in said
    assert "withheld" in Path("results/report.html").read_text()
    assert "releases/r is withheld" in workspace.snakemake("--no-hooks", fails=True)


@pytest.mark.slow
def test_a_rule_makes_a_source_from_the_users_own_settings(workspace):
    workspace.write(datasets={"chat": {"source": "made/rows.jsonl", "split": {"test": 0}}}, user={"rows": 9})
    assert "datasets.chat.source: there is no file" in workspace.snakemake(fails=True)
    workspace.add_rules(SOURCE)
    workspace.snakemake("chat.count")
    assert Path("chat.count").read_text() == "9"
    workspace.write(user={"rows": 5}).snakemake("chat.count")
    assert Path("chat.count").read_text() == "5"
    assert "Nothing to be done" in workspace.snakemake("chat.count")
    said = workspace.snakemake("chats.count", fails=True)
    assert ("Did you mean 'datasets/chat'" in said, "Nothing to be done" in said) == (True, False)


@pytest.mark.parametrize(
    ("named", "output", "reached"),
    [
        *(("data/**/*.jsonl", output, True) for output in ("data/b.jsonl", "data/x/y/b.jsonl")),
        ("data/*.jsonl", "data/x/b.jsonl", False),
        ("data", "data/x/b.jsonl", True),
        ("data/x/b.jsonl", "data", True),
        ("data/b.jsonl", "data/c.jsonl", False),
    ],
)
@pytest.mark.unit
def test_which_outputs_a_source_waits_for(named, output, reached):
    assert inputs.covers(named, Path(output)) == reached


def test_a_word_in_the_options_waits_for_no_rule(workspace):
    Path("mine.py").write_text("def rows(row, **options):\n    return row\n")
    workspace.config["datasets"]["chat"] |= {"builder": "mine.py:rows", "options": {"a": "notes", "b": "made/words"}}
    workspace.write().add_rules(
        'rule after:\n    input: result("datasets/chat")\n    output: "notes/a"\n    shell: "touch {output}"\n\n'
        'rule before:\n    output: "made/words"\n    shell: "touch {output}"\n'
    )
    said = workspace.snakemake("datasets", "-n")
    assert ("rule before" in said, "rule after" in said) == (True, False)


@pytest.mark.slow
def test_a_rule_that_is_killed_edited_or_wrong_behaves_as_in_any_workflow(workspace):
    def rule(command):
        workspace.add_rules(f'rule mine:\n    input: rules.all.input\n    output: "out"\n    shell: "{command}"\n')

    workspace.build()
    rule("echo half > out; test -e go || sleep 99; echo whole > out")
    driver = workspace.start("snakemake", "out", "--cores", "1")
    wait_for(Path("out").exists)
    os.killpg(driver.pid, signal.SIGKILL)
    driver.communicate()
    Path("go").touch()
    assert "rule mine" in workspace.snakemake("out")
    assert Path("out").read_text() == "whole\n"
    rule("echo edited > out")
    workspace.snakemake("out")
    assert Path("out").read_text() == "edited\n"
    rule("false")
    said = workspace.snakemake("out", fails=True)
    assert ("Error in rule mine" in said, "Datasets:" in said) == (True, False)


@pytest.mark.parametrize(
    "given", [pytest.param("", marks=pytest.mark.slow), "    config: config\n"], ids=["plain", "with its config"]
)
def test_the_workflow_is_a_module(workspace, given):
    workspace.write()
    Path("Snakefile").write_text(
        'from snaketune.workflow import result, snakefile\n\nconfigfile: "config/config.yaml"\n\n'
        f"module tuning:\n    snakefile: snakefile()\n{given}\nuse rule * from tuning as tuning_*\n\n"
        'rule mine:\n    input: result("datasets/chat")\n    output: "out"\n    shell: "ls {input} > {output}"\n'
    )
    assert "[datasets/chat] running: forced" in workspace.snakemake("out", "-R", "tuning_prepare_chat")
    assert "train.jsonl" in Path("out").read_text()


def test_lint_passes_and_looking_builds_nothing(workspace):
    workspace.write(models={"m": model()}, evals=EVALS, releases={"r": release(1) | {"hub": "me/out"}})
    assert "in a good condition" in workspace.run("snakemake", "--lint")
    assert "push_r" in workspace.run("snakemake", "--rulegraph")
    assert not Path("results").exists()


@pytest.mark.slow
def test_a_stale_stage_is_built_for_a_rule_whose_output_exists(workspace):
    workspace.write().add_rules(SOURCE.partition("\n\n")[2])
    workspace.snakemake("chat.count")
    shutil.copyfile("chat.count", "before")
    workspace.config["datasets"]["chat"]["split"]["test"] = 0
    workspace.write().snakemake("chat.count")
    assert Path("before").read_text() != Path("chat.count").read_text() == "48"
