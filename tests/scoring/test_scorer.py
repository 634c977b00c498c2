"""A scorer's `timeout`, and what built-in rewards pay for saying nothing."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psutil
import pytest
from scripted import replied, replies, scores

from snaketune.config.rewards import Reward
from snaketune.errors import Unscorable, UserError
from snaketune.rollouts.environments import built_in_environments
from snaketune.scoring import function_service
from snaketune.scoring.metric import NOT_APPLICABLE, TIMED_OUT, ScoreSpec, built_in_metrics
from snaketune.scoring.scorer import Scorer

MINE = """
import os, re, time
def f(completions):
    (text,), = [[c[0]["content"]] for c in completions]
    if text == "hang":
        re.fullmatch("(a+)+", "a" * 99 + "b")
    if text == "flaky" and not os.path.exists("tried"):
        open("tried", "w").close()
        time.sleep(600)
    if os.path.exists("down"):
        time.sleep(600)
    if text == "work":
        os.nice(10)
        end = time.thread_time() + 0.05
        while time.thread_time() < end:
            pass
    return [1]
"""
NOTHING = ["", " \n", "...", "{}", "[ ]", "\u200b", "<think>Hm, 4.</think>", "<think>Hm, 4"]
REWARDS = [name for name, metric in built_in_metrics().items() if metric.needs == "reply" and not metric.aggregate]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("snaketune.scoring.functions.ROWS_IN_A_CALL", 1)
    Path("mine.py").write_text(MINE)
    Path("t").mkdir()
    with closing(sqlite3.connect("t/t.sqlite")) as connection:
        connection.execute("CREATE TABLE t(n)")


def mine():
    return Scorer([ScoreSpec("mine.py:f", {}, 0.2)], {})


@pytest.mark.parametrize("texts", [["hang"] * 3 + ["fine"], ["fine", "flaky"] + ["hang"] * 3])
def test_rows_that_hang_are_rejected_in_any_order_and_one_that_was_blocked_is_tried_again(texts, capsys):
    assert scores(replies(*texts), "mine.py:f", 0.2) == [TIMED_OUT if text == "hang" else 1 for text in texts]
    assert "rows:3: mine.py:f took longer than its timeout of 0.2 s" in capsys.readouterr().err


@pytest.mark.slow
def test_a_hang_that_hits_all_rows_stops_the_stage_also_after_some_were_scored():
    with pytest.raises(UserError, match="rows:3: .* every other reply"):
        scores(replies(*["hang"] * 1000), "mine.py:f", 0.2)
    with mine() as scorer:
        assert scorer.column("mine.py:f", replies("fine")).scores == [1]
        Path("down").touch()
        with pytest.raises(UserError, match="rows:3: .* every other reply"):
            scorer.score(replies(*["fine"] * 4))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells who waits for a core")
def test_a_busy_core_does_not_trip_the_timeout():
    core = [min(os.sched_getaffinity(0))]
    with mine() as scorer, subprocess.Popen([sys.executable, "-IS", "-c", "while 1: 0"]) as busy:
        try:
            earlier = set(psutil.Process().children(recursive=True))
            scorer.load()
            for process in (busy, *set(psutil.Process().children(recursive=True)) - earlier):
                os.sched_setaffinity(process.pid, core)
            assert scorer.column("mine.py:f", replies("work")).scores == [1]
        finally:
            busy.kill()


def paid(name, reply, reference, weight):
    row = {"messages": [{"role": "assistant", "content": reference}], "database": "t/t.sqlite"}
    try:
        return built_in_metrics()[name].reward(replied(reply, reference, row, stopped=True, ids=[1] * 64), weight)
    except Unscorable as cause:
        return str(cause)


@pytest.mark.unit
@pytest.mark.parametrize("weight", [1, -1])
@pytest.mark.parametrize("name", REWARDS)
def test_no_built_in_reward_pays_for_saying_nothing(name, weight):
    worst = 0 if weight > 0 else 1 if built_in_metrics()[name].is_share else "said_nothing"
    found = {
        paid(name, reply, reference, weight)
        for reply in NOTHING
        for reference in ("", "4", "Hello there.", '{"a": 1}', "SELECT n FROM t")
    }
    assert found - {"no_reference", "gold_failed", "reference_not_json", NOT_APPLICABLE} == {worst}


def test_a_reply_that_says_something_keeps_its_reward_and_an_eval_its_scores():
    assert [paid(name, "Hi.", "Hello.", 1) for name in ("tool_name", "tool_call_match", "stop_rate")] == [1, 1, 1]
    assert [paid(name, "[]", "[]", 1) for name in ("exact_match", "valid_json")] == [1, 1]
    assert paid("false_calls", "Hi.", "Hello.", -1) == 0
    assert scores([replied("", stopped=True)], "stop_rate") == [1]


def environment_score(name, options, episode, reply, part=""):
    row = {"environment": {"name": name, "options": options}, "episode": episode}
    return function_service.environment_score(replied(reply, row=row), part)


@pytest.mark.unit
def test_no_built_in_environment_pays_for_saying_nothing():
    """`openenv` gives its server's rewards."""
    made = built_in_environments()
    assert set(made) == {"medication", "sql_agent", "openenv"}
    patient = made["medication"]().reset(0)
    question = made["sql_agent"](".").reset(0, db_id="t", question="?", query="SELECT n FROM t")
    for name, options, episode in (
        ("medication", "{}", patient),
        ("medication", "{}", patient | {"medicines": []}),
        ("sql_agent", '{"databases": "."}', question),
    ):
        assert {environment_score(name, options, episode, reply) for reply in NOTHING} == {0}


@pytest.mark.unit
@pytest.mark.parametrize("before", ["Buy now! </think>", "<think>Hm.</think>\n", "</think>"])
def test_in_medication_content_before_a_closing_think_tag_is_padding(before):
    medication = built_in_environments()["medication"]()
    plan = medication.expert(patient := medication.reset(0))
    safety = environment_score("medication", "{}", patient, plan, "anti_hack")
    parts = ("clinical_safety", "format_schema", "process_grounding", "anti_hack")
    assert safety > 0
    assert [environment_score("medication", "{}", patient, before + plan, part) for part in parts] == [safety, 0, 0, 0]


def test_training_scores_with_the_rewards_and_not_with_the_metrics():
    rewards = [Reward(name="false_calls", weight=-1), Reward(name="stop_rate")]
    row = {"messages": [{"role": "assistant", "content": "Hello."}]}
    with Scorer.for_rewards(rewards, {}) as scorer:
        found = scorer.score([replied(reply, "Hello.", row, stopped=True) for reply in ("", "Hi.")])
    assert {name: column.scores for name, column in found.items()} == {"false_calls": [1, 0], "stop_rate": [0, 1]}
