"""The environment's side of episodes: tools, failures, TRL's classes and the SQL agent."""

from pathlib import Path

import pytest
import tiny
from scripted import answers, call, play, scores
from transformers.utils import get_json_schema

from snaketune.data.rows import read_rows
from snaketune.data.tools import functions
from snaketune.errors import UserError
from snaketune.samples import shop

TOOLS = '''
from typing import Literal

def add(a: int, b: int = 1, how: Literal["up", "down"] = "up", note: str | None = None) -> int:
    """Adds.

    Args:
        a: The first.
        b: The second.
        how: Which way.
        note: Anything.

    Returns:
        The sum.
    """
    return a + b

async def share(parts: int):
    return {"each": 12 / parts}
'''
STEPS = """
import os, re, time
from pathlib import Path

class Steps:
    def reset(self, seed):
        schema = {"name": "go", "parameters": {"properties": {"n": {"type": "int"}}, "required": ["n"]}}
        return {"prompt": str(seed), "seed": seed, "said": [], "tools": [schema]}

    def step(self, episode, message):
        episode["said"].append(message["content"])
        episode["messages"].append(message)
        episode["open"] = open(__file__)
        BODY
        return "more"

    def score(self, episode, reply):
        return len(episode["said"]) + len(episode["messages"]) / 100
"""
OF_TRL = '''
import random

class Counter:
    def reset(self, start=0, **others):
        self.count, self.goal = start, random.randrange(1000)
        return f" Reach {self.goal}."

    def step(self, by: int) -> int:
        """Counts.

        Args:
            by: How far.
        """
        self.count += by
        return self.count

    def _hidden(self): ...

    async def get_reward(self):
        return -abs(self.count - self.goal)

def moved(environments, completions, start, **_):
    return [each.count - first + len(said) / 100 for each, said, first in zip(environments, completions, start)]
'''
WITH_OPTION = """
def sized(size):
    (made := Counter()).score = size
    return made

def asked(question, **_):
    return question
"""
ON_SELF = """
import os

class Gym:
    def reset(self, seed):
        self.goal, self.tries = seed, 0
        return {"prompt": "Go."}

    def step(self, episode, message):
        self.tries += 1
        return os.fsdecode(b"caf\\xe9") if self.tries < self.goal else None

    def score(self, episode, reply):
        return self.tries
"""


def steps(body="pass", episodes=4):
    Path("steps.py").write_text(STEPS.replace("BODY", body))
    return {"environment": "steps.py:Steps", "episodes": {"train": episodes, "test": 0, "seed": 0}}


def test_a_schema_is_that_of_transformers_and_needs_no_docstring(workspace):
    Path("tools.py").write_text(TOOLS + "def bare(x): ...")
    add, share, bare = functions.load(f"tools.py:{name}" for name in ("add", "share", "bare"))
    assert add.__globals__ is share.__globals__
    assert functions.schema(add) == get_json_schema(add)
    assert functions.schema(share)["function"]["parameters"]["required"] == ["parts"]
    with pytest.raises(UserError, match="the tool bare has no schema: Argument x is missing a type hint"):
        functions.schema(bare)


def test_functions_are_run_and_what_is_wrong_goes_back_to_the_model(workspace, capsys):
    Path("tools.py").write_text(TOOLS)
    tiny.write_rows(Path("chat.jsonl"), [{"prompt": "Sum", "completion": "5"}])
    dataset = {"source": "chat.jsonl", "split": {"test": 0}, "tools": ["tools.py:add", "tools.py:share"]}
    told = {
        "5": call("add", a=2, b=3, note=None),
        '{"each": 4.0}': call("share", parts=3),
        "Error: division by zero": call("share", parts=0),
        "Error: there is no tool 'ad'. Did you mean 'add'?": call("ad"),
        "Error: add: 'a' is a required property": call("add"),
        "Error: add.a: 'two' is not of type 'integer'": call("add", a="two"),
        "Error: add has no argument 'notes'. Did you mean 'note'?": call("add", a=1, notes=""),
        "Error: that tool call is malformed. Write it again.": '<tool_call>{"name": "add", </tool_call>',
    }
    (rollout,) = play(workspace, dataset, [*told.values(), "5"])
    assert (answers(rollout), rollout.ended) == (list(told), "finished")
    assert [kind for kind, _ in rollout.noted] == ["tool_errors"] + ["malformed_calls"] * 5
    assert "chat.jsonl:1: the tool share raised ZeroDivisionError at tools.py:19" in capsys.readouterr().err
    Path("tools.py").write_text(TOOLS.replace("a + b", "a - b"))
    assert "datasets/chat" in workspace.build()


def test_each_rollout_has_its_own_episode_and_a_step_sees_no_malformed_call(workspace):
    rollouts = play(workspace, steps(), ["a", call("go"), call("go", n=1)], samples=3, max_turns=3, episodes_at_once=5)
    assert answers(rollouts[0]) == ["more", "Error: go: 'n' is a required property", "more"]
    assert {each.ended for each in rollouts} == {"max_turns"}
    assert scores(rollouts) == [2.07] * 12


def test_no_episode_waits_for_a_slow_one(workspace):
    """The first step of episode 0 lasts until episode 3 has made its last."""
    body = """while episode["seed"] == 0 and not Path("through").exists(): time.sleep(0.01)
        if episode["seed"] == 3 and len(episode["said"]) == 4: Path("through").touch()"""
    rollouts = play(workspace, steps(body), ["a"] * 4, max_turns=4, episodes_at_once=2)
    assert [(each.ended, len(each.turns)) for each in rollouts] == [("max_turns", 4)] * 4


@pytest.mark.parametrize(
    ("fault", "ended", "words"),
    [
        ("re.fullmatch('(a+)+', 'a' * 99 + 'b')", "step_timed_out", "took longer than the `step_timeout` of 0.3 s"),
        ("os._exit(1)", "step_raised", "ended its process"),
        ("return 7", "step_raised", "returned 7"),
    ],
)
def test_a_step_that_fails_is_named_and_too_many_stop_the_stage(workspace, capsys, fault, ended, words):
    rollouts = play(workspace, steps(f"if episode['seed'] == 2: {fault}"), ["a"] * 2, max_turns=2, step_timeout=0.3)
    assert [each.ended for each in rollouts] == ["max_turns", "max_turns", ended, "max_turns"]
    assert f"seed 2: steps.py:Steps, at turn 1: {words}" in capsys.readouterr().err
    with pytest.raises(UserError, match=f"evals.e: the environment failed in 3 of 8 episodes.*{words}"):
        play(workspace, steps(f"if episode['seed'] % 2: {fault}", 8), ["a"] * 2, max_turns=2, step_timeout=0.3)


def test_an_answer_past_the_limit_ends_its_episode_and_is_not_kept(workspace, capsys):
    rollouts = play(workspace, steps("return 'x' * (10 if episode['seed'] else 1_500_000)", 2), ["a"] * 4, max_turns=4)
    assert [(each.ended, len(each.turns)) for each in rollouts] == [("too_long", 3), ("max_turns", 4)]
    assert (len(answers(rollouts[0])), scores(rollouts)) == (2, [3.06, 4.09])
    assert "seed 0: an answer of 1,500,000 characters takes the transcript past 4,000,000" in capsys.readouterr().err


def test_a_class_written_for_trl_plays_unchanged(workspace):
    Path("counter.py").write_text(OF_TRL)
    tiny.write_rows(Path("chat.jsonl"), [{"prompt": "Count.", "start": start} for start in (3, 4)])
    dataset = {"source": "chat.jsonl", "environment": "counter.py:Counter", "split": {"test": 0}, "system": "Be brief."}
    rollouts = play(workspace, dataset, [call("step", by=2), call("step", by=5), "done"], samples=2)
    assert [tool["function"]["name"] for tool in rollouts[0].row["tools"]] == ["step"]
    assert list(map(answers, rollouts)) == [["5", "10"]] * 2 + [["6", "11"]] * 2
    assert [each.opening for each in rollouts] == [each.row["prompt"] for each in rollouts]
    goals = [int(each.row["prompt"][1]["content"].removeprefix("Count. Reach ")[:-1]) for each in rollouts]
    assert scores(rollouts) == [-abs(count - goal) for count, goal in zip((10, 10, 11, 11), goals, strict=True)]
    assert scores(rollouts, "counter.py:moved") == [7.05] * 4


def test_the_sql_agent_can_only_read_and_is_paid_only_for_a_query_about_the_question(workspace):
    shop.write()
    gold, file = "SELECT count(*) FROM customers", shop.FOLDER / "database/shop/shop.sqlite"
    before = file.read_bytes()
    Path("q.csv").write_text(f"DB_ID;Question;Query\nshop;How many customers?;{gold}\n")
    options = {"databases": str(shop.FOLDER / "database")}
    dataset = {"source": "q.csv", "environment": "sql_agent", "options": options, "split": {"test": 0}}
    tries = [
        call("run", sql=sql) for sql in ("DROP TABLE customers", "SELECT x FROM customers", "SELECT * FROM customers")
    ]
    (rollout,) = play(workspace, dataset, [call("tables"), call("columns", tables=["Customers"]), *tries, gold])
    tables, columns, dropped, wrong, many = answers(rollout)
    assert "customers" in tables and columns.startswith("customers(")
    assert (dropped, wrong, many.count("\n")) == ("Error: not authorized", "Error: no such column: x", 3)
    assert file.read_bytes() == before
    assert [m["content"] for m in rollout.row["messages"]][3:6:2] == [tables, columns]
    others = [play(workspace, dataset, [sql])[0] for sql in ("SELECT * FROM customers", "SELECT 1", "")]
    assert scores([rollout, *others]) == [1, 0.5, 0, 0]


def test_an_environment_may_keep_its_episode_on_itself(workspace):
    Path("gym.py").write_text(ON_SELF)
    dataset = {"environment": "gym.py:Gym", "episodes": {"train": 5, "test": 0, "seed": 1}}
    rollouts = play(workspace, dataset, ["a"] * 9, episodes_at_once=2)
    assert (scores(rollouts), answers(rollouts[1])) == ([1, 2, 3, 4, 5], ["caf?"])


def test_a_sources_split_and_leaks_do_not_depend_on_the_environments_options(workspace):
    Path("counter.py").write_text(OF_TRL.replace("random.randrange(1000)", "1") + WITH_OPTION)
    tiny.write_rows(Path("chat.jsonl"), [{"prompt": f"Count {n % 2}.", "id": n, "question": n} for n in range(30)])
    held_out = []
    for size in (1, 2):
        dataset = {"source": "chat.jsonl", "environment": "counter.py:sized", "options": {"size": size}}
        rollouts = play(workspace, dataset | {"split": {"test": 0.3}}, ["done"])
        held_out.append([row["id"] for row in read_rows(Path("results/datasets/chat/test.jsonl"))])
    assert held_out[0] == held_out[1]
    assert workspace.read("datasets/chat/summary.json")["leaks"]["exact"] == len(held_out[0]) > 0
    assert scores(rollouts, "counter.py:asked") == [each.row["id"] for each in rollouts]
