"""An episode's result depends neither on the machine nor on the other episodes, and no process outlives its stage."""

import errno
import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from scripted import play, scores
from workspaces import wait_for

from snaketune.errors import UserError
from snaketune.inference.client import ChatSession
from snaketune.system import workers

GAME = """
import fcntl, os, subprocess, time
from pathlib import Path

played = []

def work(seconds):
    until = time.process_time() + seconds
    while time.process_time() < until: pass

def first_time(name):
    return not Path(name).exists() and not Path(name).touch()

class Game:
    def reset(self, seed):
        return {"prompt": str(seed), "seed": seed}

    def step(self, episode, message):
        seed = episode["seed"]
        BODY
        return "more"

    def score(self, episode, reply):
        return 1 + len(played)
"""


def game(body, episodes):
    Path("game.py").write_text(GAME.replace("BODY", body))
    return {"environment": "game.py:Game", "episodes": {"train": episodes, "test": 0, "seed": 0}}


def ends(rollouts):
    return [each.ended for each in rollouts]


@contextmanager
def one_busy_core():
    """This process, and all that it starts, share one core with a busy loop."""
    cores = os.sched_getaffinity(0)
    with ExitStack() as stack:
        os.sched_setaffinity(0, {min(cores)})
        stack.callback(os.sched_setaffinity, 0, cores)
        stack.callback(stack.enter_context(subprocess.Popen(["sh", "-c", "while :; do :; done"])).kill)
        yield


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells who waits for a core")
def test_waiting_for_a_core_is_not_counted_against_a_step(workspace, capsys):
    """Together the steps need three times the limit, and each alone a quarter of it."""
    dataset = game("work(0.1 if seed else 9)", 13)
    with one_busy_core():
        rollouts = play(workspace, dataset, ["a", "b"], max_turns=1, step_timeout=0.4, episodes_at_once=64)
    assert ends(rollouts) == ["step_timed_out"] + ["max_turns"] * 12
    said = capsys.readouterr().err
    assert "seed 0: game.py:Game, at turn 1: took longer than the `step_timeout` of 0.4 s\n" in said
    assert "played again" not in said


def test_a_step_that_queued_behind_other_episodes_is_played_again_alone(workspace, capsys):
    body = "with open('server', 'w') as server: fcntl.flock(server, fcntl.LOCK_EX), time.sleep(0.3)"
    assert ends(play(workspace, game(body, 4), ["a"], max_turns=1, step_timeout=0.6)) == ["max_turns"] * 4
    assert "It is played again, alone" in capsys.readouterr().err


@pytest.mark.slow
def test_a_step_has_its_limit_while_the_model_is_busy(workspace):
    body = "time.sleep(60 if seed else 0)"
    rollouts = play(workspace, game(body, 6), ["a"], max_turns=1, step_timeout=0.1, max_failed_episodes=1)
    assert ends(rollouts) == ["max_turns"] + ["step_timed_out"] * 5

    def slow_model(messages):
        """It answers episode 1 only once the first step of episode 0 is over, one way or the other."""
        if len(messages) > 1 and messages[0]["content"] == "1":
            pid = int(wait_for(lambda: Path("pid").exists() and Path("pid").read_text()))
            wait_for(lambda: Path("over").exists() or not psutil.pid_exists(pid))
        return "a"

    body = (
        "if not seed and len(episode['messages']) == 2: "
        "Path('pid').write_text(str(os.getpid())), work(1), Path('over').touch()"
    )
    assert ends(play(workspace, game(body, 2), slow_model, max_turns=2, step_timeout=0.5)) == [
        "step_timed_out",
        "max_turns",
    ]


def test_no_episode_sees_what_another_left_and_the_stage_stops_by_the_whole_count(workspace):
    body = "played.append(1 / (seed > 2))"
    for at_once in (1, 64):
        rollouts = play(workspace, game(body, 30), ["a"], max_turns=1, episodes_at_once=at_once)
        assert ends(rollouts)[:4] == ["step_raised"] * 3 + ["max_turns"]
        assert [each.environment_score for each in rollouts[3:]] == [2] * 27


def test_batches_do_not_depend_on_which_step_ends_first(workspace, monkeypatch):
    monkeypatch.setattr(ChatSession, "is_batched", True)
    monkeypatch.setattr("snaketune.rollouts.player.PATIENCE", 0.01)
    orders = []
    for slow in (0, 2):
        asked = []
        dataset = game(f"time.sleep(0.2 * (seed == {slow}))", 4)
        play(workspace, dataset, lambda messages, asked=asked: asked.append(messages[0]["content"]) or "a", max_turns=2)
        orders.append("".join(asked))
    assert orders == ["01230123"] * 2


@pytest.mark.parametrize("victim", ["os.getpid()", "os.getppid()"], ids=["worker", "parent"])
def test_a_killed_process_is_tried_again_and_is_never_a_score(workspace, capsys, victim):
    body = f"if seed == 1 and first_time('killed'): os.kill({victim}, 9), time.sleep(60)"
    assert scores(play(workspace, game(body, 3), ["a"], max_turns=1)) == [1, 1, 1]
    assert "its process was killed, often for lack of memory. It is played again" in capsys.readouterr().err


@pytest.mark.slow
def test_an_episode_that_is_always_killed_has_no_score(workspace, server):
    dataset = game("if seed == 2: os.kill(os.getpid(), 9)", 1) | {"episodes": {"train": 1, "test": 24, "seed": 0}}
    scored = {"data": "chat", "metrics": "environment", "max_turns": 1}
    workspace.build(datasets={"chat": dataset}, models={"api": server.model()}, evals={"e": scored})
    found = workspace.read("evals/e/api/metrics.json")["environment"]
    assert (found["value"], found["n"], found["killed"]) == (1, 23, 1)


@pytest.mark.slow
def test_a_process_that_cannot_be_started_is_tried_again(workspace, monkeypatch):
    pipe, refusals = workers.Pipe, [True, False, False, True]

    def scarce():
        if refusals and refusals.pop(0):
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        return pipe()

    workspace.make("datasets/chat", datasets={"chat": game("pass", 3)})
    monkeypatch.setattr(workers, "Pipe", scarce)
    monkeypatch.setattr("snaketune.rollouts.player.PATIENCE", 0.01)
    assert ends(play(workspace, game("pass", 3), ["a"], max_turns=1)) == ["max_turns"] * 3
    refusals[:] = [True] * 3
    with pytest.raises(UserError, match="no process could be started for an episode, in 3 tries: Too many open files"):
        play(workspace, game("pass", 3), ["a"])


HANGS = """
import os, re, subprocess
from pathlib import Path

def hang(**_):
    child = subprocess.Popen(["sleep", "600"], start_new_session=True)
    daemon = subprocess.check_output("setsid sleep 600 >/dev/null 2>&1 & echo $!", shell=True, text=True)
    Path("pids").write_text(f"{os.getpid()} {os.getppid()} {child.pid} {daemon}")
    re.fullmatch("(a+)+", "a" * 99 + "b")  # it holds the interpreter's lock, so no thread of this process can help

class Game:
    score = hang

    def reset(self, seed):
        hang()
"""
STAGES = {
    "episodes": """
from snaketune.rollouts.episode_service import EpisodeService
from snaketune.system.workers import WorkerPool
row = {"environment": {"name": "hangs.py:Game", "options": "{}", "reset": {}}, "episode": {}, "seed": 0}
WorkerPool("game", EpisodeService).start_worker(False).call("begin", row, 0, seconds=600)
""",
    "scorer": """
from snaketune.rollouts.trajectory import Trajectory
from snaketune.scoring.metric import ScoreSpec
from snaketune.scoring.scorer import Scorer
Scorer([ScoreSpec("hangs.py:hang", {}, 600)], {}).score([Trajectory({})])
""",
    "dataset": """
from pathlib import Path
from snaketune.config import Config
from snaketune.build import graph
config = Config.model_validate({"datasets": {"d": {"environment": "hangs.py:Game"}}})
(stage := graph.build(config)["datasets/d"]).kind.job(config, stage, "")(Path())
""",
}


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.skipif(sys.platform != "linux", reason="the keeper needs Linux")
@pytest.mark.parametrize("stage", ["episodes", *(pytest.param(s, marks=pytest.mark.slow) for s in list(STAGES)[1:])])
def test_nothing_outlives_a_stage_that_is_killed(tmp_path, stage):
    (tmp_path / "hangs.py").write_text(HANGS)
    pids = tmp_path / "pids"
    with subprocess.Popen([sys.executable, "-c", STAGES[stage]], cwd=tmp_path, start_new_session=True) as process:
        wait_for(lambda: process.poll() is not None or (pids.exists() and pids.read_text()))
        started = {psutil.Process(int(pid)) for pid in pids.read_text().split() if int(pid) != os.getpid()}
        started |= set(psutil.Process(process.pid).children(recursive=True))
        process.send_signal(signal.SIGKILL)
    try:
        wait_for(lambda: not any(map(is_alive, started)), 30)
    finally:
        for each in filter(is_alive, started):
            each.kill()
