"""The evaluation stages: a saved model, or the one that it started from, on a dataset's test rows or on benchmarks."""

import gc
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from snaketune import compat, tasks
from snaketune.data.rows import VALIDATION, held_out_sides, placed_rows, read_rows
from snaketune.evaluation import cases, cautions, figures, predict, results, scores, trivial, turns
from snaketune.evaluation.setup import Evaluation
from snaketune.models import hardware, inference, loading, suitability
from snaketune.stages import pins
from snaketune.stages.files import read_json, write_json
from snaketune.stages.lineage import Lineage
from snaketune.terminal import count, say
from snaketune.tokens import added, templates
from snaketune.tokens.encoding import Encoder
from snaketune.tokens.prepare import context_length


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
            ],
        }
        for warning in summary["warnings"]:
            say(f"warning: {warning}")
    write_json(out / "summary.json", summary)
    write_json(out / "metrics.json", found)
    return found


def _weights(given: Evaluation) -> loading.Weights:
    return (loading.trained_weights if given.baseline else loading.starting_weights)(given.model)


def _on_benchmarks(given: Evaluation, out: Path) -> tuple[Any, Any]:
    from snaketune.evaluation import benchmarks

    return benchmarks.run(given, _weights(given), tokenizer_for(given.model, bool(given.baseline), []), out)


def _on_rows(given: Evaluation, out: Path) -> tuple[Any, Any]:
    spec, asked = given.spec, turns.checked(given.name, given.spec, given.rows, given.seed)
    earlier = list(read_rows(given.baseline / "predictions.jsonl")) if given.baseline else []
    prepared, encode, parameters = _predicted(given, asked, out)
    gc.collect()  # a reward model may need the model's place
    predict.compare_with_start(prepared, [entry.get("margin") for entry in earlier], given.model.is_reward_model)
    entries = scores.entries(given, prepared, encode, earlier)
    scores.write(entries, out)
    lower = [name for name, metric in tasks.metrics().items() if metric.lower_is_better and name in spec.metrics]
    summary = {"parameters": parameters, "lower_is_better": lower} | figures.confusion(entries)
    return {metric: figures.of(given.name, entries, metric) for metric in spec.metrics}, summary


def _predicted(given: Evaluation, asked: list[turns.Turn], out: Path) -> tuple[list[cases.Case], trivial.Encode, int]:
    """The cases, filled in; how the model would spell a reply; and its size."""
    spec, model_spec, weights, judges = given.spec, given.model.spec, _weights(given), given.model.is_reward_model
    context, may_skip = context_length(weights.folder) or 2**31, bool(given.dataset and given.dataset.skip_bad_rows)
    features = read_json(given.rows / "summary.json")["features"][spec.split]
    tokenizer = tokenizer_for(given.model, bool(given.baseline), features)
    limit, reserved = model_spec.setting("max_length") or context, added.reserved_by(weights.folder)
    encoder = Encoder(tokenizer, limit, model_spec.train_on, reserved)
    prepared, parameters = cases.of_turns(asked, encoder, may_skip, judges, out), 0
    # A reward model's start has no score layer yet, and so prefers neither reply.
    if (sample := cases.sample(prepared)) and judges == weights.reward_model:
        device = hardware.for_evaluation()
        say(f"scoring {count(len(asked), 'turn' if any(turn.number for turn in asked) else 'row')} on {device}")
        model = inference.load(weights, device)
        parameters, share = inference.size(model), suitability.shares_prefixes(model, sample)
        every = turns.of(placed_rows(given.rows, spec.split), spec)
        predict.measure(model, prepared, share, partial(cases.labels, every, encoder, may_skip, predict.MAX_LABELS))
        if unanswered := predict.to_answer(prepared):
            predict.replies(
                model, unanswered, share, tokenizer, loading.stops_of(weights), spec.max_new_tokens, context
            )
    return prepared, lambda text: [*tokenizer.encode(text, add_special_tokens=False), encoder.stop_id], parameters


@compat.or_by_name
def tokenizer_for(model: Lineage, trained: bool, features: list[str]) -> Any:
    """A model's own saved template. Its start is given the one that the model chose, so both read the same prompts."""
    spec, saved = model.spec, model if trained else model.parent
    tokenizer = templates.load_tokenizer(
        saved.folder if saved else pins.tokenizer_folder(model.base), model.trusts_code
    )
    if not trained:  # it has no embedding for a token that is really new, and reads that as its letters
        known = {token.content for token in tokenizer.added_tokens_decoder.values()}
        added.add(tokenizer, model.name, [token for token in spec.new_tokens if token in known], ())
    if not trained and (not spec.parent or spec.template or spec.template_options):
        reasons = "reasoning" in features
        tokenizer.chat_template = templates.choose(tokenizer, spec.template, spec.template_options, reasons, [])
    tokenizer.chat_template = templates.covering(tokenizer, tokenizer.chat_template, features, [])
    return tokenizer
