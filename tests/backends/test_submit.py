"""The real Hub client, against a local server that runs the job's own command."""

import io
import json
import shutil
import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

import pytest
from hub_server import NARROW_TOKEN, READ_TOKEN, TOKEN
from workspaces import model, wait_for

from snaketune import workflow
from snaketune.backends.hf_jobs import extras, submission, tracking
from snaketune.cli import main
from snaketune.errors import UserError
from snaketune.models.resolved import ResolvedModel
from snaketune.system.files import write_json
from snaketune.training import settings

REPO, BUCKET = "datasets/me/snaketune-ws", "me/snaketune-ws"


@pytest.fixture
def unstarted(local_hub, monkeypatch):
    """Jobs are accepted, and end at once."""
    start = local_hub.start_job
    monkeypatch.setattr(
        local_hub, "start_job", lambda spec: start(spec | {"command": ["true"], "asked": spec["command"]})
    )
    for name in ("TRANSFORMERS_VERBOSITY", "HF_HUB_DISABLE_PROGRESS_BARS", "HF_HUB_VERBOSITY"):
        monkeypatch.setenv(name, "1" if "DISABLE" in name else "error")  # `main` would leave them set
    return local_hub


@pytest.mark.slow
def test_a_job_that_dies_is_resumed_and_its_results_come_home(workspace, hub):
    spec = model({"max_steps": 400, "save_steps": 20, "save_total_limit": 1})
    workspace.build(models={"whole": spec})
    whole = workspace.weights("whole")
    shutil.rmtree("results/models")
    workspace.write(models={"m": spec})
    Path("private-notes.txt").write_text("not for the Hub")
    workspace.run("snaketune", "submit", "--flavor", "l4x1", "--timeout", "90m", "--detach", **hub.variables())
    (job,) = hub.jobs
    assert "still running" in workspace.run("snaketune", "submit", "--detach", **hub.variables())
    wait_for(lambda: job["process"].poll() is not None or hub.buckets[BUCKET]["files"])
    assert job["process"].poll() is None, job["log"].read_text()
    hub.kill(job)
    assert "resumes from them" in workspace.run("snaketune", "submit", "--fetch", fails=True, **hub.variables())

    workspace.run("snaketune", "submit", **hub.variables())
    assert workspace.read("models/m/training.json")["resumed_from_step"] >= 20
    assert workspace.weights("m") == whole
    assert "Nothing to be done" in workspace.snakemake()
    assert "Nothing to submit" in workspace.run("snaketune", "submit", **hub.variables())

    assert (len(hub.jobs), job["spec"]["flavor"], job["spec"]["timeoutSeconds"]) == (2, "l4x1", 5400)
    assert job["spec"].pop("secrets") == {"HF_TOKEN": TOKEN}
    assert TOKEN not in json.dumps(job["spec"])
    assert not any(TOKEN.encode() in content for content in hub.files(REPO).values())
    assert hub.repos[REPO]["private"]
    assert hub.buckets[BUCKET] == {"private": True, "files": {}}
    assert not any("checkpoint-" in name for files in hub.repos[REPO]["commits"].values() for name in files)
    with tarfile.open(fileobj=io.BytesIO(hub.files(REPO)["workspace.tar.gz"])) as bundle:
        assert "private-notes.txt" not in bundle.getnames()


def test_a_job_trains_and_its_model_comes_home(workspace, hub):
    said = workspace.write(models={"m": model({"max_steps": 1})}).run("snaketune", "submit", **hub.variables())
    assert ("bringing home models/m" in said, workflow.plan().stale, len(hub.jobs)) == (True, [], 1)


def test_nothing_is_sent_to_a_public_repo(workspace, unstarted, capsys):
    unstarted.commit(REPO, {}, private=False)
    workspace.write()
    assert (main(["submit"]), "is public" in capsys.readouterr().err) == (1, True)
    assert not unstarted.files(REPO)
    assert not unstarted.jobs


def test_a_public_bucket_and_a_token_that_only_reads_stop_it_before_anything_is_sent(
    workspace, unstarted, monkeypatch, capsys
):
    workspace.write(models={"m": model()})
    unstarted.buckets[BUCKET] = {"private": False, "files": {}}
    assert (main(["submit"]), "the bucket me/snaketune-ws is public" in capsys.readouterr().err) == (1, True)
    monkeypatch.setenv("HF_TOKEN", READ_TOKEN)
    unstarted.requests.clear()
    assert (main(["submit"]), "may not write (403)" in capsys.readouterr().err) == (1, True)
    assert unstarted.requests[-1].endswith("/auth-check/write")
    assert (unstarted.messages, unstarted.jobs) == ([], [])


def test_secrets_and_packages_reach_a_job_though_the_last_one_is_forgotten(workspace, unstarted, monkeypatch, capsys):
    workspace.write(models={"m": model()})
    write_json(submission.LAST_JOB, {"id": "77", "namespace": "me", "repo": BUCKET, "url": "gone"})
    monkeypatch.setenv("JUDGE_KEY", "hush")
    monkeypatch.setenv("HF_TOKEN", NARROW_TOKEN)
    more = ["--secret", "JUDGE_KEY", "--secret", "OTHER=a=b", "--with", "pytest", "--with", "PSUTIL<99"]
    assert main(["submit", "--detach", *more]) == 0
    assert "Checkpoints go to the repo" in capsys.readouterr().err
    spec = unstarted.jobs[0]["spec"]
    assert spec.pop("secrets") == {"HF_TOKEN": NARROW_TOKEN, "JUDGE_KEY": "hush", "OTHER": "a=b"}
    assert ("hush" in json.dumps(spec), spec["environment"]["SNAKETUNE_BUCKET"]) == (False, "")
    asked = [each for each in spec["asked"][4:] if each.lower().startswith(("psutil", "pytest"))]
    assert asked == ["PSUTIL<99", f"pytest=={pytest.__version__}"]
    write_json(submission.LAST_JOB, {"id": "77", "namespace": "me", "repo": BUCKET, "url": "gone"})
    assert (main(["submit", "--fetch"]), "ended as DELETED" in capsys.readouterr().err) == (1, True)


@pytest.mark.parametrize(
    "given", ["hf_pasted_by_mistake", "NOT_EXPORTED_HERE", "SNAKETUNE_REPO=hf_pasted", "=hf_pasted"]
)
@pytest.mark.unit
def test_a_wrong_secret_is_refused_without_showing_it(given):
    with pytest.raises(UserError, match="^--secret") as caught:
        extras.secrets([given])
    assert "hf_pasted" not in str(caught.value)


@pytest.mark.parametrize("given", ["--index-url=x", "./mine", "mine.whl", "a b", ""])
@pytest.mark.unit
def test_what_is_no_package_is_refused(given):
    with pytest.raises(UserError, match="^--with"):
        extras.packages([given])


def test_tracking_is_private_and_what_would_be_lost_or_seen_is_named(workspace, local_hub):
    local_hub.commit("spaces/me/open", {}, private=False)
    trackers = {
        "new": {"report_to": "trackio", "trackio_space_id": "new"},
        "open": {"report_to": "trackio", "trackio_space_id": "open"},
        "keyed": {"report_to": ["wandb", "comet_ml"]},
    }
    workspace.write(models={name: model(train) for name, train in trackers.items()})
    plan = workflow.plan()
    public, lost = tracking.notices(plan, ["COMET_API_KEY"], "me")
    assert ("open exists and is public" in public, "--secret WANDB_API_KEY" in lost) == (True, True)
    given = settings.training_args(ResolvedModel.from_config(plan.config, "new"), Path("work"), 1, use_cpu=True)
    assert (given.hub_private_repo, given.trackio_static_space_id) == (True, False)


@pytest.mark.slow
def test_trackios_runs_come_home_and_a_secret_reaches_the_users_code(workspace, hub):
    Path("mine.py").write_text(
        "import os\ndef key(reference, **_):\n    return [len(os.environ['KEY']) for _ in reference]\n"
    )
    evals = {"e": {"data": "chat", "metrics": ["mine.py:key"], "max_new_tokens": 1}}
    workspace.write(models={"m": model({"report_to": "trackio"})}, evals=evals)
    assert "trackio show" in workspace.run("snaketune", "submit", "--secret", "KEY=12345", **hub.variables())
    assert workspace.read("evals/e/m/metrics.json")["mine.py:key"]["value"] == 5
    (database,) = tracking.TRACKIO.rglob("*.db")
    with closing(sqlite3.connect(database)) as connection:
        logs = [json.loads(row) for (row,) in connection.execute("SELECT metrics FROM metrics")]
    assert sum("train/loss" in log for log in logs) == 4
    assert list(hub.repos) == [REPO]
