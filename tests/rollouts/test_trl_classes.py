"""Environments as TRL's manual and examples write them, and what becomes of one that ignores its seed."""

from pathlib import Path

import pytest
import tiny
from scripted import call, play, scores

from snaketune.data.rows import read_rows
from snaketune.errors import UserError
from snaketune.rollouts import episode_stats

PATTERNS = """
import random, threading
from dataclasses import dataclass
from functools import cached_property

@dataclass
class Seen:
    pushes: list

class Base:
    bonus = 100

    def push(self, by: int) -> str:
        self.seen.pushes.append(by)
        return "pushed"

class Pusher(Base):
    def __init__(self):
        self.client = threading.Lock()

    def reset(self, **row):
        self.seen = Seen([])

    @property
    def score(self):
        return sum(self.seen.pushes) / len(self.seen.pushes)

    @cached_property
    def verified(self):
        return 10 * (not self.client.locked()) * len(self.seen.pushes)

    @property
    def broken(self):
        return {}["missing"]

    @staticmethod
    def no_tool(text): ...

    def _last(self):
        return self.seen.pushes[-1]

class Dealer(Pusher):
    def reset(self, **row):
        self.seen, self.card = Seen([]), random.randrange(10**9)

def everything(environments, **_):
    return [e.score + e.verified + e.bonus + 1000 * e._last() * isinstance(e, Base) for e in environments]

def broken(environments, **_):
    return [getattr(each, "broken", 0) for each in environments]
"""
SEEDING = """
import os, random

class Game:
    def __init__(self):
        self.resets = 0

    def reset(self, **row):
        self.resets += 1
        BODY

    def guess(self, number: int) -> str:
        return "no"
"""


def from_rows(environment, rows, **others):
    Path("patterns.py").write_text(PATTERNS)
    tiny.write_rows(Path("chat.jsonl"), rows)
    return {"source": "chat.jsonl", "environment": f"patterns.py:{environment}"} | others


def test_a_reward_reads_properties_records_and_the_class_of_its_environment(workspace):
    dataset = from_rows("Pusher", [{"prompt": "Push."}], split={"test": 0})
    rollouts = play(workspace, dataset, [call("push", by=1), call("push", by=3), "done"])
    assert [tool["function"]["name"] for tool in rollouts[0].row["tools"]] == ["push"]
    assert scores(rollouts, "patterns.py:everything") == [2 + 20 + 100 + 3000]
    with pytest.raises(UserError, match="the environment's `broken` raised KeyError: 'missing'"):
        scores(rollouts, "patterns.py:broken")


def episodes_of(workspace, dataset):
    workspace.make("datasets/chat", datasets={"chat": dataset})
    return [list(read_rows(Path(f"results/datasets/chat/{side}.jsonl"))) for side in ("train", "test")]


def test_rows_that_repeat_a_prompt_are_as_many_episodes(workspace):
    repeated = [{"prompt": [{"role": "user", "content": "Push."}], "env": env} for env in "ab" for _ in range(32)]
    train, test = episodes_of(workspace, from_rows("Pusher", repeated))
    assert len({row["seed"] for row in train + test}) == 64 > len(train) > len(test) > 0


@pytest.mark.parametrize(("environment", "episodes"), [("Pusher", 30), ("Dealer", 60)])
def test_a_repeat_among_many_questions_is_a_duplicate_unless_it_is_another_game(workspace, environment, episodes):
    rows = [{"prompt": f"Push {n}.", "question": n % 10} for n in range(30)] * 2
    train, test = episodes_of(workspace, from_rows(environment, rows, split={"group_by": "question", "test": 0.4}))
    assert len(train + test) == episodes
    assert {row["source_question"] for row in train}.isdisjoint(row["source_question"] for row in test)


def seeded_by(body):
    Path("game.py").write_text(SEEDING.replace("BODY", body))
    return {"environment": "game.py:Game", "episodes": {"train": 3, "test": 9, "seed": 0}}


@pytest.mark.parametrize(
    ("body", "labels", "words"),
    [
        ("self.secret = random.random(); return 'Guess.'", [], "12 rows read"),
        ("self.secret = os.urandom(8); return 'Guess.'", ["unseeded"], "seed 0 differ in `self.secret`: "),
        ("return 'Guess.'", ["alike"], "12 seeds gave the same opening and state: "),
    ],
)
def test_an_environment_that_ignores_its_seed_is_labelled(workspace, capsys, body, labels, words):
    tally = episode_stats.tally(play(workspace, seeded_by(body), ["a"]))
    said = capsys.readouterr().err
    assert tally["noted"] == dict.fromkeys(labels, 3)
    assert words in said and ("warning: game.py" in said) == bool(labels) == bool(episode_stats.cautions(tally))


def test_an_environment_whose_instances_all_begin_alike_is_refused(workspace):
    with pytest.raises(UserError, match="goes by earlier resets and not by the seed"):
        episodes_of(workspace, seeded_by("return f'Question {self.resets}.'"))


@pytest.mark.slow
def test_a_score_on_other_games_than_the_rows_hold_is_labelled(workspace, server, monkeypatch):
    dataset = seeded_by("return f'{os.environ[\"DAY\"]} {random.random()}'\n\n    def get_reward(self): return 1")
    monkeypatch.setenv("DAY", "Monday")
    episodes_of(workspace, dataset)
    monkeypatch.setenv("DAY", "Tuesday")
    workspace.build(models={"api": server.model()}, evals={"e": {"data": "chat", "metrics": "environment", "limit": 2}})
    summary = workspace.read("evals/e/api/summary.json")
    assert summary["episodes"]["noted"] == {"unseeded": 2}
    assert any("play different games" in warning for warning in summary["warnings"])
