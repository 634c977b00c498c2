"""Evals of a classifier and of an extractor, through every stage that reads them: slices, classical, gates, report."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import llama
import pytest
import tiny
from chat_server import KEY, ChatServer
from llama import llama_cpp  # noqa: F401
from sklearn.metrics import f1_score, matthews_corrcoef
from workspaces import Workspace, model

from snaketune import workflow
from snaketune.build.migrations import older_results
from snaketune.cli import main
from snaketune.data.rows import read_rows
from snaketune.errors import UserError
from snaketune.evaluation import classical, formatting
from snaketune.kinds import baselines

LABELS = {"red": "apple", "green": "stone", "blue": "river"}
OF_LABELS = ["label_accuracy", "macro_f1", "calibration_error"]
MCC = "mine.py:mcc"
MINE = """
import numpy

def mcc(completions, reference):
    said = [each[0]["content"] == "apple" for each in completions]
    return [{f"{a:d}{b == 'apple':d}": 1} for a, b in zip(said, reference)]

def of_totals(n):
    sizes = (n["11"] + n["10"]) * (n["11"] + n["01"]) * (n["00"] + n["10"]) * (n["00"] + n["01"])
    return (n["11"] * n["00"] - n["10"] * n["01"]) / sizes**0.5 if sizes else 0

mcc.aggregate = of_totals
"""


def rows(name, count):
    """In the chats, red is a stone."""
    made = [
        {"prompt": f"{name} {n} {word}", "completion": label, "channel": ("email", "chat", "email")[n % 3], "turn": n}
        for n in range(count)
        for word, label in LABELS.items()
    ]
    for row in made if name == "test" else ():
        row["completion"] = "stone" if row["channel"] == "chat" and "red" in row["prompt"] else row["completion"]
    return tiny.write_rows(Path(f"{name}.jsonl"), made).name


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    with pytest.MonkeyPatch.context() as patch, mock.patch.dict(os.environ, TEST_KEY=KEY), ChatServer() as server:
        patch.chdir(folder)
        space, server.answer = Workspace(folder).fill(), lambda _: "apple"
        Path("mine.py").write_text(MINE)
        stopping = {"metric": "macro_f1", "every": 20}
        gates = [
            {"metric": "label_accuracy", "min": 0.9, "where": {"channel": "email"}},
            {"metric": "macro_f1", "max_regression": -0.1, "against": "api", "where": {"channel": "email"}},
            {"metric": "calibration_error", "max": 0.5},
            {"metric": MCC, "max_regression": -0.1},
        ]
        source = {"train": rows("train", 16), "validation": rows("held", 4), "test": rows("test", 12)}
        space.done = space.build(
            datasets={"chat": {"source": source}},
            models={
                "good": model({"max_steps": 40, "learning_rate": 0.005}, early_stopping=stopping),
                "weak": model({"max_steps": 1}),
                "api": server.model(),
            },
            evals={"e": {"data": "chat", "metrics": [*OF_LABELS, MCC], "max_new_tokens": 4}},
            releases={
                "r": {
                    "model": ["weak", "good"],
                    "best": {"eval": "e", "metric": "macro_f1"},
                    "require": [{"eval": "e"} | gate for gate in gates],
                }
            },
        )
    return space


@pytest.fixture
def space(built, monkeypatch):
    monkeypatch.chdir(built.folder)
    config = json.dumps(built.config)
    yield built
    built.write(**json.loads(config))


def test_the_values_are_scikit_learns_on_all_rows_and_on_each_slice(space):
    found, lines = space.read("evals/e/good/metrics.json"), [*read_rows(Path("results/evals/e/good/predictions.jsonl"))]
    assert [(line["channel"], line["source_turn"]) for line in lines[2:4]] == [("email", 0), ("chat", 1)]
    for channel in (None, "chat", "email"):
        own = [line for line in lines if channel in (None, line["channel"])]
        f1, mcc = (found[name]["by"]["channel"][channel] if channel else found[name] for name in ("macro_f1", MCC))
        right, given, replies = ([line[field] for line in own] for field in ("reference", "label", "reply"))
        assert (f1["value"], f1["n"]) == (pytest.approx(f1_score(right, given, average="macro")), len(own))
        apples = ([each == "apple" for each in side] for side in (right, replies))
        assert mcc["value"] == pytest.approx(matthews_corrcoef(*apples))
        assert f1["low"] < f1["value"] <= f1["high"] and mcc["low"] <= mcc["value"] <= mcc["high"]
        assert f1["classical"] == f1["value"] > f1["trivial"] > 0 and f1["baseline"] < f1["value"]
    assert found["label_accuracy"]["by"]["channel"]["chat"]["value"] == pytest.approx(2 / 3)


def test_early_stopping_best_and_gates_read_them_and_planning_loads_no_users_file(space):
    verdict = space.read("gates.json")["r"]
    assert (verdict["passed"], verdict["model"], verdict["best"]["values"]["good"]) == (True, "good", 1)
    assert space.read("models/good/training.json")["checks"][-1]["value"] == 1
    sliced = verdict["gates"][1]
    assert (sliced["where"], sliced["difference"]["value"]) == ({"channel": "email"}, pytest.approx(1 - 1 / 6))
    card = Path("results/releases/r/README.md").read_text()
    assert "| e: label_accuracy where channel is email | 1 |" in card and "| Trivial | Classical |" in card
    code = "import sys; from snaketune import workflow; assert not workflow.plan().stale; print(*sys.modules)"
    assert not {"numpy", "sklearn", "torch"} & {*space.run(sys.executable, "-c", code).split()}


def test_a_slice_that_fails_withholds_the_release_and_a_value_that_no_row_has_is_an_error(space):
    gate = space.config["releases"]["r"]["require"][0]
    gate["where"] = {"channel": "chat"}
    space.write()
    (failed,) = workflow.plan().verdicts["releases/r"].withheld
    assert failed == "e: label_accuracy where channel is chat is 0.66667, and must be at least 0.9"
    gate["where"] = {"channel": "emial"}
    with pytest.raises(UserError, match="no row that evals.e scores has that value. Did you mean 'email'"):
        space.write() and workflow.plan()


def test_classical_is_trained_once_for_all_models_and_a_worse_fine_tune_gets_a_warning(space):
    assert len(list(classical.FOLDER.glob("*.json"))) == 1
    said = {name: "\n".join(space.read(f"evals/e/{name}/summary.json")["warnings"]) for name in space.config["models"]}
    worse = "label_accuracy is clearly worse than classical: TF-IDF scores 0.889"
    assert [name for name, warnings in said.items() if worse in warnings] == ["weak"]
    assert "an endpoint has no calibration_error, since it gives its label no probability" in said["api"]
    assert space.read("evals/e/api/metrics.json")["label_accuracy"]["classical"] == pytest.approx(32 / 36)
    assert "the rows that `classical` trains on" in space.read("evals/e/api/stamp.json")["earlier"]


def test_classical_keeps_within_its_limits_and_says_so(space, monkeypatch, tmp_path):
    monkeypatch.setattr(classical, "FOLDER", tmp_path)
    monkeypatch.setattr(classical, "MOST_ROWS", 10)
    monkeypatch.setattr(classical, "LONGEST", 12)
    plan = workflow.plan()
    facts = classical.score(baselines.setup(plan.config, "e", "good")).facts
    assert (facts["rows"], facts["of"], facts["shortened"] > 0) == (10, 48, True)
    monkeypatch.setattr(formatting.ResultTable, "summary", {"classical": facts})
    (line,) = formatting.classical_lines([plan.stages["evals/e/good"]])
    assert "on 10 of the 48 training rows" in line and "only the ends of" in line


def test_diff_and_the_report_show_them(space, capsys):
    assert main(["diff", "e", "api", "good", "--metric", "macro_f1", "--metric", MCC]) == 0
    said = capsys.readouterr().out
    assert "macro_f1: good against api +0.7" in said and "api is better on 0 rows, and good on 24." in said
    page = Path("results/report.html").read_text()
    assert "<tr><td>apple</td><td>0.667</td><td>1.000</td><td>0.800</td><td>8</td></tr>" in page
    assert "<tr><td>stone</td><td>apple</td><td>4</td></tr>" in page
    for words in ("Errors of good: 4<", "Slices by channel", "Accuracy of the rows answered", "loss of all runs"):
        assert words in page


@pytest.mark.parametrize(
    ("settings", "where", "message"),
    [
        ({"by": "chanel"}, {}, "no scored row has a column 'chanel' to slice by. Did you mean 'channel'"),
        ({}, {"channel": "mail"}, "has that value. Did you mean 'email'"),
        ({"by": "id"}, {}, "the column 'id' has 201 values, and may have 200"),
    ],
)
def test_a_wrong_slice_stops_the_baseline_which_comes_before_training(workspace, settings, where, message):
    made = [{"prompt": f"{n}", "completion": "a", "id": n, "channel": "email"} for n in range(201)]
    workspace.write(
        datasets={"chat": {"source": {"train": "chat.jsonl", "test": tiny.write_rows(Path("t.jsonl"), made).name}}},
        models={"m": model()},
        evals={"e": {"data": "chat"} | settings},
        releases={"r": {"model": "m", "require": {"eval": "e", "metric": "loss", "max": 1, "where": where}}},
    )
    with pytest.raises(UserError, match=message):
        workspace.make("datasets/chat", workflow.plan().stages["evals/e/m"].baseline)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"models": {"g": model(method="grpo", rewards=["field_f1"])}}, "field_f1 is a metric of a whole set"),
        ({"evals": {"c": {"data": "chat", "metrics": "calibration_error"}}}, "'api' is an endpoint"),
        ({"metric": "calibration_error", "against": "api"}, "an endpoint, which has no calibration_error"),
        ({"metric": "macro_f1", "where": {"a": 1, "b": 2}}, "where: takes one column"),
    ],
)
def test_what_cannot_work_is_refused_at_planning(space, change, message):
    if "metric" in change:
        change = {"releases": {"x": {"model": "good", "require": {"eval": "e", "max_regression": 0} | change}}}
    with pytest.raises(UserError, match=message):
        space.write(**{key: space.config[key] | part for key, part in change.items()}) and workflow.plan()


def test_an_endpoints_stored_score_of_labels_keeps_its_key(workspace, server):
    evals = {"e": {"data": "chat", "metrics": "label_accuracy"}}
    as_before = mock.patch.object(older_results, "predates_classical", lambda _: True)
    with mock.patch.object(baselines.Scoring, "version", 4), as_before:
        workspace.build(models={"api": server.model()}, evals=evals)
    assert workflow.plan().stale == []


@pytest.mark.slow
def test_a_gguf_file_is_gated_on_a_slice_against_a_model_that_abstains(workspace, llama_cpp):  # noqa: F811
    llama.save_base("smol")
    source = {"train": rows("train", 16), "validation": rows("held", 4), "test": rows("test", 12)}
    gates = [
        {"eval": "e", "metric": "macro_f1", "max_regression": 0, "against": "shy", "where": {"channel": "email"}},
        {"eval": "e", "metric": "calibration_error", "max": 0.5},
    ]
    workspace.build(
        datasets={"chat": {"source": source, "output": "labels"}},
        models={
            "m": model({"max_steps": 60, "learning_rate": 0.004}, base="smol"),
            "shy": model({"max_steps": 1}, base="smol", abstain_below=0.9),
        },
        evals={"e": {"data": "chat", "metrics": OF_LABELS}},
        releases={"r": {"model": "m", "gguf": "Q8_0", "require": gates}},
    )
    file, shy = workspace.read("gates.json")["r"]["gguf"]["Q8_0"], workspace.read("evals/e/shy/metrics.json")
    assert (file["passed"], file["gates"][0]["difference"]["value"]) == (True, 1)
    assert (shy["macro_f1"]["abstained"], shy["calibration_error"]["value"]) == (36, None)
