"""`against: previous`: week after week, a model goes out only if it is no worse than the last one that did."""

import json
import shutil
from pathlib import Path

import llama
import pictures
import pytest
import tiny
from dvc_workspaces import commit
from earlier_releases import copy_of_stored
from llama import llama_cpp  # noqa: F401
from workspaces import Workspace, model

from snaketune import workflow
from snaketune.build import preflight
from snaketune.cli import main
from snaketune.config import lockfile
from snaketune.data.rows import read_rows
from snaketune.errors import UserError
from snaketune.release.history import record, versions
from snaketune.workflow import end_of_run

LABELS = ["red", "apple", "stone"]
SORTED = {"source": "chat.jsonl", "split": {"test": 0.25}, "output": "labels"}
ACCURACY = {"eval": "e", "metric": "label_accuracy", "max_regression": 0.01, "against": "previous"}
LOSS = {"eval": "e", "metric": "loss", "max_regression": 99, "against": "previous"}
HISTORY = Path("results/history/r")
LAST_OF_FORMAT_1 = "19ae27f"


def write_week(space, week):
    """The file grows. The first week has three words mislabelled, and the third spoils half of the training rows."""
    train = space.folder / "results/datasets/chat/train.jsonl"
    spoilt = {row["messages"][0]["content"] for row in read_rows(train)} if week == 3 else ()
    rows = []
    for number in range(10 + 2 * week):
        for place, word in enumerate(tiny.WORDS):
            wrong = (week == 1 and place % 4 == 0) or (f"{number} {word}" in spoilt and place % 2 == 0)
            rows.append(
                {"prompt": f"{number} {word}", "completion": LABELS[(place // 4 + wrong) % 3], "odd": place % 2}
            )
    tiny.write_rows(space.folder / "chat.jsonl", rows)


def weekly(space, **shape):
    tiny.save(space.folder / "base", **shape)
    return space.write(
        datasets={"chat": SORTED},
        models={"m": model({"max_steps": 60, "per_device_train_batch_size": 16})},
        evals={"e": {"data": "chat", "metrics": ["label_accuracy", "macro_f1"]}},
        releases={"r": {"model": "m", "require": [ACCURACY, ACCURACY | {"metric": "macro_f1", "where": {"odd": 1}}]}},
    )


def by_loss(space, steps, gates=(LOSS,), release=None, **settings):
    """Build a model of so many steps, and return the release's verdict."""
    models = space.config["models"] | {"m": model({"max_steps": steps}, **settings)}
    release = {"model": "m", "require": list(gates)} | (release or {})
    space.build(models=models, evals={"e": {"data": "chat"}}, releases={"r": release})
    assert not workflow.plan().stale
    return space.read("gates.json")["r"]


def loss_of(space, folder):
    return pytest.approx(space.read(f"{folder}/metrics.json")["loss"]["value"], rel=1e-4)


def said(capsys, *command):
    capsys.readouterr()
    assert main(command) == 0
    return capsys.readouterr().out


def test_three_weeks_of_a_growing_and_relabelled_file(workspace, capsys):
    verdicts, weights = [], []
    for week in (1, 2, 3):
        write_week(weekly(workspace), week)
        workspace.build()
        assert not workflow.plan().stale
        said(capsys, "gc", "--delete")
        assert not workflow.plan().stale
        verdicts.append(workspace.read("gates.json")["r"])
        weights.append(workspace.weights("m"))
        if week == 1:
            assert "there is no previous version" in end_of_run.summary(workflow.plan())
            assert main(["diff", "e", "previous", "m"]) == 1
    assert [(each["passed"], each["previous"]["version"]) for each in verdicts] == [(True, None), (True, 1), (False, 2)]
    second, third = (each["gates"][0] for each in verdicts[1:])
    assert (second["against"], second["difference"]["low"] > 0, third["difference"]["high"] < 0) == ("previous", 1, 1)
    assert Path("results/releases/r/model.safetensors").read_bytes() == weights[1]
    assert "previous is version 1, of" in Path("results/releases/r/README.md").read_text()
    page = Path("results/report.html").read_text()
    assert "previous is version 2, of" in page and "Rows of m against previous/r" in page
    assert "previous is better on" in said(capsys, "diff", "e", "previous", "m")
    first, last = json.loads(said(capsys, "history", "r", "--json"))
    assert (first["changes"], last["scores"]["e"]["label_accuracy"]) == ([], second["value"])
    assert "relabelled)" in last["changes"][0] and last["changes"][0] in said(capsys, "history", "r")

    write_week(workspace, 2)  # the model in production is the candidate again, and has the rival that it had
    workspace.build()
    assert workspace.read("gates.json")["r"] == verdicts[1]
    assert len(versions.recorded("r")) == 2


def test_rows_that_the_previous_version_trained_on_leave_both_sides(workspace, capsys):
    by_loss(workspace, 1)
    trained = {json.dumps(row["messages"][:2]) for row in read_rows(Path("results/datasets/chat/train.jsonl"))}
    workspace.config["datasets"]["chat"]["split"]["test"] = 0.6
    by_loss(workspace, 2, gates=[LOSS | {"max_regression": -99}])
    said(capsys, "gc", "--delete")
    verdict = by_loss(workspace, 3, gates=[LOSS | {"max": 99}])
    rows = list(read_rows(Path("results/evals/e/m/predictions.jsonl")))
    unseen = [row for row in rows if json.dumps(row["prompt"]) not in trained]
    assert verdict["previous"]["trained_on"] == {"e": len(rows) - len(unseen)} != {"e": 0}
    assert workspace.read("previous/e/r/metrics.json")["loss"]["n"] == len(unseen)
    mean = sum(row["scores"]["loss"] * row["tokens"] for row in unseen) / sum(row["tokens"] for row in unseen)
    assert [gate["value"] for gate in verdict["gates"]] == [loss_of(workspace, "evals/e/m"), pytest.approx(mean)]
    assert "rows that previous trained on" in verdict["table"][1][1]


@pytest.mark.slow
@pytest.mark.parametrize("collected", [False, True])
def test_a_release_that_is_older_than_its_gate_is_the_previous_version(workspace, capsys, collected):
    settings = {"lora": {"r": 2}}
    workspace.config["datasets"]["chat"]["output"] = "labels"
    by_loss(workspace, 1, gates=[], **settings)
    before = loss_of(workspace, "evals/e/m")
    assert not HISTORY.exists() and "no history is kept" in said(capsys, "history", "r")
    by_loss(workspace, 2, gates=[{"eval": "e", "metric": "loss", "max": 0}], **settings)
    if collected:
        said(capsys, "gc", "--delete")
    verdict = by_loss(workspace, 2, **settings)
    assert workspace.read("previous/e/r/metrics.json")["loss"]["value"] == before
    assert (verdict["previous"]["version"], verdict["previous"]["rows_known"]) == (1, not collected)
    assert ("not all known" in Path("results/releases/r/README.md").read_text()) == collected
    assert ("train.max_steps 1 -> 2" in said(capsys, "history", "r")) != collected


def released_lora(space, _):
    space.fill().write(
        models={"m": model({"max_steps": 1}, lora={"r": 2})},
        evals={"e": {"data": "chat"}},
        releases={"r": {"model": "m"}},
    )


@pytest.mark.slow
def test_a_release_of_an_earlier_snaketune_is_the_previous_version(tmp_path_factory, tmp_path, monkeypatch, capsys):
    space = copy_of_stored(LAST_OF_FORMAT_1, released_lora, tmp_path_factory, tmp_path / "ws")
    monkeypatch.chdir(space.folder)
    (first,) = json.loads(said(capsys, "history", "r", "--json"))
    before = loss_of(space, "evals/e/m")
    assert first["model"] == "m" and not HISTORY.exists()
    verdict = by_loss(space, 2, lora={"r": 2})
    assert (verdict["previous"]["version"], verdict["previous"]["rows_known"]) == (1, True)
    assert space.read("previous/e/r/metrics.json")["loss"]["value"] == before != loss_of(space, "evals/e/m")
    assert "train.max_steps 1 -> 2" in versions.recorded("r")[-1].changes


@pytest.mark.slow
def test_after_a_rollback_the_export_that_returned_is_the_one_to_beat(workspace):
    by_loss(workspace, 1, gates=[])
    first = loss_of(workspace, "evals/e/m")
    by_loss(workspace, 8)
    assert not by_loss(workspace, 1, gates=[LOSS | {"max_regression": 0}])["passed"]
    by_loss(workspace, 1, gates=[])
    assert by_loss(workspace, 2)["previous"]["version"] == 3
    assert workspace.read("previous/e/r/metrics.json")["loss"]["value"] == first


@pytest.mark.slow
@pytest.mark.parametrize("adapter", [False, True])
def test_the_previous_version_sees_images_as_it_shipped(workspace, adapter):
    pictures.save("base")
    tiny.write_rows(Path("chat.jsonl"), pictures.rows(6, 12))
    settings = {"lora": {"r": 2}, "release": {"adapter": True}} if adapter else {}
    by_loss(workspace, 2, images={"max_tokens": 4, "train": "projector"}, **settings)
    before = loss_of(workspace, "evals/e/m")
    verdict = by_loss(workspace, 2, **settings)
    assert workspace.read("previous/e/r/metrics.json")["loss"]["value"] == before != loss_of(workspace, "evals/e/m")
    assert verdict["passed"] and verdict["previous"]["trained_on"] == {"e": 0}


@pytest.mark.slow
def test_the_previous_version_chooses_among_its_own_labels(workspace):
    def week(labels):
        rows = [
            {"prompt": f"{n} {word}", "completion": labels[place % len(labels)]}
            for n in range(8)
            for place, word in enumerate(tiny.WORDS)
        ]
        tiny.write_rows(Path("chat.jsonl"), rows)
        workspace.build(
            datasets={"chat": SORTED},
            models={"m": model({"max_steps": 1})},
            evals={"e": {"data": "chat", "metrics": ["label_accuracy"]}},
            releases={"r": {"model": "m", "require": ACCURACY | {"allow_trivial": True}}},
        )

    def rows_of(folder):
        return {row["prompt_digest"]: row for row in read_rows(Path("results", folder, "predictions.jsonl"))}

    week(LABELS[:2])
    before = rows_of("evals/e/m")
    week([*LABELS[:2], "river", "cloud"])
    after = rows_of("previous/e/r")
    assert after.keys() == before.keys()
    for key, row in after.items():
        assert (row["label"], row["probability"]) == (before[key]["label"], pytest.approx(before[key]["probability"]))
    assert {row["scores"]["label_accuracy"] for row in after.values() if row["reference"] not in LABELS} == {0}


@pytest.mark.slow
@pytest.mark.parametrize("below", ["base", "parent", "hub"])
def test_an_adapter_is_scored_on_the_weights_that_lay_below_it(workspace, capsys, request, below):
    def publish():
        files = {file.name: file.read_bytes() for file in Path("base").iterdir()}
        request.getfixturevalue("local_hub").commit("models/them/tiny", files)
        lockfile.write("hub", "models/them/tiny@main", "")

    settings = {"lora": {"r": 2}, "release": {"adapter": True}}
    if below == "parent":
        workspace.config["models"]["p"], settings["parent"] = model({"max_steps": 1}), "p"
    if below == "hub":
        settings["base"] = publish() or "them/tiny"
    by_loss(workspace, 1, **settings)
    before = loss_of(workspace, "evals/e/m")
    tiny.save(Path("base"), initializer_range=0.02)
    if below == "hub":
        publish()
    workspace.make(*(stage.id for stage in workflow.plan().stale if stage.kind_name in ("fetch", "tokens", "models")))
    said(capsys, "gc", "--delete")
    by_loss(workspace, 1, **settings)
    assert workspace.read("previous/e/r/metrics.json")["loss"]["value"] == before != loss_of(workspace, "evals/e/m")


@pytest.mark.slow
def test_the_previous_version_keeps_its_template_system_message_and_calibration(workspace):
    rows = [{"prompt": f"{n} {word}", "completion": LABELS[n % 3]} for n in range(6) for word in tiny.WORDS]
    source = {
        side: str(tiny.write_rows(Path(f"{side}.jsonl"), part))
        for side, part in (("train", rows[12:]), ("test", rows[:12]))
    }

    def week(system, **settings):
        workspace.build(
            datasets={"chat": {"source": source, "system": system, "output": "labels"}},
            models={"m": model({"max_steps": 1}, **settings)},
            evals={"e": {"data": "chat", "metrics": ["loss", "label_accuracy"]}},
            releases={"r": {"model": "m", "require": LOSS}},
        )

    def replies(folder):
        entries = read_rows(Path("results", folder, "predictions.jsonl"))
        return [figure for each in entries for figure in (each["scores"]["loss"], each["probability"])]

    week("red green")
    before = replies("evals/e/m")
    Path("other.jinja").write_text("{{ 'horse lamp' }}" + tiny.CHATML)
    week('a "blue"\nwindow \\', template="other.jinja")
    assert replies("previous/e/r") == pytest.approx(before, rel=1e-3) != replies("evals/e/m")
    assert versions.recorded("r")[-1].changes[0] == "the system message changed"


@pytest.mark.slow
def test_best_is_held_against_the_last_choice_and_two_versions_keep_files(workspace):
    best = {"model": ["a", "m"], "best": {"eval": "e", "metric": "loss"}}
    workspace.config["models"]["a"] = model({"max_steps": 3})
    assert by_loss(workspace, 1, release=best)["model"] == "a"
    assert by_loss(workspace, 2, release=best)["previous"]["version"] is None  # the same weights go out again
    verdict = by_loss(workspace, 8, release=best)
    assert (verdict["model"], verdict["previous"]["model"]) == ("m", "a")
    assert workspace.read("previous/e/r/metrics.json")["loss"]["value"] == loss_of(workspace, "evals/e/a")
    assert by_loss(workspace, 1, release=best)["previous"]["version"] == 2
    assert [each.model for each in versions.recorded("r")] == ["a", "m", "a"]
    assert len(list(HISTORY.glob("*/model.safetensors"))) == 2


def test_a_model_that_is_called_previous_keeps_its_name(workspace):
    workspace.config["models"]["previous"] = {"base": "base"}
    verdict = by_loss(workspace, 1)
    assert "previous" not in verdict and verdict["gates"][0]["difference"]
    assert not HISTORY.exists()


@pytest.mark.slow
def test_a_lost_history_does_not_pass_for_a_first_release(workspace):
    by_loss(workspace, 1)
    shutil.rmtree("results")
    plan = workflow.plan()
    with pytest.raises(UserError, match="results/history/r: it lacks the version.*dvc pull"):
        preflight.require(plan.config, plan.stale)
    with pytest.raises(UserError, match="it needs results/history/r"):
        by_loss(workspace, 1)


@pytest.mark.slow
def test_recording_may_be_killed_at_any_step(workspace, monkeypatch):
    by_loss(workspace, 1)
    workspace.write(models={"m": model({"max_steps": 2})})
    workspace.make(*(stage.id for stage in workflow.plan().stale if stage.kind_name != "history"))
    for step in ((record, "flush"), (versions, "write"), (record.stamps, "write"), (lockfile, "write")):
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(*step, lambda *_: 1 / 0)
            workspace.make("history/r")
        assert [stage.id for stage in workflow.plan().stale] == ["history/r"]
    assert workspace.build() == ["history/r"]
    assert [each.number for each in versions.recorded("r")] == [1, 2] and not workflow.plan().stale
    assert not list(HISTORY.glob(".*"))


@pytest.mark.slow
@pytest.mark.parametrize("engine", [Workspace.SNAKEMAKE, ("dvc", "repro")], ids=["snakemake", "dvc"])
def test_three_weeks_through_an_engine_with_the_last_in_a_clone(tracked, tmp_path, monkeypatch, engine):
    space = weekly(tracked, intermediate_size=768)  # large enough to be shared
    for week in (1, 2, 3):
        if week == 3:
            commit(space)
            space.run("sh", "-c", f"dvc remote add -q --local -d s {tmp_path}/s && dvc push && git clone -q . ../clone")
            space.run("sh", "-c", "cp .dvc/config.local ../clone/.dvc && cd ../clone && dvc pull")
            monkeypatch.chdir((space := Workspace(tmp_path / "clone")).folder)
            assert not [stage for stage in workflow.plan().stale if stage.kind.in_dvc]
        write_week(space, week)
        end_of_run.dvc_file.refresh(workflow.plan())
        output = space.run(*engine, fails=week == 3)
        assert ("there is no previous version" if week == 1 else f"previous is version {week - 1}") in output
        files = {file: file.read_bytes() for file in map(Path, ("dvc.lock", "snaketune.lock", HISTORY / versions.FILE))}
        main(["gc", "--delete"])
        assert "running:" not in space.run(*engine, fails=week == 3)
        assert files == {file: file.read_bytes() for file in files} and not workflow.plan().stale
        stored = (file for top in ("results", ".dvc/cache") for file in Path(top).rglob("*") if file.is_file())
        assert len({file.stat().st_ino for file in stored if file.stat().st_size > 2**20}) <= week
    assert "releases/r is withheld" in output


@pytest.mark.slow
def test_a_history_that_is_deleted_returns_from_the_cache_of_dvc(tracked):
    by_loss(tracked, 1)
    end_of_run.commit(workflow.plan())
    shutil.rmtree(HISTORY)
    record.require("r")
    assert not workflow.plan().stale


@pytest.mark.slow
def test_a_release_that_dvc_records_and_that_was_not_pulled_is_missed(tracked):
    by_loss(tracked, 1, gates=[])
    end_of_run.commit(workflow.plan())
    shutil.rmtree("results")
    tracked.write(models={"m": model({"max_steps": 2})}, releases={"r": {"model": "m", "require": LOSS}})
    plan = workflow.plan()
    with pytest.raises(UserError, match="results/releases/r: dvc.lock records a version.*dvc pull"):
        preflight.require(plan.config, plan.stale)


@pytest.mark.slow
def test_a_gguf_file_is_held_against_the_previous_version_and_is_not_kept(workspace, llama_cpp):  # noqa: F811
    llama.save_base("smol")
    files = [by_loss(workspace, steps, release={"gguf": "Q8_0"}, base="smol")["gguf"]["Q8_0"] for steps in (1, 2)]
    first, second = (each["gates"][0] for each in files)
    assert all(each["passed"] for each in files) and first["difference"] is None
    assert second["value"] - second["difference"]["value"] == loss_of(workspace, "previous/e/r")
    assert not list(HISTORY.rglob("*.gguf"))
