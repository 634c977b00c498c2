from pathlib import Path

import pytest
from workspaces import model

from snaketune.data.rows import read_rows
from snaketune.errors import UserError

GAME = """
class Game:
    def __init__(self, word):
        self.word = word

    def reset(self, seed):
        return {"prompt": f"{self.word} {seed}", "secret": seed % 3}

    def score(self, episode, reply):
        return len(reply) + episode["secret"]
"""


def test_a_users_environment_gives_rows_a_reward_and_a_metric(workspace):
    Path("game.py").write_text(GAME)
    episodes = {"environment": "game.py:Game", "options": {"word": "red"}, "episodes": {"train": 8, "test": 4}}
    train = {"num_generations": 4, "max_completion_length": 6}
    workspace.build(
        datasets={"chat": episodes},
        models={"m": model(train, method="grpo", rewards=["environment"])},
        evals={"e": {"data": "chat", "metrics": ["environment"], "max_new_tokens": 4}},
    )
    assert [row["seed"] for row in read_rows(Path("results/datasets/chat/train.jsonl"))] == list(range(42, 50))
    rows = list(read_rows(Path("results/evals/e/m/predictions.jsonl")))
    assert [row["scores"]["environment"] - len(row["reply"].strip()) for row in rows] == [2, 0, 1, 2]
    Path("game.py").write_text(GAME.replace("len(reply)", "-len(reply)"))
    assert "models/m" in workspace.build()


AWKWARD = """
import enum, os, subprocess

from snaketune.terminal import say

class Level(str, enum.Enum):
    EASY = "easy"

class Game:
    def __init__(self):
        say("warning: its tables are old")
        (server := subprocess.Popen(["sleep", "600"])).terminate()
        server.wait(30)

    def reset(self, seed):
        if seed == 3: os._exit(1)
        return {"prompt": str(seed), "level": Level.EASY, "held": Game if seed == 1 else 0}

    def score(self, episode, reply): ...
"""


def test_what_an_environment_says_returns_or_breaks_in_its_own_process_reaches_the_user(workspace, capsys):
    Path("game.py").write_text(AWKWARD)
    dataset = {"environment": "game.py:Game", "episodes": {"train": 3, "test": 0, "seed": 0}, "skip_bad_rows": True}
    workspace.make("datasets/chat", datasets={"chat": dataset})
    assert [row["episode"]["level"] for row in read_rows(Path("results/datasets/chat/train.jsonl"))] == ["easy"] * 2
    (skipped,) = read_rows(Path("results/datasets/chat/skipped.jsonl"))
    assert (skipped["place"], skipped["cause"]) == ("game.py:Game:seed 1", "a value cannot be written as JSON")
    assert "warning: its tables are old" in capsys.readouterr().err
    dataset["episodes"]["train"] = 4
    with pytest.raises(UserError, match="game.py:Game: ended its process"):
        workspace.make("datasets/chat", datasets={"chat": dataset})
