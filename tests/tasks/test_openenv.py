"""Against real OpenEnv servers on localhost."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from scripted import answers, call, play, scores
from workspaces import model, wait_for

from snaketune.errors import UserError


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        return taken.getsockname()[1]


def listens(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


def episodes(url, **options):
    return {"environment": "openenv", "options": {"url": url} | options, "episodes": {"train": 6, "test": 3, "seed": 0}}


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    """`OPENENV_VENV` names an environment that already has the package."""
    home = Path(os.environ.get("OPENENV_VENV") or tmp_path_factory.mktemp("openenv"))
    if not (home / "bin").exists():
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        subprocess.run([home / "bin/pip", "install", "-q", "--no-compile", "openenv==0.10.0"], check=True)
    with ExitStack() as stack:

        def start(kind, sessions):
            port, script = free_port(), Path(__file__).parents[1] / "support/openenv_server.py"
            process = stack.enter_context(
                subprocess.Popen([home / "bin/python", script, kind, str(port), str(sessions)])
            )
            stack.callback(process.kill)
            wait_for(lambda: process.poll() is not None or listens(port))
            return f"http://127.0.0.1:{port}"

        yield start


def test_a_server_that_is_not_there_is_named(workspace):
    with pytest.raises(UserError, match="no OpenEnv server answers .*Start it"):
        play(workspace, episodes(f"http://127.0.0.1:{free_port()}"), [])


@pytest.mark.slow
def test_a_model_trains_on_a_server_that_has_fewer_sessions_than_a_step_has_episodes(workspace, serve, monkeypatch):
    monkeypatch.setenv("GAME", serve("text", 3))
    rollouts = play(workspace, episodes("$GAME"), ["ab"] * 9, samples=2)
    assert list(map(answers, rollouts[:6:2])) == [["at 1"], ["at 1", "at 2"], ["at 1", "at 2", "at 3"]]
    assert scores(rollouts) == pytest.approx([2.02, 2.02, 3.04, 3.04, 4.06, 4.06] * 2)
    with pytest.raises(UserError, match="failed in its step: it broke"):
        play(workspace, episodes("$GAME"), ["break"])
    spec = model({"num_generations": 4, "max_completion_length": 5}, method="grpo", rewards="environment")
    workspace.write(models={"m": spec}, evals={"e": {"data": "chat", "metrics": "environment", "max_new_tokens": 4}})
    workspace.snakemake()
    assert workspace.read("models/m/training.json")["episodes"]["ended"] == {"finished": 32}
    assert workspace.read("evals/e/m/summary.json")["episodes"]["turns"] == {"2": 1, "3": 1, "4": 1}


@pytest.mark.slow
def test_a_server_that_ignores_its_seed_is_labelled_or_refused(workspace, serve, capsys):
    rollouts = play(workspace, episodes(serve("secretive", 1)), ["a"], max_turns=1)
    assert "two resets with seed 0 differ in the state's `secret`" in capsys.readouterr().err
    assert [each.noted for each in rollouts] == [[("unseeded", "")]] * 6
    with pytest.raises(UserError, match="9 seeds gave one and the same question.*`options.reset`"):
        play(workspace, episodes(quiz := serve("quiz", 8)), ["a"])
    rollouts = play(workspace, episodes(quiz, reset={"dataset_name": "sums"}), ["a"])
    assert [each.noted for each in rollouts] == [[]] * 6


@pytest.mark.slow
def test_an_action_with_fields_is_a_tool(workspace, serve):
    replies = [call("act", way="left", by=1), call("act", way="up", by=2), call("act", way="up", by=9)]
    rollouts = play(workspace, episodes(serve("typed", 1), reset={"start": -1}), replies)
    assert answers(rollouts[0]) == ["Error: act.way: 'left' is not one of ['up', 'down']", "at 1"]
    assert scores(rollouts) == [2, 3, 4] * 2


@pytest.mark.slow
def test_the_tools_of_an_mcp_server_are_the_models(workspace, serve):
    dataset = episodes(serve("mcp", 8), instruction="Double 21.")
    rollouts = play(workspace, dataset, [call("double", number=21), "42"])
    assert [(answers(each), each.ended) for each in rollouts] == [(["42"], "finished")] * 6
