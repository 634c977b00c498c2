"""`learning_rate: auto`: begins the run at a few rates, and goes on with the one that does best on validation rows.

A trial is the run's own first part, with the whole run's schedule. So the best one is not made again, and the result
is that of a run which was given its rate.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from snaketune.config.spelling import spell
from snaketune.errors import Interrupted, UserError
from snaketune.models.resolved import ResolvedModel
from snaketune.system import signals
from snaketune.system.files import discard, read_json, write_json
from snaketune.terminal import count, say
from snaketune.training import checkpoints, defaults

Trial = dict[str, Any]
"""A `learning_rate`, and after its `steps` and `seconds` the `loss` on so many `rows`; None if it was not finite."""

FILE, BEST = "trials.json", "best-trial"
"""In the work folder: the trials that are over, and the best one's checkpoints while another runs."""
STEP, MOST = 2, 5
"""The ratio of neighbouring rates, and the most that are tried."""
SHARE = 1 / 8
"""Of the run's steps. The four trials that may be dropped then cost half a run."""
EARLY_LEAD = 0.05
"""The share of the loss by which each doubling of the chosen rate must win. A smaller lead is soon lost again."""
TRAINED_PER_MEASURED, FEWEST_ROWS, MOST_ROWS = 16, 16, 1024
"""A trial is measured on a row for each 16 that the run trains on. At half the cost, five take a sixth of a run."""


def steps_of(whole_run: int) -> int:
    return math.ceil(SHARE * whole_run)


def measured(batches: list[list[int]], rows_trained: int) -> list[list[int]]:
    """Take evenly spaced batches of the validation rows, as many as a trial can afford."""
    rows = min(max(rows_trained // TRAINED_PER_MEASURED, FEWEST_ROWS), MOST_ROWS)
    count = min(len(batches), math.ceil(rows / len(batches[0])))
    return [batches[number * len(batches) // count] for number in range(count)]


def best(trials: list[Trial]) -> float | None:
    """Give the rate with the lowest loss, allowing for a higher one's early lead. None if no trial has a loss."""

    def judged(trial: Trial) -> float:
        doublings = max(0, math.log2(trial["learning_rate"] / trials[0]["learning_rate"]))
        return trial["loss"] + EARLY_LEAD * doublings * abs(trial["loss"])

    return min((trial for trial in trials if trial["loss"] is not None), key=judged, default={}).get("learning_rate")


def next_rate(first: float, trials: list[Trial]) -> float | None:
    """Give an untried neighbour of the best rate. None once both are worse, or enough were tried."""
    if not trials:
        return first
    tried, leader = [trial["learning_rate"] for trial in trials], best(trials)
    neighbours = [leader * STEP, leader / STEP] if leader else [min(tried) / STEP**2]
    return next((rate for rate in neighbours if rate not in tried and len(tried) < MOST), None)


def runs(model: ResolvedModel, work: Path) -> Iterator[ResolvedModel]:
    """Yield each trial that is still to be trained, and then the run itself, with its checkpoints put into `work`."""
    while True:
        trials = _over(work)
        first = trials[0]["learning_rate"] if trials else model.chosen["learning_rate"]
        untried, leader = next_rate(first, trials), best(trials)
        if not (rate := untried or leader):
            raise UserError(
                f"models.{model.name}: the loss was not finite at any learning rate from {spell(first)} down to "
                f"{spell(trials[-1]['learning_rate'])}. Check the base's weights."
            )
        _arrange(work, rate, leader)
        own = defaults.with_chosen(model, model.chosen | {"learning_rate": rate})
        yield replace(own, trials=trials, is_trial=bool(untried))
        if not untried:
            return
        if signals.asked("stop", work):
            raise Interrupted("stopped on request, after a trial. The same command resumes from there.")


def record(model: ResolvedModel, work: Path, figures: Trial) -> None:
    """Note the end of a trial."""
    rate, loss = model.chosen["learning_rate"], figures["loss"]
    write_json(work / FILE, [*model.trials, {"learning_rate": rate} | figures])
    found = "the loss is not finite" if loss is None else f"validation loss {loss:.3f}"
    say(f"learning rate {spell(rate)}: {found} after {count(figures['steps'], 'step')}")


def begun(work: Path) -> dict[str, Any] | None:
    """Read the listing of a run's newest checkpoint, also between two trials."""
    newest = checkpoints.newest(work) or checkpoints.newest(work / BEST)
    return checkpoints.listing(newest) if newest else None


def _over(work: Path) -> list[Trial]:
    """List the finished trials. A job on another machine is sent checkpoints alone, so each lists the earlier ones."""
    noted = read_json(work / FILE) if (work / FILE).exists() else []
    return max(noted, (begun(work) or {}).get("trials", []), key=len)


def _arrange(work: Path, running: float, leader: float | None) -> None:
    """Leave in `work` the checkpoints of the rate that runs next, put the best one's aside, and delete the rest."""
    (work / BEST).mkdir(exist_ok=True)
    found = [*checkpoints.under(work), *checkpoints.under(work / BEST)]
    rates = {each: listing["chosen"]["learning_rate"] for each in found if (listing := checkpoints.listing(each))}
    kept = {each: rate for each, rate in rates.items() if rate in (running, leader)}
    for checkpoint in set(found) - kept.keys():
        discard(checkpoint)
    for checkpoint, rate in kept.items():
        checkpoint.rename((work if rate == running else work / BEST) / checkpoint.name)
