"""Choices are made on validation rows, and the test rows stay for the gates."""

import random
import shutil
from pathlib import Path

import pytest
import tiny
from datasets import Dataset, DatasetDict
from workspaces import crash, model

from snaketune import workflow
from snaketune.build import runner
from snaketune.config.evals import EarlyStopping
from snaketune.data.rows import read_rows
from snaketune.data.splits import drawn_validation, prompt_digest
from snaketune.errors import UserError
from snaketune.evaluation import gates, scores
from snaketune.rollouts.trajectory import STEP_RAISED
from snaketune.scoring.metric import ScoreSpec
from snaketune.scoring.unscored import ScoreColumn
from snaketune.workflow import end_of_run

SIDES = ("train", "validation", "test")
LOSS = {"e": {"data": "chat"}}


def lines(side, name="chat"):
    return Path(f"results/datasets/{name}/{side}.jsonl").read_text().splitlines()


@pytest.mark.parametrize("seed", range(6))
def test_adding_validation_rows_moves_no_test_row(workspace, seed):
    draw = random.Random(seed)
    tiny.write_rows(Path("chat.jsonl"), [row | {"shop": draw.randrange(40)} for row in tiny.rows(200, seed)])
    split = {"test": draw.uniform(0.05, 0.4), "seed": seed} | ({"group_by": "shop"} if seed % 2 else {})
    workspace.build(datasets={"chat": {"source": "chat.jsonl", "split": split}})
    train, test = lines("train"), lines("test")
    workspace.build(
        datasets={"chat": {"source": "chat.jsonl", "split": split | {"validation": draw.uniform(0.1, 0.4)}}}
    )
    assert (lines("test"), sorted(lines("train") + lines("validation"))) == (test, sorted(train))
    shops = [{row["shop"] for row in read_rows(Path(f"results/datasets/chat/{side}.jsonl"))} for side in SIDES]
    assert lines("validation") and (not seed % 2 or sum(map(len, shops)) == len(set.union(*shops)))


def test_a_source_brings_its_own_validation_rows(workspace):
    rows = {side: [{"prompt": f"{side} {n}", "completion": "x"} for n in range(9)] for side in SIDES}
    DatasetDict({side: Dataset.from_list(each) for side, each in rows.items()}).save_to_disk("three")
    DatasetDict({side: Dataset.from_list(rows[side]) for side in SIDES[:2]}).save_to_disk("two")
    files = {side: tiny.write_rows(Path(f"{side}.jsonl"), each).name for side, each in rows.items()}
    datasets = {"three": {"source": "three"}, "two": {"source": "two"}, "files": {"source": files}}
    datasets["more"] = {"source": {"train": "two", "validation": files["test"]}}
    workspace.build(
        datasets=datasets | {"drawn": {"environment": "medication", "episodes": {"train": 4, "validation": 2}}}
    )
    for name in ("three", "files"):
        assert [sum(f"{side} " in line for line in lines(side, name)) for side in SIDES] == [9, 9, 9]
    assert lines("test", "more") == lines("test", "two")
    assert "validation 0" in lines("test", "two")[0] and not Path("results/datasets/two/validation.jsonl").exists()
    assert [row["seed"] for row in read_rows(Path("results/datasets/drawn/validation.jsonl"))] == [47, 48]


def test_training_rows_with_a_held_out_prompt_can_be_removed(workspace):
    tiny.write_rows(Path("chat.jsonl"), [{"prompt": f"red {n % 50}", "completion": f"{n}"} for n in range(100)])
    workspace.config["datasets"]["chat"]["split"] |= {"by": "row", "drop_leaks": False}
    workspace.build()
    before, test = workspace.read("datasets/chat/summary.json"), lines("test")
    workspace.config["datasets"]["chat"]["split"]["drop_leaks"] = True
    workspace.build()
    after = workspace.read("datasets/chat/summary.json")
    assert (after["leaks"]["exact"], after["leaks_removed"], lines("test")) == (0, before["leaks"]["exact"], test)
    places = Path("results/datasets/chat/train.places").read_text().split()
    replies = [row["messages"][-1]["content"] for row in read_rows(Path("results/datasets/chat/train.jsonl"))]
    assert (
        places == [f"chat.jsonl:{int(reply) + 1}" for reply in replies]
        and len(places) == after["train"] < before["train"]
    )


@pytest.fixture
def noise(workspace):
    """Replies that nothing foretells: a model learns which words occur, and then only the training rows by heart."""
    draw = random.Random(0)
    rows = [{"prompt": f"{n} red", "completion": " ".join(draw.choices(tiny.WORDS, k=4))} for n in range(40)]
    tiny.write_rows(Path("chat.jsonl"), rows)
    workspace.config["datasets"]["chat"]["split"]["validation"] = 0.3
    return workspace


OVERFITS = {"max_steps": 200, "learning_rate": 0.01, "lr_scheduler_type": "constant"}


@pytest.mark.parametrize("late", [False, True])
def test_a_run_that_overfits_stops_and_keeps_its_best_step_also_after_a_kill(noise, at_step, late):
    stopping = {"early_stopping": {"patience": 3, "every": 4}}
    noise.build(models={"whole": model(OVERFITS, **stopping)}, evals={"v": {"data": "chat", "split": "validation"}})
    run = noise.read("models/whole/training.json")
    best = min(run["checks"], key=lambda check: check["value"])
    assert (run["kept_step"], len(run["loss"]), run["held_out"]) == (best["step"], best["step"] + 12, "validation")
    assert (
        run["checks"][-1]["value"]
        > best["value"]
        == pytest.approx(noise.read("evals/v/whole/metrics.json")["loss"]["value"], abs=1e-4)
    )

    at_step(best["step"] + (11 if late else -1), crash)
    killed = {"killed": model(OVERFITS, save_minutes=1e-9 if late else 15, **stopping)}
    shutil.rmtree("results/models")
    Path("snaketune.lock").unlink()
    with pytest.raises(KeyboardInterrupt):
        noise.build(models=killed, evals={})
    noise.build()
    again = noise.read("models/killed/training.json")
    assert again["resumed_from_step"] > 0
    assert [again[key] for key in ("checks", "kept_step", "loss")] == [
        run[key] for key in ("checks", "kept_step", "loss")
    ]
    noise.build(evals={"v": {"data": "chat", "split": "validation"}})
    assert noise.read("evals/v/killed/metrics.json")["loss"]["value"] == pytest.approx(best["value"], abs=1e-4)


@pytest.mark.parametrize(
    ("method", "metric"),
    [
        ("sft", "exact_match"),
        ("sft", "label_accuracy"),
        ("dpo", "preference_accuracy"),
        ("dpo", "loss"),
        ("grpo", "length"),
    ],
)
def test_any_metric_stops_any_method_and_equals_the_evals(workspace, method, metric):
    words = [{"prompt": f"{n} {word}", "completion": word} for n in range(30) for word in ("red", "blue")]
    tiny.write_rows(Path("chat.jsonl"), tiny.pairs() if method == "dpo" else words)
    workspace.config["datasets"]["chat"]["split"]["validation"] = 0.25
    how = {} if metric == "loss" else {"max_new_tokens": 4}
    grpo = {"num_generations": 4, "max_completion_length": 4, "max_steps": 4} if method == "grpo" else {}
    settings = {"method": method, "early_stopping": {"metric": metric, "patience": 2, "every": 2 if grpo else 8} | how}
    settings |= {"rewards": ["word_count"]} if grpo else {}
    spec = {"data": "chat", "split": "validation", "metrics": [metric]} | how
    workspace.build(models={"m": model({"max_steps": 40} | grpo, **settings)}, evals={"v": spec})
    run = workspace.read("models/m/training.json")
    best = (min if metric == "loss" else max)(run["checks"], key=lambda check: check["value"])
    assert run["kept_step"] == best["step"]
    assert metric == "loss" or workspace.read("evals/v/m/metrics.json")[metric]["value"] == pytest.approx(best["value"])


def test_a_sweeps_winner_is_chosen_on_validation_rows_and_gated_on_test_rows(workspace):
    release = {
        "model": ["a", "b"],
        "best": {"eval": "e", "metric": "loss"},
        "require": {"eval": "e", "metric": "loss", "max": 9},
    }
    steered = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "load_best_model_at_end": True}
    workspace.build(
        models={"a": model({"max_steps": 1}), "b": model(steered)},
        evals={"e": {"data": "chat"}},
        releases={"r": release},
    )
    files = {name: Path(f"results/evals/e/{name}/predictions.jsonl") for name in ("a", "a/validation", "b/validation")}
    asked = {name: {entry["place"] for entry in read_rows(file)} for name, file in files.items()}
    training = set(Path("results/datasets/chat/train.places").read_text().split())
    assert asked["a/validation"] == asked["b/validation"] < training and not asked["a"] & training
    assert workspace.read("models/a/drawn.json")["rows"] == len(asked["a/validation"]) > 5
    run, verdict = workspace.read("models/b/training.json"), workspace.read("gates.json")["r"]
    on_drawn = workspace.read("evals/e/b/validation/metrics.json")["loss"]["value"]
    assert run["test_loss"][-1]["loss"] == pytest.approx(on_drawn, abs=1e-4) == verdict["best"]["values"]["b"]
    for text in (end_of_run.summary(workflow.plan()), Path("results/report.html").read_text()):
        assert "optimistic" not in text and "b is the best of 2 by e: loss on the validation rows (a " in text

    workspace.config["datasets"]["chat"]["split"]["validation"] = 0.25
    workspace.build()
    assert "optimistic" not in Path("results/report.html").read_text()
    run, verdict = workspace.read("models/b/training.json"), workspace.read("gates.json")["r"]
    on_validation, on_test = (
        workspace.read(f"evals/e/b/{part}metrics.json")["loss"]["value"] for part in ("validation/", "")
    )
    assert run["test_loss"][-1]["loss"] == pytest.approx(on_validation, abs=1e-4) != on_test
    assert (verdict["model"], verdict["gates"][0]["value"]) == ("b", on_test)
    spec, file = workflow.plan().config.releases["r"], Path("results/evals/e/a/validation/predictions.jsonl")
    tiny.write_rows(file, [entry | {"scores": {"loss": 0.1}} for entry in read_rows(file)])
    assert gates.chosen(spec) == "a"


def test_drawn_rows_are_learnt_neither_by_a_model_nor_by_its_parent_also_after_a_kill(workspace, at_step):
    """The same models, on a file without those rows, come out the same."""
    release = {"model": ["a", "b"], "best": {"eval": "e", "metric": "loss"}}
    models = {"p": model(), "a": model({"save_steps": 1}, parent="p"), "b": model({"max_steps": 1})}
    workspace.make("datasets/chat", "tokens/p", "models/p", models=models, evals=LOSS, releases={"r": release})
    at_step(3, crash)
    with pytest.raises(KeyboardInterrupt):
        workspace.make("tokens/a", "models/a")
    workspace.make("models/a", releases={})
    assert workspace.read("models/a/training.json")["resumed_from_step"] == 2
    held, weights = drawn_validation.held_out_by(Path("results/models/a")), workspace.weights("a")
    rest = [row for row in read_rows(Path("results/datasets/chat/train.jsonl")) if prompt_digest(row) not in held]
    assert 0 < len(rest) < len(lines("train"))
    tiny.write_rows(Path("rest.jsonl"), rest)
    workspace.build(datasets={"chat": {"source": "rest.jsonl", "split": {"test": 0}}}, evals={})
    assert workspace.weights("a") == weights and not Path("results/models/a/drawn.json").exists()


@pytest.mark.slow
def test_models_that_were_trained_before_a_choice_stay_current_and_it_is_called_optimistic(workspace):
    workspace.build(models={"a": model({"max_steps": 1}), "b": model()}, evals=LOSS)
    done = workspace.build(releases={"r": {"model": ["a", "b"], "best": {"eval": "e", "metric": "loss"}}})
    assert done == ["gates", "releases/r", "report"]
    assert "optimistic: the same rows chose b among 2 models" in end_of_run.summary(workflow.plan())
    plan = workflow.plan()
    for name in "ab":
        runner.run(plan.config, plan.stages[f"models/{name}"], force=True)
        workspace.build()
        assert ("optimistic" in end_of_run.summary(workflow.plan())) == (name == "a")


def test_an_eval_of_test_rows_alone_chooses_on_rows_of_the_models_own_data(workspace):
    """Those lack the column by which the eval's rows are grouped, and which its other metric reads."""
    Path("mine.py").write_text("def score(shop):\n    return shop\n")
    tiny.write_rows(Path("other.jsonl"), [row | {"shop": n} for n, row in enumerate(tiny.rows(12, seed=1))])
    workspace.config["datasets"]["other"] = {"source": "other.jsonl", "split": {"test": 1, "group_by": "shop"}}
    release = {"model": ["a", "b"], "best": {"eval": "e", "metric": "loss"}}
    spec = {"data": "other", "metrics": ["loss", "mine.py:score"], "max_new_tokens": 1}
    workspace.build(models={"a": model({"max_steps": 1}), "b": model()}, evals={"e": spec}, releases={"r": release})
    places = [entry["place"] for entry in read_rows(Path("results/evals/e/a/validation/predictions.jsonl"))]
    assert workspace.read("gates.json")["r"]["best"]["split"] == "validation" and places[0].startswith("chat.jsonl")
    release["best"]["metric"] = "mine.py:score"
    with pytest.raises(UserError, match="rows of 'chat' were held out for `best`.*give it `split.validation`"):
        workspace.build()


@pytest.mark.parametrize("seed", range(4))
def test_a_draw_takes_whole_groups_and_a_bounded_share(workspace, seed):
    draw = random.Random(seed)
    size = (30, 300, 1000, 6000)[seed]
    rows = [{"prompt": f"{n}", "completion": "x", "shop": draw.randrange(size // 3)} for n in range(size)]
    tiny.write_rows(Path("chat.jsonl"), rows)
    workspace.build(datasets={"chat": {"source": "chat.jsonl", "split": {"test": 0}}})
    inputs = drawn_validation.Draw(Path("results/datasets/chat"), "shop", seed).inputs()
    sides = [set(), set()]
    for row in read_rows(Path("results/datasets/chat/train.jsonl")):
        sides[prompt_digest(row) in inputs].add(row["shop"])
    assert not sides[0] & sides[1] and 0 <= len(inputs) - (7.5, 30, 100, 500)[seed] < 10


def test_early_stopping_keeps_no_step_that_was_scored_on_fewer_rows(workspace):
    Path("mine.py").write_text(
        "def score(completions):\n"
        "    import pathlib\n"
        "    with pathlib.Path('calls').open('a') as file:\n        file.write('.')\n"
        "    first = pathlib.Path('calls').read_text() == '.'\n"
        "    return [1.0] + [None] * (len(completions) - 1) if first else [0.5] * len(completions)\n"
    )
    stopping = {"metric": "mine.py:score", "every": 2, "max_new_tokens": 1}
    workspace.build(models={"m": model(early_stopping=stopping)})
    run = workspace.read("models/m/training.json")
    assert ([check["value"] for check in run["checks"]], run["kept_step"]) == ([1, 0.5], 4)
    assert run["held_out"] == "validation"


def test_a_failed_episode_is_the_worst_for_early_stopping_by_a_count_of_faults():
    spec = EarlyStopping(metric="mine.py:faults", lower_is_better=True).as_eval("chat")
    faults = ScoreSpec("mine.py:faults", {}, 30, weight=scores.direction_of(spec, "mine.py:faults"))
    assert ScoreColumn(faults, None, [], [0, 3, STEP_RAISED]).with_faults_at_worst() == [0, 3, 3]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"early_stopping": {"metric": "exact_mach"}}, "Did you mean 'exact_match'"),
        ({"early_stopping": {"limit": 5}}, "has no effect on `loss`"),
        ({"early_stopping": True, "train": {"load_best_model_at_end": True}}, "already keeps the best step"),
        ({"early_stopping": True, "method": "grpo", "rewards": ["length"]}, "Name one of its rewards"),
        ({"method": "grpo", "rewards": ["false_calls"]}, "Give a weight below 0"),
    ],
)
def test_a_way_to_stop_or_reward_that_cannot_work_is_refused(workspace, settings, message):
    workspace.write(models={"m": model(**settings)})
    with pytest.raises(UserError, match=message):
        workflow.plan()
