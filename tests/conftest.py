import os
from pathlib import Path

import pytest
import torch
from hub_server import Hub
from workspaces import Workspace

torch.set_num_threads(1)


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    (tmp_path / "ws").mkdir()
    monkeypatch.chdir(tmp_path / "ws")
    return Workspace(tmp_path / "ws").fill()


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "hub") as server:
        yield server


@pytest.fixture
def public_data():
    folder = Path(os.environ.get("SNAKETUNE_TEST_DATA") or Path(__file__).parents[2] / "shared" / "data")
    if not folder.is_dir():
        pytest.skip("the public data is absent; set SNAKETUNE_TEST_DATA to its folder")
    return folder
