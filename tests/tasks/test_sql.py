"""The verdicts and the limits of `sql_execution` and of the `sql_agent` environment."""

import random
import sqlite3
import time
from collections import Counter
from contextlib import closing
from itertools import permutations
from pathlib import Path

import pytest
from scripted import replied

from snaketune.data.rows import read_rows
from snaketune.errors import Unscorable, UserError
from snaketune.rollouts.session import TOOL_ERRORS, Session
from snaketune.tasks.sql import database, results
from snaketune.tasks.sql.agent import SqlAgent
from snaketune.tasks.sql.execution import RULES, sql_execution

ENDLESS = "WITH RECURSIVE c(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM c) "
SLOW = ENDLESS + "SELECT count(*) FROM c JOIN t"


def save(path, values):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(f"CREATE TABLE t(n); INSERT INTO t VALUES {', '.join(f'({n})' for n in values)}")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("t").mkdir()
    save("t/t.sqlite", [1, 2, 2, 3])


def score(reply, gold, row=None, **options):
    try:
        return sql_execution(replied(reply, gold, row or {"database": "t/t.sqlite"}, "rows:1"), **options)
    except Unscorable as cause:
        return str(cause)


@pytest.mark.unit
@pytest.mark.parametrize(
    ("reply", "gold", "spider", "bird"),
    [
        ("SELECT n FROM t ORDER BY n DESC", "SELECT n FROM t", 1, 1),
        ("SELECT n FROM t ORDER BY n DESC", "SELECT n FROM t ORDER BY n", 0, 1),
        ("SELECT n FROM t ORDER BY n DESC", "SELECT * FROM (SELECT n FROM t ORDER BY n)", 0, 1),
        ("SELECT DISTINCT n FROM t", "SELECT n FROM t", 0, 1),
        ("SELECT -n, n FROM t ORDER BY 1", "SELECT n, -n FROM t", 1, 0),
        ("SELECT -n, n FROM t ORDER BY n", "SELECT n, -n FROM t ORDER BY n", 1, 0),
        ("SELECT n, 4 - n FROM t", "SELECT n, n FROM t", 0, 0),
        ("SELECT n, n FROM t", "SELECT n FROM t", 0, 0),
        ("SELECT n FROM t WHERE n > = 3", "SELECT 3.0", 1, 0),
        ("SELECT YEAR(CURDATE())", "SELECT 2020", 1, 0),
        ("SELECT '3'", "SELECT 3", 0, 0),
        ("SELECT -1", "SELECT -2", 0, 0),
        ("SELECT ''", "SELECT 0", 0, 0),
        ("Here:\n```sql\nSELECT 4;\n```", "SELECT count(*) FROM t", 1, 1),
        ("SELECT 1, 2 WHERE 0", "SELECT n FROM t WHERE n > 9", 1, 1),
        ("", "SELECT n FROM t WHERE n > 9", 0, 0),
        (ENDLESS + "SELECT n FROM c", "SELECT n FROM t", 0, 0),
        ("SELECT 1", "SELECT nothing FROM nowhere", "gold_failed", "gold_failed"),
    ],
)
def test_each_rule_in_the_metric_and_in_the_agent(reply, gold, spider, bird):
    assert [score(reply, gold), score(reply, gold, rule="bird")] == [spider, bird]
    for rule, verdict in zip(RULES, (spider, bird), strict=True):
        if verdict != "gold_failed":
            assert SqlAgent(".", rule=rule).score({"database": "t/t.sqlite", "gold": gold}, reply)["correct"] == verdict


@pytest.mark.unit
def test_under_spiders_rule_a_query_must_be_right_on_each_database_of_a_test_suite():
    save("t/t_other.sqlite", [7])
    assert [score("SELECT 3", "SELECT max(n) FROM t", rule=rule) for rule in RULES] == [0, 1]


@pytest.mark.parametrize("rule", RULES)
def test_each_rule_agrees_with_its_reference_on_every_row(public_data, rule):
    rows, databases = list(read_rows(public_data / "spider/predictions.jsonl")), str(public_data / "spider/database")
    found = [score(row["predicted"], row["query"], row, databases=databases, rule=rule) for row in rows]
    assert found == [row[rule] for row in rows]


def same(gold, ours, ordered=False):
    return results.same_for_spider(list(map(results.hashed, gold)), map(results.hashed, ours), ordered)


def shuffled(table, draw):
    order = draw.sample(range(len(table[0])), len(table[0]))
    return [tuple(row[at] for at in order) for row in draw.sample(table, len(table))]


@pytest.mark.unit
def test_the_search_for_a_column_order_agrees_with_trying_every_one():
    draw, verdicts = random.Random(0), Counter()
    for _ in range(1500):
        width, ordered = draw.randint(1, 5), draw.random() < 0.2
        gold = [tuple(draw.choices([0, 1], k=width)) for _ in range(draw.randint(1, 6))]
        columns = list(zip(*shuffled(gold, draw), strict=True))
        if draw.random() < 0.6:  # each column keeps its values, so only the rows can tell
            columns[0] = draw.sample(columns[0], len(gold))
        form = list if ordered else Counter
        right = any(form(zip(*order, strict=True)) == form(gold) for order in permutations(columns))
        assert same(gold, list(zip(*columns, strict=True)), ordered) == right
        verdicts[right] += 1
    assert min(verdicts.values()) > 200


def test_wide_results_whose_columns_all_look_alike_are_told_apart():
    def rings(*sizes):
        starts = [sum(sizes[:at]) for at in range(len(sizes))]
        pairs = [(s + n, s + (n + 1) % size) for s, size in zip(starts, sizes, strict=True) for n in range(size)]
        return [tuple(int(at in pair) for at in range(sum(sizes))) for pair in pairs]

    draw = random.Random(0)
    assert same(rings(30), shuffled(rings(30), draw))
    assert not same(rings(30), shuffled(rings(15, 15), draw))
    wide = [tuple(range(n, n + 500)) for n in range(20)]
    assert same(wide, shuffled(wide, draw))


@pytest.mark.unit
@pytest.mark.parametrize(
    "reply",
    ["DROP TABLE t", "ATTACH 'other.sqlite' AS other", "VACUUM INTO 'other.sqlite'", "SELECT load_extension('x')"],
)
def test_a_harmful_query_scores_nothing_and_harms_nothing(reply):
    before = Path("t/t.sqlite").read_bytes()
    assert score(reply, "SELECT n FROM t WHERE n > 9") == 0
    assert [(path.name, path.read_bytes()) for path in Path().rglob("*.*")] == [("t.sqlite", before)]


@pytest.mark.parametrize(
    ("query", "cause", "words"),
    [
        (SLOW, "timed_out", "took over 0.2 s of CPU time"),
        ("SELECT zeroblob(2000000) || 1", "too_large", "has a value of over"),
        (f"SELECT {', '.join(f'zeroblob({900_000 + n})' for n in range(500))}", "too_large", "needs over"),
    ],
    ids=["time", "a value", "a row"],
)
def test_a_limit_that_is_hit_is_named(query, cause, words, capsys):
    assert (score(query, "SELECT 1", seconds=0.2), score("SELECT 1", query, seconds=0.2)) == (cause, "gold_failed")
    assert f"rows:1: gold_failed: the query {words}" in capsys.readouterr().err
    agent, episode = SqlAgent(".", seconds=0.2), {"database": "t/t.sqlite", "gold": "SELECT n FROM t"}
    call = {"function": {"name": "run", "arguments": {"sql": query}}}
    outcome = Session(agent, episode, [], None).step({"role": "assistant", "content": "", "tool_calls": [call]})
    assert outcome.answer[0]["content"].startswith(f"Error: the query {words}")
    assert [kind for kind, _ in outcome.noted] == [TOOL_ERRORS]
    with pytest.raises(Unscorable, match=cause):
        agent.score(episode, query)


@pytest.mark.unit
def test_max_rows_bounds_the_gold_result_by_rows_and_by_values():
    wide = f"SELECT {', '.join(['n'] * 100)} FROM t"
    assert [score(*["SELECT n FROM t"] * 2, max_rows=rows) for rows in (3, 4)] == ["gold_failed", 1]
    assert [score(wide, wide, max_rows=rows) for rows in (7, 8)] == ["gold_failed", 1]


def test_time_off_the_core_does_not_count_against_a_query(monkeypatch):
    connect = database._connect

    def pausing(path):
        (connection := connect(path)).create_function("pause", 0, lambda: time.sleep(0.3))
        return connection

    monkeypatch.setattr(database, "_connect", pausing)
    assert (
        score(ENDLESS + "SELECT n FROM c WHERE (n > 1 OR pause()) AND n = 999 LIMIT 1", "SELECT 999", seconds=0.1) == 1
    )


@pytest.mark.unit
@pytest.mark.parametrize("options", [{"rule": "Bird"}, {"seconds": "5s"}, {"max_rows": 0}])
def test_a_bad_option_is_named(options):
    with pytest.raises(UserError, match=f"options.{next(iter(options))}: should be"):
        score("SELECT 1", "SELECT 1", **options)
