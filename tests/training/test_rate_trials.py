import itertools
import math
import random
import re
import signal
from pathlib import Path

import pytest
import tiny
from workspaces import model

from snaketune import workflow
from snaketune.cli import main
from snaketune.errors import Interrupted, UserError
from snaketune.system import signals
from snaketune.system.files import discard
from snaketune.training import rate_trials
from snaketune.training.gradients import Gradients
from snaketune.training.loop import TrainLoop

AUTO = {"learning_rate": "auto", "max_steps": 12}
SLOW = pytest.mark.slow


@pytest.fixture
def space(workspace):
    workspace.config["datasets"]["chat"]["split"] = {"test": 0.1, "validation": 0.2}
    return workspace


def searched(loss_of):
    trials = []
    while rate := rate_trials.next_rate(1e-3, trials):
        trials.append({"learning_rate": rate, "loss": loss_of(rate)})
    return trials


@pytest.mark.unit
def test_the_search_ends_at_the_best_rate_that_it_can_reach():
    draw = random.Random(0)
    for _ in range(200):
        ideal, ceiling = 1e-3 * 2 ** draw.uniform(-2.4, 3.4), draw.choice([1, 1, 3e-3])

        def loss_of(rate, ideal=ideal, ceiling=ceiling):
            return abs(math.log(rate / ideal)) if rate < ceiling else None

        trials, reachable = searched(loss_of), [1e-3 * 2**n for n in range(-2, 4) if 1e-3 * 2**n < ceiling]
        assert loss_of(rate_trials.best(trials)) <= 1.06 * min(map(loss_of, reachable))
        assert 3 <= len({trial["learning_rate"] for trial in trials}) == len(trials) <= 5
    assert rate_trials.best(searched(lambda rate: rate if rate < 1e-4 else None)) < 1e-4


@pytest.mark.unit
@pytest.mark.parametrize(("losses", "rate"), [((1, 0.97, 1.1), 1e-3), ((1, 0.9, 1.1), 2e-3), ((1, 0.97, 0.99), 5e-4)])
def test_a_higher_rate_must_win_clearly(losses, rate):
    trials = [{"learning_rate": each, "loss": loss} for each, loss in zip((1e-3, 2e-3, 5e-4), losses, strict=True)]
    assert rate_trials.best(trials) == rate


@pytest.mark.unit
def test_a_trial_is_measured_on_rows_from_all_over_the_split():
    batches = [list(range(first, first + 8)) for first in range(0, 80_000, 8)]
    assert [len(rate_trials.measured(batches, rows)) for rows in (10, 2560, 10**7)] == [2, 20, 128]
    assert rate_trials.measured(batches, 2560)[-1][0] == 76_000
    assert rate_trials.measured(batches[:1], 10**7) == batches[:1]


@pytest.mark.parametrize(
    "settings",
    [
        {"lora": {"lora_dropout": 0.1}},
        pytest.param({}, marks=SLOW),
        pytest.param({"early_stopping": {"every": 1, "patience": 20}}, marks=SLOW),
        *(pytest.param({"method": method}, marks=SLOW) for method in ("dpo", "kto", "reward", "orpo")),
    ],
)
def test_the_result_is_that_of_a_run_at_the_best_trials_rate(space, settings, capsys):
    if "method" in settings:
        tiny.write_rows(Path("chat.jsonl"), tiny.pairs())
    space.write(models={"m": model(AUTO, **settings)})
    assert main(["check"]) == 0
    assert "chosen: learning_rate by trials from " in capsys.readouterr().out
    space.build()
    training = space.read("models/m/training.json")
    rate, trials = training["learning_rate"], training["trials"]
    assert rate == rate_trials.best(trials)
    assert {trial["steps"] for trial in trials} == {2}
    assert (len(training["loss"]), training["resumed_from_step"], training["held_out"]) == (12, 0, "validation")
    assert "Validation loss after 2 steps" in Path("results/report.html").read_text()
    space.build(models=space.config["models"] | {"fixed": model(AUTO | {"learning_rate": rate}, **settings)})
    assert space.weights("m") == space.weights("fixed")


@pytest.fixture
def steps_made(monkeypatch):
    """Counts the steps of all trials and runs, and calls `at[n]` as the nth begins."""
    made, at, own = itertools.count(1), {}, TrainLoop.train_step

    def train_step(loop):
        at.pop(next(made), lambda: None)()
        return own(loop)

    monkeypatch.setattr(TrainLoop, "train_step", train_step)
    return made, at


def kill():
    raise KeyboardInterrupt


def test_it_resumes_within_a_trial_between_two_and_after_them(space, steps_made, at_step):
    made, at = steps_made
    space.build(models={"whole": model(AUTO, lora={})})
    unbroken = next(made) - 1
    assert unbroken == 12 + 2 * (len(space.read("models/whole/training.json")["trials"]) - 1)
    kills = {3: kill, 4: lambda: signal.raise_signal(signal.SIGTERM), unbroken - 7: kill}
    at |= {unbroken + 1 + step: action for step, action in kills.items()}
    for _ in kills:
        with pytest.raises((KeyboardInterrupt, Interrupted)):
            space.build(models={"m": model(AUTO | {"max_grad_norm": 1 + 1e-12}, lora={})})
        signals.answered("stop", Path())  # as in a new process
    space.build()
    assert space.weights("m") == space.weights("whole")
    assert next(made) - 2 <= 2 * unbroken + 3


@SLOW
def test_it_goes_on_from_a_checkpoint_alone_as_on_another_machine(space, steps_made):
    space.build(models={"whole": model(AUTO, lora={})})
    made, at = steps_made
    at[next(made) + 6] = kill
    with pytest.raises(KeyboardInterrupt):
        space.build(models={"m": model(AUTO | {"max_grad_norm": 1 + 1e-12, "save_steps": 1}, lora={})})
    (work,) = Path(".snaketune/work/models/m").iterdir()
    for name in (rate_trials.FILE, rate_trials.BEST):
        discard(work / name)
    space.build()
    assert space.weights("m") == space.weights("whole")


@SLOW
def test_a_trial_that_was_over_but_not_yet_measured_resumes(space, monkeypatch):
    tiny.write_rows(Path("chat.jsonl"), tiny.pairs())
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(rate_trials, "record", lambda *_: kill())
        space.build(models={"m": model(AUTO | {"max_steps": 1}, method="dpo")})
    space.build()
    assert len(space.read("models/m/training.json")["trials"]) >= 3


def test_a_rate_that_diverges_is_dropped_and_validation_rows_are_drawn(workspace, monkeypatch):
    own, ceiling = Gradients.accumulate, 1.5e-4

    def accumulate(gradients, step):
        return own(gradients, step) * (math.nan if gradients.run.args.learning_rate > ceiling else 1)

    monkeypatch.setattr(Gradients, "accumulate", accumulate)
    workspace.build(models={"m": model(AUTO | {"max_steps": 2})})
    training = workspace.read("models/m/training.json")
    assert (training["trials"][0]["loss"], training["learning_rate"], training["held_out"]) == (
        None,
        1e-4,
        "validation",
    )
    ceiling = 0
    with pytest.raises(UserError, match="not finite at any learning rate from 2e-4 down to"):
        workspace.build(models={"m": model(AUTO | {"max_steps": 1})})


@SLOW
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_two_processes_choose_as_one_does(space, strategy):
    space.build(models={"one": model(AUTO)})
    space.write(models={"two": model(AUTO, resources={"gpu": 2, "strategy": strategy})})
    space.run("snakemake", "-R", "train_two", "--cores", "1", "--resources", "gpu=2")
    one, two = (space.read(f"models/{name}/training.json") for name in ("one", "two"))
    assert (two["processes"], two["learning_rate"]) == (2, one["learning_rate"])
    assert two["loss"] == pytest.approx(one["loss"], rel=1e-3)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (model(AUTO, method="grpo", rewards=["length"]), "`auto` goes by the loss on held-out rows, which GRPO lacks"),
        (model({"learning_rate": "atuo"}), "should be a number or `auto`, not 'atuo'"),
    ],
)
def test_what_cannot_be_tried_is_refused(workspace, settings, words):
    workspace.write(models={"m": settings})
    with pytest.raises(UserError, match=re.escape(words)):
        workflow.plan()
