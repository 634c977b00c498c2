import gc
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from chat_server import KEY, ChatServer
from hub_server import Hub
from huggingface_hub import constants, hf_api
from workspaces import Workspace

from snaketune.compute import fast_paths
from snaketune.system import signals
from snaketune.training.loop import TrainLoop

torch.set_num_threads(1)
gc.freeze()  # each run of training collects garbage, which need not look through the libraries again

LONG = ("test_slurm", "test_several_nodes", "test_simulated_gpus", "test_interruptions", "test_submit")


def pytest_collection_modifyitems(items):
    """Files with long tests go first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: (*LONG, item.path.stem).index(item.path.stem))


@pytest.fixture(autouse=True)
def no_path_is_proved_yet():
    fast_paths.forget()


@pytest.fixture(autouse=True)
def gpus_that_a_command_hides_are_shown_again():
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    (tmp_path / "ws").mkdir()
    monkeypatch.chdir(tmp_path / "ws")
    return Workspace(tmp_path / "ws").fill()


@pytest.fixture
def tracked(workspace):
    Path(".gitignore").write_text("/results/\n/logs/\n/.snaketune/\n/.snakemake/\n")
    workspace.run("sh", "-c", "git init -q && dvc init -q")
    return workspace


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "hub") as server:
        yield server


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("TEST_KEY", KEY)
    with ChatServer() as started:
        yield started


@pytest.fixture
def public_data():
    folder = Path(os.environ.get("SNAKETUNE_TEST_DATA") or Path(__file__).parents[2] / "shared" / "data")
    if not folder.is_dir():
        pytest.skip("the public data is absent; set SNAKETUNE_TEST_DATA to its folder")
    return folder


@pytest.fixture
def simulator():
    folder = Path(os.environ.get("SIMULATED_CARD") or Path(__file__).parents[2] / "shared" / "tools")
    if not (folder / "simulated_card").is_dir():
        pytest.skip("the simulated GPU is absent; set SIMULATED_CARD to the folder that holds `simulated_card`")
    return folder.resolve()


@pytest.fixture
def cluster(monkeypatch, request):
    """The words that run a command inside the cluster. Its parameter is the number of nodes."""
    sandbox = Path(os.environ.get("SLURM_SANDBOX") or Path(__file__).parents[2] / "shared" / "slurm-sandbox")
    if not (sandbox.exists() and shutil.which("slurmctld") and os.geteuid() == 0):
        pytest.skip("needs root, slurm-wlm, munge, iproute2, and SLURM_SANDBOX set to the script that starts them")
    folder = tempfile.mkdtemp()
    monkeypatch.setenv("SLURM_DIR", folder)
    monkeypatch.setenv("NODES", str(getattr(request, "param", 1)))
    try:
        subprocess.run(["bash", sandbox, "start"], check=True)
        yield "bash", str(sandbox), "exec"
    finally:
        subprocess.run(["bash", sandbox, "stop"], check=True)
        shutil.rmtree(folder)


@pytest.fixture
def local_hub(hub, monkeypatch):
    """The Hub client of this very process talks to the local server."""
    for name, value in hub.variables().items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    monkeypatch.setattr(hf_api.api, "endpoint", hub.url)  # behind the client's plain functions, such as `whoami`
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", hub.url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", hub.variables()["HF_HUB_CACHE"])
    return hub


@pytest.fixture
def at_step(monkeypatch):
    """Calls a function once with the `TrainLoop`, as the given step begins."""

    def arrange(step, action):
        pending, own = [action], TrainLoop.train_step

        def train_step(loop):
            if loop.state.global_step + 1 == step and pending:
                pending.pop()(loop)
            return own(loop)

        monkeypatch.setattr(TrainLoop, "train_step", train_step)

    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)}
    signals.listen()
    yield arrange
    signals.answered("stop", Path())
    for number, handler in handlers.items():
        signal.signal(number, handler)
