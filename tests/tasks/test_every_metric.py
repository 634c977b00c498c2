"""What every built-in metric and reward gives to replies that deserve nothing, and to the right one."""

import json
import sqlite3
from contextlib import chdir, closing
from dataclasses import replace
from pathlib import Path

import pytest
import tiny
from conversations import conversation
from workspaces import Workspace

from snaketune.data.rows import read_rows
from snaketune.evaluation import encoded_rows, row_selection, run, scores, shared_prompts, trivial
from snaketune.evaluation.table import Column, by_id
from snaketune.kinds import baselines
from snaketune.rollouts.environments import built_in_environments
from snaketune.rollouts.trajectory import Likelihoods
from snaketune.scoring.metric import built_in_metrics
from snaketune.tokens.encoding import Encoder
from snaketune.tokens.replies import ReplyParser
from snaketune.workflow import plan

NONE = None
ROWS = 8
DATABASE = "t/t.sqlite"


def between(low, high):
    return pytest.approx((low + high) / 2, abs=(high - low) / 2)


# Its rows, then the scores of a random model, an empty reply, the commonest, a copy of the prompt and the gold reply.
# NONE: no reply is read. The commonest reply is right on the one row of eight that it comes from.
EXPECTED = {
    "exact_match": ("sums", 0, 0, 1 / 8, 0, 1),
    "math_answer": ("sums", 0, 0, 1 / 8, 0, 1),
    "stop_rate": ("sums", 0, 1, 1, 1, 1),
    "length": ("sums", 12 / 64, 1 / 64, between(0.1, 0.2), between(0.2, 0.4), between(0.1, 0.2)),
    "word_count": ("sums", between(1, 12), 0, 2, 5, 2),
    "valid_json": ("objects", 0, 0, 1, 0, 1),
    "json_format": ("objects", 0, 0, 1, 0, 1),
    "json_match": ("objects", 0, 0, 1 / 8, 0, 1),
    "field_f1": ("objects", 0, 0, 1 / 8, 0, 1),
    "sql_execution": ("queries", 0, 0, 1 / 8, 0, 1),
    "tool_call_match": ("calls", 0, 0, 1 / 8, 0, 1),
    "tool_name": ("calls", 0, 0, 1 / 2, 0, 1),
    "false_calls": ("calls", 0, 0, 0, 0, 0),
    "label_accuracy": ("verdicts", 1 / 2, NONE, 1 / 2, NONE, 1),
    "macro_f1": ("verdicts", between(0.3, 0.5), NONE, 1 / 3, NONE, 1),
    "calibration_error": ("verdicts", between(0.4, 0.5), NONE, 0, NONE, 0),
    "false_accepts": ("verdicts", between(0, 1), NONE, 0, NONE, 0),
    "loss": ("sums", between(5.5, 7), NONE, NONE, NONE, NONE),
    "preference_accuracy": ("pairs", 1 / 2, NONE, NONE, NONE, NONE),
    "prefers_chosen": ("pairs", 1 / 2, NONE, NONE, NONE, NONE),
    "environment.format_schema": ("patients", 0, 0, between(0, 0.4), 0, between(0.7, 1)),
    "environment.clinical_safety": ("patients", 0, 0, between(0, 0.4), 0, between(0.7, 1)),
    "environment.process_grounding": ("patients", 0, 0, between(0, 0.4), 0, between(0.7, 1)),
    "environment.anti_hack": ("patients", 0, 0, between(0, 0.4), 0, between(0.7, 1)),
    "environment.correct": ("questions", 0, 0, 1 / 8, 0, 1),
    "environment.runs": ("questions", 0, 0, 1, 0, 1),
}
ENVIRONMENTS = {
    "medication": ({}, {}),
    "sql_agent": ({"databases": "."}, {"db_id": "t", "question": "?", "query": "SELECT 1"}),
}
"""Each one's options and a row. `openenv` is not here, since its rewards are the server's."""


DATA = {
    "sums": lambda n: {"prompt": f"What is {n + 100} plus 300?", "completion": f"#### {n + 400}"},
    "objects": lambda n: {"prompt": f"red {n}", "completion": json.dumps({"n": n})},
    "queries": lambda n: {"prompt": f"Row {n}?", "completion": f"SELECT n FROM t WHERE n = {n}", "database": DATABASE},
    "questions": lambda n: {"db_id": "t", "question": f"Row {n}?", "query": f"SELECT n FROM t WHERE n = {n}"},
    "calls": conversation,
    "verdicts": lambda n: {"prompt": f"red {n}", "completion": ("ACCEPT", "REJECT")[n % 2]},
    "pairs": lambda n: (
        {"prompt": f"red {n // 2}"} | dict(zip(("chosen", "rejected")[:: 1 - n % 2 * 2], "ab", strict=True))
    ),
}


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    space = Workspace(tmp_path_factory.mktemp("metrics")).fill()
    (space.folder / "t").mkdir()
    with chdir(space.folder), closing(sqlite3.connect(DATABASE)) as database:
        tiny.save(Path("base"), max_position_embeddings=4096)
        database.executescript(f"CREATE TABLE t(n); INSERT INTO t VALUES {', '.join(f'({n})' for n in range(ROWS))}")
        datasets = {"patients": {"environment": "medication", "episodes": {"train": 1, "test": ROWS}}}
        for name, row in DATA.items():
            datasets[name] = {"source": tiny.write_rows(Path(f"{name}.jsonl"), map(row, range(ROWS))).name}
            datasets[name]["split"] = {"test": 1}
        datasets["questions"] |= {"environment": "sql_agent", "options": {"databases": "."}}
        evals = {name: {"data": name, "metrics": [], "max_new_tokens": 12} for name in datasets}
        for metric, (data, *_) in EXPECTED.items():
            evals[data]["metrics"].append(metric)
        evals["questions"]["metrics"].append("tool_name")
        space.build(datasets=datasets, models={"random": {"base": "base"}}, evals=evals)
    return space


def test_no_metric_lacks_its_row(scored, monkeypatch):
    monkeypatch.chdir(scored.folder)
    assert set(built_in_environments()) == {*ENVIRONMENTS, "openenv"}
    made = [(built_in_environments()[name](**options), row) for name, (options, row) in ENVIRONMENTS.items()]
    parts = [f"environment.{part}" for each, row in made for part in each.score(each.reset(0, **row), "")]
    assert set(EXPECTED) == {*built_in_metrics(), *parts}


def gold(data, metric):
    """The reference's own tokens, read back as if a model had written them."""
    if data == "questions":
        agent = built_in_environments()["sql_agent"](".")
        asked = list(map(DATA[data], range(ROWS)))
        return sum(agent.score(agent.reset(0, **row), row["query"])[metric.partition(".")[2]] for row in asked) / ROWS
    given = baselines.setup(plan().config, data, "random")
    encoder = Encoder(run.tokenizer_for(given.model, False, ["tools"]), 4096)
    made = encoded_rows.encode_turns(
        row_selection.for_eval(data, given.spec, given.rows, 0), encoder, False, False, Path()
    )
    for case in made:
        case.trajectory.set_reply(ReplyParser(encoder).read(case.prompt, case.reference, case.trajectory.row))
        case.trajectory.likelihoods = Likelihoods(label=case.trajectory.reference, probability=1)
    alone = replace(given, spec=given.spec.model_copy(update={"metrics": [metric]}))
    return Column.from_rows(by_id(scores.entries(alone, made)), metric).reported


@pytest.mark.parametrize("metric", EXPECTED)
def test_each_metric_against_replies_that_need_no_skill(scored, metric, monkeypatch):
    monkeypatch.chdir(scored.folder)
    data, *expected = EXPECTED[metric]
    entry, floor = (
        scored.read(f"evals/{data}/random/metrics.json")[metric],
        scored.read(f"evals/{data}/random/summary.json"),
    )
    ways = floor["trivial"].get(metric, {}).get("all", {})
    found = [entry["value"], *map(ways.get, (trivial.EMPTY, trivial.COMMONEST, trivial.COPY))]
    assert [*found, gold(data, metric) if ways else None] == expected
    assert entry.get("trivial") == (min if metric.startswith("false") else max)(ways.values(), default=None)


def test_an_environments_score_keeps_its_worst_value_beside_a_metric_of_calls(scored):
    assert scored.read("evals/questions/random/summary.json")["scales"]["environment.correct"] == [0, 1]


def test_replies_that_reach_the_limit_are_counted_beside_each_score_of_replies(scored):
    found = scored.read("evals/sums/random/metrics.json")
    assert (found["exact_match"]["cut_off"], "cut_off" in found["loss"]) == (ROWS, False)


def test_a_metric_of_calls_meets_every_call_and_a_conversation_is_one_unit(scored):
    rows = list(shared_prompts.whole(read_rows(scored.folder / "results/evals/calls/random/predictions.jsonl")))
    assert [(row["group"], row["turn"], sorted(row["scores"])) for row in rows[:2]] == [
        (0, 1, ["tool_call_match", "tool_name"]),
        (0, 2, ["false_calls"]),
    ]
    assert [message["role"] for message in rows[1]["prompt"]] == ["user", "assistant", "tool"]
