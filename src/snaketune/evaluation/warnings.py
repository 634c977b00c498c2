"""The warnings that go with an eval's scores: what a reader of them must know."""

import operator
from collections.abc import Container, Iterator
from typing import Any

from snaketune.config.spelling import spell
from snaketune.data.records import Row
from snaketune.evaluation import leaked_rows
from snaketune.evaluation.aggregate import ABSTAINED
from snaketune.evaluation.inputs import Evaluation
from snaketune.inference.client import CUT_OFF, EMPTY, REFUSED
from snaketune.models.resolved import ResolvedModel
from snaketune.rollouts import episode_stats
from snaketune.rollouts.trajectory import FAILED
from snaketune.scoring import unscored
from snaketune.scoring.metric import NOT_APPLICABLE, NOT_FINITE, built_in_metrics
from snaketune.system.files import read_json
from snaketune.system.user_code import user_function
from snaketune.terminal import count

FIGURES = (
    *("value", "low", "high", "n", "tokens", "baseline", "trivial", "blind", "classical", "agreement", "by"),
    *(ABSTAINED, CUT_OFF, EMPTY, REFUSED, *FAILED),
)
FAR_OFF, FEW_STEPS = 4, 50


def about_rows(model: ResolvedModel, entries: list[Row], earlier: list[Row], metrics: dict[str, Any]) -> list[str]:
    """Warn of rows that are unscored, faulty or leaked. `earlier` has the start's line for each of the entries."""
    found = []
    for metric, entry in metrics.items():
        plain = (*FIGURES, NOT_FINITE, *([] if user_function(metric) else [NOT_APPLICABLE]))
        if apart := {cause: number for cause, number in entry.items() if cause not in plain}:
            cure = unscored.cure(apart, metric)
            found.append(f"{metric} could not score some rows: {unscored.in_words(apart)}{cure and f'. {cure}'}")
        if place := next((each["place"] for each in entries if each["scores"].get(metric) == NOT_FINITE), None):
            found.append(f"{metric} has no value: it returned NaN or an infinity for {place}")
        elif entry["value"] is None and ABSTAINED in entry:
            found.append(f"{metric} has no value: the model abstains on every row")
        elif entry["value"] is None and user_function(metric):
            found.append(f"{metric} has no value: its `aggregate` gives none for these rows' totals")
    for fault in (EMPTY, REFUSED):
        if places := [entry["place"] for entry in entries if entry.get("fault") == fault]:
            found.append(
                f"{len(places):,} of the replies are {fault}, and are scored as they came (first: {places[0]})"
            )
    if failed := [entry for entry in entries if "failure" in entry]:
        found.append(
            f"the environment failed in {len(failed):,} of the episodes, which get the worst score "
            f"(first: {failed[0]['place']}: {failed[0]['failure']})"
        )
    lengths = ([(each.get("prompt_tokens"), each.get("tokens")) for each in side] for side in (entries, earlier))
    if operator.ne(*lengths) and not model.spec.new_tokens:
        found.append(
            "the model and its start read the rows differently, as when only one of them has thinking on. "
            "Set the model's `template_options`, which then hold for both"
        )
    return [*found, *leaked_rows.warnings(model, entries)]


def no_better_than_trivial(floors: dict[str, Any], lower_is_better: Container[str]) -> Iterator[str]:
    """Warn of each metric on which the model is not clearly ahead. `floors` has each metric's best trivial reply."""
    for metric, floor in floors.items():
        lead, lower, known = floor["lead"], metric in lower_is_better, built_in_metrics().get(metric)
        if known and known.trivially_met:
            is_perfect = len(floors) == 1 if known.needs_probability else floor["value"] == (not lower)
            if known.is_share and is_perfect:
                yield f"{floor['reply']} gets the best possible {metric}, so read that beside another metric"
        elif lead and (lead["noise"] or (lead["value"] < 0) != lower):
            side, scores = "below" if lower else "above", f"{floor['reply']} scores {floor['value']:.3f}"
            if lead["noise"]:
                yield f"{metric} is not clearly {side} trivial: {scores}"
            else:
                yield f"{metric} is clearly worse than trivial: {scores}"


def what_to_change(model: ResolvedModel, floors: dict[str, Any], lower_is_better: Container[str]) -> Iterator[str]:
    """Name the likeliest remedy for a trained model that is clearly ahead of trivial on no metric."""
    met = {name for name, metric in built_in_metrics().items() if metric.trivially_met}
    leads = {metric: floor["lead"] for metric, floor in floors.items() if floor["lead"] and metric not in met}
    is_ahead = (not lead["noise"] and (lead["value"] < 0) == (m in lower_is_better) for m, lead in leads.items())
    if not leads or not model.spec.data or any(is_ahead):
        return
    run, at = read_json(model.folder / "training.json"), f"models.{model.name}"
    rate, usual, steps = run.get("learning_rate"), run.get("default_learning_rate"), len(run["loss"])
    tuning = "try other values of `train.learning_rate`" if run["curves"] else "set `train.learning_rate: auto`"
    if rate is None and "learning_rate" not in model.spec.train:
        fix = f"it was trained at TRL's learning rate. To take snaketune's: snaketune run --force models/{model.name}"
    elif rate and "trials" not in run and not usual / FAR_OFF < rate < usual * FAR_OFF:
        fix = f"its learning rate of {spell(rate)} is far from the {spell(usual)} that suits it. Remove it, or {tuning}"
    elif steps < FEW_STEPS:
        length = "max_steps" if "max_steps" in model.spec.train else "num_train_epochs"
        fix = f"it trained for only {count(steps, 'step')}. Raise `train.{length}`, or add rows"
    elif "trials" not in run:
        fix = f"{tuning}, and check with `snaketune show {model.name}` that the right tokens are trained"
    else:
        fix = "its learning rate was tuned, so add rows, find wrong ones by `snaketune audit`, or take a larger base"
    yield f"{at} is not clearly better than a trivial reply: {fix}"


def worse_than_classical(leads: dict[str, Any], metrics: dict[str, Any], lower: Container[str]) -> Iterator[str]:
    """Warn of each metric on which the model is clearly behind. `leads` has its paired differences."""
    for metric, lead in leads.items():
        if lead and not lead["noise"] and (lead["value"] < 0) != (metric in lower):
            yield f"{metric} is clearly worse than classical: TF-IDF scores {metrics[metric]['classical']:.3f}"


def no_better_than_blind(leads: dict[str, Any], metrics: dict[str, Any], lower: Container[str]) -> Iterator[str]:
    """Warn if the model is clearly ahead of its blind score on no metric. `leads` has its paired differences."""
    known = {metric: lead for metric, lead in leads.items() if lead}
    if known and not any(not lead["noise"] and (lead["value"] < 0) == (m in lower) for m, lead in known.items()):
        score = metrics[metric := next(iter(known))]["blind"]
        yield f"the model may not use the images: with other rows' images, its {metric} is {score:.3f}"


def about_setup(given: Evaluation, metrics: Container[str], episodes: episode_stats.Tally) -> Iterator[str]:
    """Warn of rows that also chose the weights, of an environment's seeds, and of metrics that an endpoint lacks."""
    yield from _optimistic(given)
    yield from episode_stats.cautions(episodes)
    if not given.spec.benchmarks:
        for metric in (metric for metric in given.spec.metrics if metric not in metrics):
            reason = ", since it gives its label no probability" * built_in_metrics()[metric].needs_probability
            yield f"an endpoint has no {metric}{reason}"


def _optimistic(given: Evaluation) -> Iterator[str]:
    for model in given.model.ancestors:
        if not model.spec.is_steered or given.rows not in (model.datasets[name] for name in model.spec.data):
            continue
        if read_json(model.folder / "training.json").get("held_out", "test") == given.spec.split == "test":
            who = "the model" if model is given.model else f"its ancestor {model.name}"
            yield (
                f"the scores are optimistic: these test rows also chose the weights of {who}. "
                f"To train it with validation rows: snaketune run --force models/{model.name}"
            )
