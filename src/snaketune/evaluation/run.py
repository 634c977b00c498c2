"""Runs an eval: scores a saved model, or the one that it started from, on a dataset's test rows or on benchmarks."""

import gc
import shutil
import tempfile
from dataclasses import replace
from itertools import compress
from pathlib import Path
from typing import Any

from snaketune.data import splits
from snaketune.data.records import Row
from snaketune.data.rows import VALIDATION, has_turns, held_out_splits, refuse_playing
from snaketune.data.splits import drawn_validation
from snaketune.errors import UserError
from snaketune.evaluation import (
    aggregate,
    baseline,
    blind,
    endpoints,
    formatting,
    judge_agreement,
    leaked_rows,
    predict,
    row_selection,
    run_model,
    scores,
    table,
    trivial,
)
from snaketune.evaluation.inputs import Choosing, Evaluation
from snaketune.inference.saved_model import tokenizer_for, weights_for
from snaketune.rollouts import episode_stats
from snaketune.scoring.metric import built_in_metrics
from snaketune.system.files import write_json
from snaketune.terminal import say


def evaluate(given: Evaluation, out: Path) -> None:
    """Score a model into the empty folder `out`, and on validation rows too if a release chooses by this eval."""
    found = _score(given, out)
    say(", ".join(f"{metric} {formatting.shown(entry['value'])}" for metric, entry in found.items()))
    if given.chooses and VALIDATION in held_out_splits(given.rows):
        (out / VALIDATION).mkdir()
        _score(replace(given.for_choice(), baseline=given.baseline and given.baseline / VALIDATION), out / VALIDATION)
    elif given.chooses and given.choosing and (given.model.folder / drawn_validation.RECORD).exists():
        try:
            _on_drawn_rows(given, given.choosing, out / VALIDATION)
        except UserError as error:
            raise UserError(
                f"{error}\nThese rows of '{given.choosing.draw.folder.name}' were held out for `best`, since "
                f"'{given.spec.data}' has no validation rows. To choose on others, give it `split.validation` or "
                "`source.validation`."
            ) from None


def _on_drawn_rows(given: Evaluation, choosing: Choosing, out: Path) -> None:
    """Score the rows that the model held out to be chosen by. Nothing, if it or an ancestor trained on them."""
    draw = choosing.draw
    with tempfile.TemporaryDirectory(dir=out.parent.parent) as scratch:
        rows, before = draw.folder, None
        if draw.is_needed:
            if leaked_rows.trained_on_any(given.model, inputs := draw.inputs()):
                return
            (rows := Path(scratch, draw.folder.name)).mkdir()
            shutil.copyfile(draw.folder / "summary.json", rows / "summary.json")
            drawn_validation.add_validation(draw.folder, inputs, rows)
        given = given.for_choice(metrics=choosing.metrics)
        given = replace(given, dataset=choosing.dataset, rows=rows, baseline=None, choosing=None)
        if "preference_accuracy" in choosing.metrics:  # it is measured from the start
            (before := Path(scratch, ".start")).mkdir()
            _score(given, before)
        out.mkdir()
        _score(replace(given, baseline=before, alone=True), out)


def _score(given: Evaluation, out: Path) -> dict[str, Any]:
    """Write one result into `out`, and return its metrics."""
    if given.baseline and not given.model.spec.data:  # it is its own start
        shutil.copyfile(given.baseline / table.PREDICTIONS, out / table.PREDICTIONS)
        start = table.ResultTable(given.baseline)
        metrics, summary = start.metrics, start.summary
    else:
        metrics, summary = (_on_benchmarks if given.spec.benchmarks else _on_rows)(given, out)
    if not given.is_of_start:
        lower = sorted({*summary["lower_is_better"], *given.spec.lower_is_better})
        summary |= {"split": given.spec.split, "lower_is_better": lower}
    if given.baseline and not given.alone:
        baseline.compare(given, out, metrics, summary)
        for warning in summary["warnings"]:
            say(f"warning: {warning}")
    write_json(out / table.SUMMARY, summary)
    write_json(out / table.METRICS, metrics)
    return metrics


def _on_benchmarks(given: Evaluation, out: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    from snaketune.evaluation import benchmarks

    weights = weights_for(given.model, bool(given.baseline))
    return benchmarks.run(given, weights, tokenizer_for(given.model, bool(given.baseline), []), out)


def _on_rows(given: Evaluation, out: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    asked = row_selection.for_run(given)
    if not any(has_turns(turn.row) for turn in asked):
        refuse_playing(f"evals.{given.name}", given.spec.playing)
    earlier = baseline.start_rows(given.baseline, map(_identity, asked)) if given.baseline else []
    is_remote = given.model.spec.endpoint
    every = [*asked, *(shuffled := blind.shuffled(given, asked)).values()]
    if shuffled:
        say(f"for the blind score, {len(shuffled):,} of the rows are also asked with another row's image")
    prepared, encode, parameters = run_model.endpoint(given, every) if is_remote else run_model.local(given, every, out)
    prepared, blinded = prepared[: len(asked)], dict(zip(shuffled, prepared[len(asked) :], strict=True))
    if not given.alone and not any("trivial" in entry for entry in earlier if "transcript" in entry):
        trivial.play(f"evals.{given.name}", given.spec, prepared, encode)
    gc.collect()  # a reward model or a judge may need the model's place
    predict.compare_with_start(prepared, [entry.get("margin") for entry in earlier], given.model.is_reward_model)
    if given.model.spec.endpoint:
        given = replace(given, spec=given.spec.model_copy(update={"metrics": endpoints.metrics(given.spec)}))
    entries, metrics = scores.entries(given, prepared, None if given.alone else encode, earlier), given.spec.metrics
    scores.add_blind(given, asked, blinded, entries)
    for entry in entries if given.model.spec.endpoint else ():
        entry.get("trivial", {}).pop("length", None)  # it counts tokens
    if given.baseline and not given.alone:
        for entry in compress(entries, leaked_rows.trained_on(given, [turn.row for turn in asked])):
            entry["leaked"] = True
    if earlier:
        baseline.restate_loss(earlier, entries)
        for entry, start in zip(entries, earlier, strict=True):
            entry["start"] = start["scores"]
    table.write_rows(entries, out)
    lower = [name for name, metric in built_in_metrics().items() if metric.lower_is_better and name in metrics]
    summary: dict[str, Any] = {"parameters": parameters, "lower_is_better": lower} | aggregate.confusion(entries)
    summary["scales"] = {metric: ends for metric in metrics if (ends := scores.range_of(given, metric, prepared))}
    if episodes := episode_stats.tally(case.trajectory for case in prepared):
        say(episode_stats.describe(episodes))
        summary["episodes"] = episodes
    found = {metric: aggregate.summarize(given.name, entries, metric) for metric in metrics}
    if not given.alone:
        _add_agreement(given, asked, entries, found, summary)
    return found, summary


def _identity(turn: row_selection.EvalTurn) -> Row:
    return {"place": turn.place, "turn": turn.number, "prompt_digest": splits.prompt_digest(turn.row)}


def _add_agreement(
    given: Evaluation,
    asked: list[row_selection.EvalTurn],
    entries: list[Row],
    metrics: dict[str, Any],
    summary: dict[str, Any],
) -> None:
    """Add how often each judge agrees with the rows' own labels."""
    rows = [(turn.place, turn.row, entry["group"]) for turn, entry in zip(asked, entries, strict=True) if turn.is_last]
    for name, judge in given.judges.items():
        if judge.rubric and name in metrics:
            summary.setdefault("judges", {})[name] = agrees = judge_agreement.measure(name, judge, rows)
            metrics[name] |= {"agreement": agrees["value"]} if agrees else {}
