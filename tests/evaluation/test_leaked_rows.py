"""A gate reads no row that the model trained on, unless its dataset means the sides to share inputs."""

import json
import shutil
from pathlib import Path

import tiny
from workspaces import model

from snaketune import workflow
from snaketune.build import stamps
from snaketune.data.rows import read_rows
from snaketune.system.files import write_json

ONE_STEP = {"max_steps": 1}
GATED = {"r": {"model": "m", "require": [{"eval": "e", "metric": "loss", "max": 99}]}}


def leaked():
    return sum(entry.get("leaked", False) for entry in read_rows(Path("results/evals/e/m/predictions.jsonl")))


def overlapping(workspace):
    """Gives the workspace a dataset `other`, whose 12 test rows are all among the training rows of `chat`."""
    tiny.write_rows(Path("other.jsonl"), tiny.rows(12))
    workspace.config["datasets"]["chat"]["split"] = {"test": 0}
    workspace.config["datasets"]["other"] = {"source": "other.jsonl", "split": {"test": 1}}


def test_rows_that_are_split_by_row_may_share_their_prompt(workspace):
    tiny.write_rows(Path("chat.jsonl"), [{"prompt": "red", "completion": f"blue {n}"} for n in range(80)])
    workspace.config["datasets"]["chat"]["split"]["by"] = "row"
    workspace.build(models={"m": model(ONE_STEP)}, evals={"e": {"data": "chat"}}, releases=GATED)
    assert workspace.read("gates.json")["r"]["passed"] and not leaked()


def test_rows_that_the_base_trained_on_do_not_count(workspace):
    overlapping(workspace)
    workspace.build(models={"first": model(ONE_STEP)})
    shutil.copytree("results/models/first", "copy", ignore=shutil.ignore_patterns(stamps.NAME))
    tiny.write_rows(Path("new.jsonl"), tiny.rows(12, seed=1))
    workspace.config["datasets"]["new"] = {"source": "new.jsonl", "split": {"test": 0}}
    models = workspace.config["models"] | {"m": model(ONE_STEP, base="copy", data="new")}
    workspace.build(models=models, evals={"e": {"data": "other", "models": ["m"]}}, releases=GATED)
    assert leaked() == 12
    assert "Score rows that it did not train on" in workflow.plan().verdicts["releases/r"].withheld[-1]


def test_an_older_score_with_leaks_is_made_again_once_a_gate_reads_it(workspace):
    overlapping(workspace)
    workspace.build(models={"m": model(ONE_STEP)}, evals={"e": {"data": "other"}})
    file = Path("results/evals/e/m", stamps.NAME)
    write_json(file, json.loads(file.read_text()) | {"version": 3})
    assert "evals/e/m" not in workspace.build()
    assert "evals/e/m" in workspace.build(releases=GATED)
    assert not workflow.plan().stale
