"""The real Hub client, against a local server that runs the job's own command."""

import io
import json
import shutil
import tarfile
from pathlib import Path

from hub_server import TOKEN
from workspaces import model, wait_for

REPO = "datasets/me/snaketune-ws"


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
    wait_for(lambda: job["process"].poll() is not None or any("checkpoint-" in name for name in hub.files(REPO)))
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
    assert not any(name.startswith("checkpoints/") for name in hub.files(REPO))
    with tarfile.open(fileobj=io.BytesIO(hub.files(REPO)["workspace.tar.gz"])) as bundle:
        assert "private-notes.txt" not in bundle.getnames()


def test_nothing_is_sent_to_a_public_repo(workspace, hub):
    hub.commit(REPO, {}, private=False)
    assert "is public" in workspace.write().run("snaketune", "submit", fails=True, **hub.variables())
    assert not hub.files(REPO)
    assert not hub.jobs
