"""Live trackers of a training run."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from workspaces import model


def test_trackers_get_every_step_and_upload_nothing(workspace, hub):
    workspace.write(models={"m": model({"report_to": ["trackio", "tensorboard"]})})
    workspace.snakemake("models", **hub.variables())
    assert set(hub.requests) <= {"/api/whoami-v2"}  # trackio asks for the user's name
    (database,) = (hub.folder / "home").rglob("*.db")
    with closing(sqlite3.connect(database)) as connection:
        logs = [json.loads(row) for (row,) in connection.execute("SELECT metrics FROM metrics ORDER BY step")]
    losses = pytest.approx(workspace.read("models/m/training.json")["loss"], abs=1e-3)
    assert [entry["train/loss"] for entry in logs if "train/loss" in entry] == losses

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    (events,) = Path("logs").rglob("events.*")
    assert [event.value for event in EventAccumulator(str(events)).Reload().Scalars("train/loss")] == losses
