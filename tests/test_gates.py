"""Gates that a model without skill does not pass, comparisons between models, and what users are shown of them."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import tiny
from test_every_metric import conversation
from workspaces import model

from snaketune import workflow
from snaketune.cli import main
from snaketune.config.releases import Gate
from snaketune.data.rows import read_rows
from snaketune.errors import UserError
from snaketune.evaluation import figures
from snaketune.models import forward, generation
from snaketune.stages import gates
from snaketune.stages.files import write_json
from snaketune.workflow import closing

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
    network, draw, computed = tiny.model().eval(), np.random.default_rng(0), []
    forward.enable_trees(network)
    wholes = [draw.integers(10, 300, 120).tolist() for _ in range(6)]
    prompts, families = [whole[:end] for whole in wholes for end in (30, 60, 120)], np.arange(6).repeat(3).tolist()
    monkeypatch.setattr(generation, "MAX_ROWS", 7)
    alone = generation.generate(network, prompts, [3] * 18, [], True)
    own = forward.hidden_states
    monkeypatch.setattr(
        forward, "hidden_states", lambda m, tree, *rest: computed.append(len(tree.positions)) or own(m, tree, *rest)
    )
    assert generation.generate(network, prompts, [3] * 18, [], True, families=families) == alone
    assert sum(computed) <= 6 * 120


@pytest.mark.parametrize(
    ("size", "allowed", "fall", "least", "most"),
    [(1, 0, 0, 0, 0.025), (8, 0, 0, 0, 0.025), (8, 0, 0.3, 0.9, 1), (8, -0.01, 0, 0.975, 1)],
)
def test_how_often_a_paired_gate_fails(tmp_path, monkeypatch, size, allowed, fall, least, most):
    monkeypatch.chdir(tmp_path)
    for name in "ab":
        write_json(Path(f"results/evals/e/{name}/metrics.json"), {"exact_match": {"value": 0.5, "n": 200}})
        write_json(Path(f"results/evals/e/{name}/summary.json"), {"lower_is_better": []})
    draw, gate, failures = (
        np.random.default_rng(3),
        Gate(eval="e", metric="exact_match", max_regression=allowed, against="b"),
        0,
    )

    class Drawn(gates.Scores):
        def difference(self, gate):
            hardness = draw.random(200 // size).repeat(size)
            skills = ((hardness + draw.random(200 // size).repeat(size)) / 2 - less for less in (fall, 0))
            sides = [
                [{"scores": {gate.metric: right}, "group": row // size} for row, right in enumerate(rights.tolist())]
                for rights in (1.0 * (draw.random(200) < skill) for skill in skills)
            ]
            return figures.between_models(*sides, gate.metric)

    failures = sum(not finding.check.passed for _ in range(1000) for finding in gates.of_gate(gate, Drawn("a")))
    assert least <= failures / 1000 <= most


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
            "up": {"model": "good", "require": [gate | {"against": "./base", "max_regression": -0.2}]},
            "down": {"model": "weak", "require": [gate | {"against": "good"}]},
            "low": {"model": "good", "require": [{"eval": "e", "metric": "exact_match", "min": 0.3}]},
        },
    )
    return workspace


def test_gates_against_other_models_and_the_rows_behind_them(rivals, capsys):
    found = rivals.read("gates.json")
    assert {name: each["passed"] for name, each in found.items()} == {"up": True, "down": False, "low": True}
    assert found["down"]["gates"][0] | {"difference": 0} == {
        **{"eval": "e", "metric": "exact_match", "value": pytest.approx(0, abs=0.1), "bound": 0.99, "side": "min"},
        **{"against": "good", "difference": 0, "passed": False},
    }
    plan = workflow.plan()
    assert ([stage.id for stage in plan.withheld], plan.stale) == (["releases/down"], [])
    for text in (closing.summary(plan), Path("results/report.html").read_text()):
        assert "e: exact_match is one that the commonest reply would pass" in text
        assert "evals/e/weak: exact_match is not clearly above trivial" in text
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
