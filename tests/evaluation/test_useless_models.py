"""No useless model passes a sensible gate, and a good one does. The models are trained and scored once."""

import os
import random
import re
from pathlib import Path
from unittest import mock

import pytest
import tiny
from chat_server import KEY, ChatServer
from workspaces import Workspace, model

from snaketune import workflow
from snaketune.config.releases import Release
from snaketune.evaluation import best_model, gates
from snaketune.evaluation.table import ResultTable
from snaketune.workflow import end_of_run

LABELS = {"red": "apple", "green": "stone", "blue": "river", "lamp": "cloud"}
FILLER = " horse bread" * 4
USELESS = ["constant", "random", "cut-off", "short", "two-labels"]
REPLY_METRICS = {"exact_match": (0, 1), "fair": (1, 5), "failing": (1, 5), "mine.py:right": (0, 1)}
METRICS = REPLY_METRICS | {"label_accuracy": (0, 1)}
MINE = """
def right(completions, reference):
    return [float(each[0]["content"] == own) for each, own in zip(completions, reference)]

def rare(prompts):
    return [1.0 if each[-1]["content"] == "test 0 red" else None for each in prompts]
"""


def rows(name, count, reply=LABELS.get, words=LABELS):
    """Two thirds of the prompts are long."""
    made = ((f"{name} {n}{FILLER * bool(n % 3)} {word}", reply(word)) for n in range(count) for word in words)
    return tiny.write_rows(Path(f"{name}.jsonl"), [{"prompt": a, "completion": b} for a, b in made]).name


def verdict(request):
    """The failing judge has no verdict on a wrong reply, but for one row, so all that it scores gets the top score."""
    shown = request["messages"][1]["content"]
    reply, reference = (re.search(rf"<{tag}-\w+>\n(.*?)\n</", shown, re.S)[1] for tag in ("reply", "reference"))
    fails = "failing" in request["messages"][0]["content"]
    if reply == reference or (fails and "test 0 red" in shown):
        return "Score: 5"
    return "I would rather not say." if fails else "Score: 0"


def on_its_eval(**settings):
    return {"eval": "labels" if settings["metric"] == "label_accuracy" else "e"} | settings


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    folder, draw = tmp_path_factory.mktemp("useless"), random.Random(0)
    with pytest.MonkeyPatch.context() as patch, mock.patch.dict(os.environ, TEST_KEY=KEY), ChatServer() as server:
        patch.chdir(folder)
        space, server.answer = Workspace(folder).fill(), verdict
        tiny.save(Path("base"), max_position_embeddings=1024)
        Path("mine.py").write_text(MINE)
        confused = {"red": "apple", "green": "stone", "blue": "apple", "lamp": "stone"}
        sources = {
            "good": rows("good", 12),
            "constant": rows("constant", 12, lambda _: "apple"),
            "random": rows("random", 12, lambda _: draw.choice(list(LABELS.values()))),
            "cut-off": rows("cut-off", 12, lambda word: f"{LABELS[word]} " * 12),
            "two-labels": rows("two-labels", 12, confused.get),
        }
        datasets = {name: {"source": file, "split": {"test": 0}} for name, file in sources.items()}
        datasets["test"] = {"source": rows("test", 9), "split": {"test": 1}}
        datasets["slice"] = {"source": rows("slice", 6, words=["blue", "lamp"]), "split": {"test": 1}}
        steps = {"max_steps": 40, "learning_rate": 0.005}
        models = {name: model(steps | {"max_steps": 40 if name == "good" else 20}, data=name) for name in sources}
        models["short"] = model(steps | {"max_length": 24}, data="good", max_too_long=1)
        judges = {name: {"model": "api", "rubric": name, "reference": True} for name in ("fair", "failing")}
        # Models of other labels share no baseline, so the eval of labels, which is cheap, stands apart.
        evals = {"e": {"data": "test", "metrics": [*REPLY_METRICS], "max_new_tokens": 2, "models": [*models]}}
        evals["labels"] = {"data": "test", "metrics": ["label_accuracy"], "models": [*models]}
        evals["rare"] = {"data": "test", "metrics": ["mine.py:rare"], "max_new_tokens": 2, "models": ["good"]}
        evals["slice"] = {"data": "slice", "metrics": ["label_accuracy"], "models": ["good", "two-labels"]}
        never = [{"metric": metric, "max_regression": -9} for metric in ("exact_match", "label_accuracy")]
        releases = {
            f"{each}-against-{rival}": {"model": each, "require": [on_its_eval(against=rival, **own) for own in never]}
            for each, rival in [*((name, "good") for name in USELESS), ("good", "cut-off")]
        }
        space.write(
            datasets=datasets, models=models | {"api": server.model()}, judges=judges, evals=evals, releases=releases
        )
        space.make(*(stage.id for stage in workflow.plan().stale if stage.kind_name not in ("releases", "report")))
    return space


@pytest.fixture(autouse=True)
def inside(scored, monkeypatch):
    monkeypatch.chdir(scored.folder)


def failed(name, *require):
    return gates.failed(Release(model=[name], require=[on_its_eval(**each) for each in require]))


def sensible(draw, name):
    """A gate that asks for skill: most of the metric's range, or about what the good model has."""
    metric = draw.choice(list(METRICS))
    (low, high), gate = METRICS[metric], {"metric": metric}
    if name != "good" and draw.random() < 0.4:
        return gate | {"against": "good", "max_regression": draw.uniform(0, 0.3) * (high - low)}
    return gate | {"min": low + draw.uniform(0.6, 0.9) * (high - low)}


@pytest.mark.parametrize("seed", range(4))
def test_no_useless_model_is_released_and_a_good_one_is(seed):
    draw = random.Random(seed)
    for name in [*USELESS, "good"] * 25:
        require = [sensible(draw, name) for _ in range(draw.randint(1, 3))]
        assert bool(failed(name, *require)) == (name != "good"), (name, require)


@pytest.mark.parametrize("name", ["constant", "cut-off"])
def test_no_bound_is_so_low_that_a_trivial_model_passes(name):
    for gate in ({"min": 0}, {"max_regression": 1}):
        (why,) = failed(name, {"metric": "exact_match"} | gate)
        assert "must be above trivial: the commonest reply scores 0.25" in why
        assert not failed(name, {"metric": "exact_match", "allow_trivial": True} | gate)


def test_unscored_rows_stand_at_the_worst_and_are_named(scored):
    found = scored.read("evals/e/two-labels/metrics.json")["failing"]
    worst = (5 * found["n"] + found["unreadable"]) / 36
    (why,) = failed("two-labels", {"metric": "failing", "min": 4.5})
    assert f"is 5, or {worst:.5g} with its unscored rows at their worst" in why and "judges.failing" in why
    assert not failed("two-labels", {"metric": "failing", "min": worst})
    assert "24 too_long" in failed("short", {"metric": "exact_match", "min": 0.5})[0]
    assert "from 95% of its 36 rows" in failed("short", {"metric": "mine.py:right", "min": 0})[0]


def test_a_verdict_below_the_scale_is_its_lowest(scored):
    found = scored.read("evals/e/constant/metrics.json")["fair"]
    assert (found["value"], found["n"]) == (2, 36)


@pytest.mark.parametrize("metric", ["failing", "mine.py:right", "exact_match"])
def test_the_best_is_not_the_one_that_was_scored_least(metric):
    assert best_model.choose(Release(model=[*USELESS, "good"], best={"eval": "e", "metric": metric})).model == "good"


def test_a_gate_needs_ten_rows_unless_it_says_fewer():
    gate = {"eval": "rare", "metric": "mine.py:rare", "min": 0.5, "allow_trivial": True}
    assert "is from 1 row, and must be from at least 10" in failed("good", gate)[0]
    assert not failed("good", gate | {"min_rows": 1})
    assert failed("good", {"metric": "exact_match", "min": 0.5, "min_rows": 37})


def test_a_rival_whose_replies_were_cut_off_has_had_no_fair_try():
    (why,) = failed("good", {"metric": "exact_match", "max_regression": -0.2, "against": "cut-off"})
    assert "cut off on 36 of 36 rows" in why and "evals.e.max_new_tokens" in why
    assert not failed("good", {"metric": "label_accuracy", "max_regression": 0.5, "against": "cut-off"})
    # By this a label is known to be the likeliest, however a reply beside it ended.
    assert all("probability" in row for row in ResultTable.for_model("labels", "cut-off").rows().values())


def test_a_row_has_one_label_whatever_other_rows_are_in_the_eval(scored):
    assert scored.read("evals/slice/two-labels/metrics.json")["label_accuracy"]["value"] == 0
    assert scored.read("evals/slice/good/metrics.json")["label_accuracy"]["value"] == 1


def test_the_summary_shows_each_rival_and_difference():
    said = end_of_run.summary(workflow.plan())
    assert re.search(r"constant-against-good +e: exact_match +0.25 \(a difference of -0.75, 95%.*good has 1", said)
