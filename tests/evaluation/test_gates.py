"""Gates that a model without skill does not pass, comparisons between models, and what users are shown of them."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import stored_results
import tiny
from comparing import on_trees
from conversations import conversation
from workspaces import model

from snaketune import workflow
from snaketune.cli import main
from snaketune.compute import forward
from snaketune.config.releases import Gate, Release
from snaketune.data.rows import read_rows
from snaketune.errors import UserError
from snaketune.evaluation import best_model, compare, gates
from snaketune.inference import engine
from snaketune.workflow import end_of_run

CALLS = {"data": "chat", "metrics": ["tool_call_match"], "max_new_tokens": 4}


@pytest.mark.parametrize("builder", [{}, {"builder": "next_action", "options": {"arguments": True}}])
def test_a_model_that_calls_nothing_is_withheld(workspace, builder):
    tiny.save(Path("base"), max_position_embeddings=2048)
    tiny.write_rows(Path("chat.jsonl"), map(conversation, range(16)))
    workspace.config["datasets"]["chat"] |= builder
    release = {"model": "m", "require": [{"eval": "e", "metric": "tool_call_match", "min": 0.9}]}
    workspace.build(models={"m": model({"max_steps": 1})}, evals={"e": CALLS}, releases={"r": release})
    verdict = workspace.read("gates.json")["r"]
    assert (verdict["passed"], verdict["gates"][0]["value"], verdict["gates"][0]["bound"]) == (False, 0, 0.9)
    assert not Path("results/releases/r").exists()


def test_a_metric_with_no_turn_to_judge_stops_the_run_before_training(workspace):
    tiny.write_rows(Path("chat.jsonl"), map(conversation, range(16)))
    with pytest.raises(UserError, match="tool_call_match has no row to judge.*Set `turns: all`"):
        workspace.build(models={"m": model()}, evals={"e": CALLS | {"turns": "last"}})
    assert main(["check"]) == 1
    assert not Path("results/models").exists()


def test_all_turns_changes_no_loss_and_no_last_reply(workspace):
    tiny.save(Path("base"), max_position_embeddings=2048)
    tiny.write_rows(Path("chat.jsonl"), map(conversation, range(16)))
    spec = {"data": "chat", "metrics": ["loss", "exact_match"], "max_new_tokens": 4}
    workspace.build(models={"m": {"base": "base"}}, evals={"last": spec, "all": spec | {"turns": "all"}})
    last, every = (workspace.read(f"evals/{name}/m/metrics.json") for name in ("last", "all"))
    assert (every["loss"], every["exact_match"]["n"]) == (pytest.approx(last["loss"]), 2 * last["exact_match"]["n"])
    rows = [list(read_rows(Path(f"results/evals/{name}/m/predictions.jsonl"))) for name in ("last", "all")]
    assert [row["reply"] for row in rows[0]] == [row["reply"] for row in rows[1][1::2]]


def test_the_turns_of_a_conversation_are_read_once(monkeypatch):
    runner, draw, computed = on_trees(tiny.model()), np.random.default_rng(0), []
    wholes = [draw.integers(10, 300, 120).tolist() for _ in range(6)]
    prompts, families = [whole[:end] for whole in wholes for end in (30, 60, 120)], np.arange(6).repeat(3).tolist()
    monkeypatch.setattr(engine, "MAX_ROWS", 7)
    alone = engine.generate(runner, prompts, [3] * 18, [])
    own = forward.hidden_states
    monkeypatch.setattr(
        forward, "hidden_states", lambda m, tree, *rest: computed.append(len(tree.positions)) or own(m, tree, *rest)
    )
    assert engine.generate(runner, prompts, [3] * 18, [], families=families) == alone
    assert sum(computed) <= 6 * 120


def stored(name, scores, metric="exact_match", summary=None, groups=None, fields=None, **more):
    """A finished eval, whose rows have these scores and `fields`."""
    entries = [
        {"place": f"f:{n}", "scores": {metric: score}, "group": groups[n] if groups else n, "tokens": 3}
        | (fields or {})
        for n, score in enumerate(scores)
    ]
    return stored_results.write(name, entries, summary, **more)


def passes(ours, theirs=None, metric="exact_match", eval=None, rival=None, **gate):
    result = stored("a", ours, metric, **eval or {})
    changes = compare.changes_for_gates(result, stored("b", theirs, metric, **rival or {})) if theirs else {}
    gate = Gate(eval="e", metric=metric, against="b" if theirs else None, **gate)
    return all(check.passed for check in gates.check_gate(gate, result, changes))


NINE = [1] * 18 + [0] * 2
CUT, LIKELIEST = {"fields": {"stopped": False}}, {"fields": {"stopped": False, "probability": 0.5}}
AHEAD = {"theirs": [0] * 20, "max_regression": -0.05}
FLOOR = {"all": {"an empty reply": 0.0, "the commonest reply": 1.0}}


@pytest.mark.unit
@pytest.mark.parametrize(
    ("ours", "given", "expected"),
    [
        (NINE, {"min": 0.9}, True),
        (NINE, {"min": 0.91}, False),
        (NINE, {"min": 0.1, "max": 0.89}, False),
        (NINE, {"max_regression": 0.05, "eval": {"baseline": 0.95}}, True),
        (NINE, {"max_regression": 0.05, "eval": {"baseline": 0.96}}, False),
        (NINE, {"max_regression": 0.05}, False),
        ([0.1] * 20, {"metric": "loss", "max_regression": 0.05, "eval": {"baseline": 0.8}}, True),
        ([0.86] * 20, {"metric": "loss", "max_regression": 0.05, "eval": {"baseline": 0.8}}, False),
        ([*NINE, "not_finite"], {"min": 0}, False),
        # The measured fall decides, however wide its interval.
        ([0, 0, 0], {"theirs": [1, 1, 1], "max_regression": 0.01, "min_rows": 3}, False),
        (NINE, {"theirs": [1] * 19 + [0], "max_regression": 0.04}, False),
        (NINE, {"theirs": [1] * 19 + [0], "max_regression": 0.05}, True),
        ([1] * 19 + [0], {"theirs": NINE, "max_regression": -0.05}, False),
        (NINE, {"theirs": [0] * 20, "max_regression": -0.05}, True),
        # A rival that was cut off.
        (NINE, AHEAD | {"rival": CUT}, False),
        (NINE, AHEAD | {"rival": CUT, "eval": CUT}, False),
        (NINE, AHEAD | {"rival": CUT, "eval": CUT, "max_regression": 0}, True),
        (NINE, AHEAD | {"rival": CUT, "metric": "label_accuracy"}, False),
        (NINE, AHEAD | {"rival": LIKELIEST, "metric": "label_accuracy"}, True),
        # Unscored rows.
        ([1] * 10 + ["gold_failed"] * 90, {"min": 1}, True),
        ([1] * 18 + ["rejected"] * 2, {"min": 0.9}, True),
        ([1] * 18 + ["rejected"] * 2, {"min": 0.91}, False),
        ([0] * 18 + ["rejected"] * 2, {"max": 0.09}, False),
        ([1] * 18 + ["rejected"] * 2, {"max_regression": 0.05, "eval": {"baseline": 1}}, False),
        ([1] * 18 + ["too_long"] * 2, {"max_regression": 0.05, "eval": {"baseline": 1}}, True),
        ([1] * 12 + ["too_long"] * 13, {"max_regression": 0.05, "eval": {"baseline": 1}}, False),
        ([1] * 19 + ["too_long"], {"metric": "loss", "max": 2}, True),
        ([1] * 18 + ["too_long"] * 2, {"metric": "loss", "max": 2}, False),
        (NINE, {"theirs": [1] * 18 + ["rejected"] * 2, "max_regression": 0.05}, False),
        ([1] * 20, {"metric": "loss", "theirs": [2] * 18 + ["too_long"] * 2, "max_regression": 0}, False),
        # Rows that only one of them has.
        ([1] * 18, {"theirs": [1] * 20, "max_regression": 0.05}, False),
        ([1] * 19, {"theirs": [1] * 20, "max_regression": 0.05}, True),
        ([1] * 18, {"metric": "loss", "theirs": [2] * 20, "max_regression": 0}, False),
        (NINE, {"theirs": [1] * 18, "max_regression": 0.05}, False),
        # Units.
        ([1] * 10, {"min": 1}, True),
        ([1] * 9, {"min": 1}, False),
        ([1] * 90, {"min": 1, "eval": {"groups": list(range(9)) * 10}}, False),
        # A trivial reply.
        ([1] * 20, {"min": 1, "eval": {"summary": {"trivial": {"exact_match": FLOOR}}}}, False),
        ([1] * 20, {"metric": "valid_json", "min": 1, "eval": {"summary": {"trivial": {"valid_json": FLOOR}}}}, True),
        ([0] * 20, {"metric": "m.py:f", "max": 0.1, "eval": {"summary": {"trivial": {"m.py:f": FLOOR}}}}, True),
        ([1] * 20, {"metric": "m.py:f", "min": 0.9, "eval": {"summary": {"trivial": {"m.py:f": FLOOR}}}}, False),
    ],
)
def test_what_a_gate_passes(tmp_path, monkeypatch, ours, given, expected):
    monkeypatch.chdir(tmp_path)
    assert passes(ours, **given) == expected


@pytest.mark.unit
def test_the_best_model_is_chosen_on_the_rows_that_all_scored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stored("skips", [2] * 19 + ["too_long"], "loss")
    stored("tries", [1.9] * 19 + [9], "loss")
    stored("hides", [1] * 18 + ["too_long"] * 2, "loss")
    made = best_model.choose(Release(model=["hides", "skips", "tries"], best={"eval": "e", "metric": "loss"}))
    assert (made.model, made.values, list(made.left_out)) == (
        "tries",
        pytest.approx({"skips": 2, "tries": 1.9}),
        ["hides"],
    )


@pytest.fixture
def rivals(workspace):
    answers = {"red": "apple", "blue": "river"}
    rows = [{"prompt": f"{n} {word}", "completion": reply} for n in range(40) for word, reply in answers.items()]
    tiny.write_rows(Path("chat.jsonl"), rows)
    gate = {"eval": "e", "metric": "exact_match", "max_regression": 0.01}
    workspace.build(
        models={"good": model({"max_steps": 50}), "weak": model({"max_steps": 1})},
        evals={"e": {"data": "chat", "metrics": ["loss", "exact_match"], "max_new_tokens": 4}},
        releases={
            "up": {"model": "good", "require": [gate | {"against": "weak", "metric": "loss", "max_regression": -0.2}]},
            "unfair": {"model": "good", "require": [gate | {"against": "./base", "max_regression": -0.2}]},
            "down": {"model": "weak", "require": [gate | {"against": "good"}]},
            "low": {"model": "good", "require": [{"eval": "e", "metric": "exact_match", "min": 0.3}]},
        },
    )
    return workspace


def test_gates_against_other_models_and_the_rows_behind_them(rivals, capsys):
    found = rivals.read("gates.json")
    assert [name for name, each in found.items() if each["passed"]] == ["up", "low"]
    assert found["down"]["gates"][0] | {"difference": 0} == {
        **{"eval": "e", "metric": "exact_match", "value": pytest.approx(0, abs=0.1), "bound": 0.99, "side": "min"},
        **{"against": "good", "difference": 0, "passed": False},
    }
    plan = workflow.plan()
    assert ([stage.id for stage in plan.withheld], plan.stale) == (["releases/unfair", "releases/down"], [])
    for text in (end_of_run.summary(plan), Path("results/report.html").read_text()):
        assert "whose reply was cut off on" in text
        assert "evals/e/weak: exact_match is clearly worse than trivial" in text
        assert "evals/e/good: exact_match is not" not in text

    capsys.readouterr()
    assert main(["diff", "e", "weak", "good", "--filter", "BLUE", "--json"]) == 0
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    scored = (read_rows(Path(f"results/evals/e/{name}/predictions.jsonl")) for name in ("weak", "good"))
    blue = sum("blue" in str(a["prompt"]) and a["reply"] != b["reply"] == "river" for a, b in zip(*scored, strict=True))
    assert blue > 3
    assert [(row["better"], row["replies"]["good"]) for row in rows if "blue" in row["asked"]] == [
        ("good", "river")
    ] * blue
    assert main(["diff", "e", "good", "start", "--only", "start"]) == 0
    printed = capsys.readouterr().out
    assert "and start on 0.\n\n0 of" in printed
    gap, low, high = map(
        float, re.search(r"against good (\S+) worse \(95% interval: (\S+) to (\S+)\)", printed).groups()
    )
    assert low <= gap < high < 0
    assert (main(["diff", "e", "good", "wek"]), "Did you mean 'weak'" in capsys.readouterr().err) == (1, True)

    rivals.config["releases"]["low"]["require"][0]["min"] = 1.5
    assert (rivals.build(), rivals.read("gates.json")["low"]["passed"]) == (["gates", "report"], False)


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"require": {"eval": "e", "metric": "loss", "min": 1, "against": "n"}}, "needs `max_regression`"),
        (
            {"require": {"eval": "e", "metric": "loss", "max_regression": 0, "against": "m"}},
            "the model that is released",
        ),
        ({"require": {"eval": "e", "metric": "loss", "max_regression": 0, "against": "nn"}}, "no model 'nn'"),
        ({"require": {"eval": "v", "metric": "loss", "max": 1}}, "Gate on test rows"),
    ],
)
def test_a_gate_that_could_not_mean_what_it_says_is_refused(workspace, sections, message):
    workspace.config["datasets"]["chat"]["split"]["validation"] = 0.2
    evals = {"e": {"data": "chat"}, "v": {"data": "chat", "split": "validation"}}
    workspace.write(models={"m": model(), "n": model()}, evals=evals, releases={"r": {"model": "m"} | sections})
    with pytest.raises(UserError, match=message):
        workflow.plan()


def test_a_users_metric_that_fails_on_an_empty_reply_still_scores_the_model(workspace):
    Path("mine.py").write_text(
        "def first(completion_texts, **_):\n    return [ord(t[0]) % 2 for t in completion_texts]\n"
    )
    spec = {"data": "chat", "metrics": ["mine.py:first"], "max_new_tokens": 2}
    workspace.build(models={"m": {"base": "base"}}, evals={"e": spec})
    ways = workspace.read("evals/e/m/summary.json")["trivial"]["mine.py:first"]["all"]
    assert list(ways) == ["the commonest reply", "a copy of the prompt"]


def test_rows_that_the_model_trained_on_do_not_count(workspace):
    rows = tiny.rows(24)
    tiny.write_rows(Path("chat.jsonl"), rows[:18])
    tiny.write_rows(Path("later.jsonl"), rows)
    gate = {"eval": "e", "metric": "loss", "max": 99}
    workspace.build(
        datasets={name: {"source": f"{name}.jsonl", "split": {"test": n}} for n, name in enumerate(["chat", "later"])},
        models={"m": model()},
        evals={"e": {"data": "later"}},
        releases={"r": {"model": "m", "require": gate}, "few": {"model": "m", "require": gate | {"min_rows": 6}}},
    )
    found, new = workspace.read("gates.json"), list(read_rows(Path("results/evals/e/m/predictions.jsonl")))[18:]
    assert (found["r"]["passed"], found["few"]["passed"]) == (False, True)
    total = sum(entry["scores"]["loss"] * entry["tokens"] for entry in new) / sum(entry["tokens"] for entry in new)
    assert found["few"]["gates"][0]["value"] == pytest.approx(total)
