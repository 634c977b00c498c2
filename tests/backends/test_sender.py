"""What a job sends, through the real Hub client, to a local server with the Hub's limits."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from hub_server import READ_TOKEN

from snaketune.backends.hf_jobs import machine, sender, tracking
from snaketune.backends.hf_jobs.mirror import Mirror
from snaketune.backends.hf_jobs.sender import Sender
from snaketune.build import stamps, store
from snaketune.build.graph import Stage
from snaketune.build.keys import Identity
from snaketune.system.files import STATE, discard, write_json
from snaketune.training import checkpoints

NAME, REPO, KEY, SIZE = "me/job", "datasets/me/job", Identity().key, 10_000
STAGES = [Stage("models", f"m{number}") for number in range(3)]
WORK = store.work_folder(STAGES[0], KEY)


@pytest.fixture
def mirror(local_hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(machine, "SECONDS_BETWEEN_LOOKS", 0.01)
    monkeypatch.setattr(sender, "LONGEST_BACKOFF", 0)
    STATE.mkdir()
    made = Mirror(NAME, NAME)
    made.create()
    assert made.bucket.create()
    return made


def save(step):
    write_json(checkpoints.draft(WORK, step) / "trainer_state.json", {})
    (checkpoints.draft(WORK, step) / "model.safetensors").write_bytes(weights := os.urandom(SIZE))
    checkpoints.finish(WORK, step, {})
    checkpoints.rotate(WORK, None, None)
    return weights


def finish(stage):
    write_json(stage.result / "training.json", {})
    stamps.write(stage.result, 1, Identity())
    discard(store.WORK / stage.id)


def steps(names):
    return {Path(name).parent.name for name in names if name.startswith("checkpoints/")}


def test_checkpoints_need_room_for_two_and_no_commit(mirror, local_hub):
    local_hub.quota, sending = 2.5 * SIZE, Sender(mirror, STAGES)
    for step in range(1, 5):
        weights = save(step)
        assert sending.send()
    assert (steps(local_hub.buckets[NAME]["files"]), local_hub.messages) == ({"checkpoint-4"}, [])
    assert SIZE < local_hub.used() < 1.1 * SIZE
    discard(WORK)
    mirror.get_checkpoints(STAGES[0], Identity())
    assert (checkpoints.newest(WORK) / "model.safetensors").read_bytes() == weights


def test_in_the_repo_they_fill_the_quota_and_the_last_whole_one_stays(mirror, local_hub, capsys):
    local_hub.quota, sending = 2.5 * SIZE, Sender(Mirror(NAME), STAGES)
    assert [bool(save(step)) and sending.send(last=True) for step in (1, 2, 3)] == [True, True, False]
    assert (steps(local_hub.files(REPO)), local_hub.squashed) == ({"checkpoint-2"}, [REPO])
    assert "Free some of your storage" in capsys.readouterr().err


def test_a_checkpoint_in_the_repo_still_resumes_and_goes_once_the_result_is_there(mirror, local_hub):
    weights = save(7)
    Mirror(NAME).put_checkpoint(STAGES[0], checkpoints.newest(WORK), None)
    discard(WORK)
    mirror.refresh()
    mirror.get_checkpoints(STAGES[0], Identity())
    assert (checkpoints.newest(WORK) / "model.safetensors").read_bytes() == weights
    sending = Sender(mirror, STAGES)
    save(8)
    sending.send()
    finish(STAGES[0])
    assert sending.send(last=True)
    assert (steps([*local_hub.files(REPO), *local_hub.buckets[NAME]["files"]]), local_hub.squashed) == (set(), [REPO])


def test_results_share_commits_and_a_spent_limit_holds_up_no_checkpoint(mirror, local_hub):
    sending = Sender(mirror, STAGES)
    finish(STAGES[1])
    sending.send()
    finish(STAGES[2])
    assert (sending.send(), len(local_hub.messages)) == (False, 1)
    local_hub.limits["commits"] = (1, 3600)
    for step in (1, 2):
        save(step)
        assert not sending.send(last=True)
    assert steps(local_hub.buckets[NAME]["files"]) == {"checkpoint-2"}
    assert sum("/commit/" in path for path in local_hub.requests) == 2  # the Hub said an hour, so it is not asked again


def test_training_outlives_a_hub_that_is_busy_and_its_result_is_sent_afterwards(mirror, local_hub):
    sending, local_hub.failures = Sender(mirror, STAGES), {"/commit/": [429, 503] * machine.FAILURES_IN_A_ROW}
    finish(STAGES[0])
    assert machine.watch(subprocess.Popen(["sleep", "0.5"]), sending) == 0
    assert "results/models/m0/stamp.json" in local_hub.files(REPO)


def test_a_job_whose_token_may_no_longer_write_is_stopped(mirror, monkeypatch):
    sending, run = Sender(mirror, STAGES), subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE)
    finish(STAGES[0])
    monkeypatch.setenv("HF_TOKEN", READ_TOKEN)
    with run, pytest.raises(SystemExit, match="the Hub refuses"):
        machine.watch(run, sending)
    assert run.returncode == -9


def test_a_trackers_open_database_is_sent_while_the_job_runs(mirror, local_hub, monkeypatch):
    monkeypatch.setattr(sender, "SECONDS_BETWEEN_LOGS", 0)
    sending = Sender(mirror, STAGES)
    tracking.TRACKIO.mkdir(parents=True)
    with closing(sqlite3.connect(tracking.TRACKIO / "runs.db")) as live:
        live.executescript("PRAGMA journal_mode=WAL; CREATE TABLE steps (loss); INSERT INTO steps VALUES (2.5)")
        assert sending.send()
    assert [name for name in local_hub.files(REPO) if "logs" in name] == ["logs/trackio/runs.db"]
    Path("sent.db").write_bytes(local_hub.files(REPO)["logs/trackio/runs.db"])
    with closing(sqlite3.connect("sent.db")) as sent:
        assert sent.execute("SELECT * FROM steps").fetchall() == [(2.5,)]
