"""The evaluation stages: a saved model, or the one that it started from, on a dataset's test rows or on benchmarks."""

import gc
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from snaketune import compat, tasks
from snaketune.asking import door_to
from snaketune.asking.door import Question
from snaketune.asking.episodes import Player
from snaketune.asking.local import Local
from snaketune.asking.local import tokenizer_for as tokenizer_for
from snaketune.data.rows import VALIDATION, has_turns, held_out_sides, placed_rows, read_rows, refuse_playing
from snaketune.evaluation import (
    agreement,
    cases,
    cautions,
    endpoints,
    figures,
    playing,
    predict,
    results,
    scores,
    trivial,
    turns,
)
from snaketune.evaluation.setup import Evaluation
from snaketune.models import loading
from snaketune.stages.files import read_json, write_json
from snaketune.tasks.metric import Prediction
from snaketune.tasks.playing import accounts
from snaketune.terminal import count, say


@compat.or_by_name
def evaluate(given: Evaluation, out: Path) -> None:
    found = _score(given, out)
    say(", ".join(f"{metric} {results.shown(entry['value'])}" for metric, entry in found.items()))
    if given.chooses and VALIDATION in held_out_sides(given.rows):
        (out / VALIDATION).mkdir()
        spec, before = given.spec.model_copy(update={"split": VALIDATION}), given.baseline
        _score(replace(given, spec=spec, baseline=before and before / VALIDATION), out / VALIDATION)


def _score(given: Evaluation, out: Path) -> dict[str, Any]:
    spec, baseline = given.spec, given.baseline
    trained = bool(baseline and given.model.spec.data)
    if baseline and not trained:
        shutil.copyfile(baseline / "predictions.jsonl", out / "predictions.jsonl")
        found, summary = (read_json(baseline / name) for name in ("metrics.json", "summary.json"))
    else:
        found, summary = (_on_benchmarks if spec.benchmarks else _on_rows)(given, out)
    if baseline:
        entries, earlier = (list(read_rows(folder / "predictions.jsonl")) for folder in (out, baseline))
        before, lower = read_json(baseline / "metrics.json"), {*summary["lower_is_better"], *spec.lower_is_better}
        floors = {metric: best for metric in found if (best := trivial.best(entries, metric, metric in lower))}
        for metric, entry in found.items():
            entry["baseline"] = before[metric]["value"]
            entry |= {"trivial": floors[metric]["value"]} if metric in floors else {}
        summary |= {
            "trained": trained,
            "split": spec.split,
            "lower_is_better": sorted(lower),
            "changes": {metric: figures.difference(entries, earlier, metric) for metric in found if trained},
            "trivial": floors,
            "warnings": [
                *cautions.find(given.model, entries, earlier, found),
                *cautions.no_better(floors, lower),
                *cautions.optimistic(given),
                *(
                    f"an endpoint has no {metric}"
                    for metric in spec.metrics
                    if not spec.benchmarks and metric not in found
                ),
            ],
        }
        for warning in summary["warnings"]:
            say(f"warning: {warning}")
    write_json(out / "summary.json", summary)
    write_json(out / "metrics.json", found)
    return found


def _on_benchmarks(given: Evaluation, out: Path) -> tuple[Any, Any]:
    from snaketune.evaluation import benchmarks

    weights = (loading.trained_weights if given.baseline else loading.starting_weights)(given.model)
    return benchmarks.run(given, weights, tokenizer_for(given.model, bool(given.baseline), []), out)


def _on_rows(given: Evaluation, out: Path) -> tuple[Any, Any]:
    asked = turns.checked(given.name, given.spec, given.rows, given.seed)
    if not any(has_turns(turn.row) for turn in asked):
        refuse_playing(f"evals.{given.name}", given.spec.playing)
    earlier = list(read_rows(given.baseline / "predictions.jsonl")) if given.baseline else []
    prepared, encode, parameters = _asked(given, asked) if given.model.spec.endpoint else _predicted(given, asked, out)
    if not any("trivial" in entry for entry in earlier if "transcript" in entry):
        playing.play_trivially(f"evals.{given.name}", given.spec, prepared, encode)
    gc.collect()  # a reward model or a judge may need the model's place
    predict.compare_with_start(prepared, [entry.get("margin") for entry in earlier], given.model.is_reward_model)
    if given.model.spec.endpoint:
        given = replace(given, spec=given.spec.model_copy(update={"metrics": endpoints.metrics(given.spec)}))
    entries, metrics = scores.entries(given, prepared, encode, earlier), given.spec.metrics
    for entry in entries if given.model.spec.endpoint else ():
        entry.get("trivial", {}).pop("length", None)  # it counts tokens
    scores.write(entries, out)
    lower = [name for name, metric in tasks.metrics().items() if metric.lower_is_better and name in metrics]
    summary: dict[str, Any] = {"parameters": parameters, "lower_is_better": lower} | figures.confusion(entries)
    if episodes := accounts.tally(filter(None, (case.prediction.played for case in prepared))):
        say(accounts.describe(episodes))
        summary["episodes"] = episodes
    found = {metric: figures.of(given.name, entries, metric) for metric in metrics}
    labelled = [
        (turn.place, turn.row, entry["group"]) for turn, entry in zip(asked, entries, strict=True) if turn.is_last
    ]
    for name, judge in ((name, judge) for name, judge in given.judges.items() if judge.rubric):
        summary.setdefault("judges", {})[name] = agrees = agreement.of(name, judge, labelled)
        found[name] |= {"agreement": agrees["value"]} if agrees else {}
    return found, summary


def _predicted(given: Evaluation, asked: list[turns.Turn], out: Path) -> tuple[list[cases.Case], trivial.Encode, int]:
    """The cases, filled in; how the model would spell a reply; and its size."""
    spec, judges, may_skip = (
        given.spec,
        given.model.is_reward_model,
        bool(given.dataset and given.dataset.skip_bad_rows),
    )
    features = read_json(given.rows / "summary.json")["features"][spec.split]
    door: Local = (given.door or Local)(given.model, bool(given.baseline), features)
    encoder, parameters = door.encoder, 0
    prepared = cases.of_turns(asked, encoder, may_skip, judges, out)
    # A reward model's start has no score layer yet, and so prefers neither reply.
    if (sample := cases.sample(prepared)) and judges == door.weights.reward_model:
        noun = "turn" if any(turn.number for turn in asked) else "row"
        say(f"scoring {count(len(asked), noun)} on {door.place}")
        door.load(sample)
        parameters, every = door.parameters, turns.of(placed_rows(given.rows, spec.split), spec)
        predict.measure(
            door.model, prepared, door.share, partial(cases.labels, every, encoder, may_skip, predict.MAX_LABELS)
        )
        if waiting := predict.to_answer(prepared):
            limit = spec.max_new_tokens or predict.default_limit(waiting)
            with Player(f"evals.{given.name}", spec) as player:
                playing.play(player, door, waiting, limit)
            waiting = [case for case in waiting if not has_turns(case.prediction.row)]
            questions = [
                Question(c.prediction.row, limit, 0, c.turn and c.turn.conversation, c.prompt) for c in waiting
            ]
            for case, answer in zip(waiting, door.ask(questions), strict=True):
                case.take(answer)
        if spec.records_probabilities and spec.cascade_metric == "exact_match":
            predict.probabilities(door.model, prepared, door.share)
    return (
        prepared,
        lambda text: [*encoder.tokenizer.encode(text, add_special_tokens=False), encoder.stop_id],
        parameters,
    )


def _asked(given: Evaluation, asked: list[turns.Turn]) -> tuple[list[cases.Case], trivial.Encode, int]:
    """The same for an endpoint."""
    made = (Prediction(turn.row, endpoints.reference(turn), place=turn.place) for turn in asked)
    prepared = [cases.Case(prediction, turn=turn) for prediction, turn in zip(made, asked, strict=True)]
    questions = endpoints.questions(given.spec, asked)
    door = door_to(given.model)
    with Player(f"evals.{given.name}", given.spec) as player:
        playing.play(
            player, door, [prepared[index] for index in questions], given.spec.max_new_tokens or endpoints.LIMIT
        )
    questions = {index: question for index, question in questions.items() if not has_turns(question.row)}
    answers = door.ask(list(questions.values()))
    for case, answer in zip((prepared[index] for index in questions), answers, strict=True):
        case.take(answer)
        case.prediction.label = case.prediction.answer
    for case in [case for case in prepared if case.left_out and case.answer][:1]:
        say(f"warning: {case.prediction.place}: the server rejects it: {case.answer and case.answer.detail}")
    return prepared, lambda _: [], 0
