"""The evaluation stages: a saved model, or the one that it started from, on a dataset's test rows or on benchmarks."""

import gc
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from snaketune import compat, tasks
from snaketune.data.rows import read_rows, require_test_rows
from snaketune.errors import BadRow, UserError
from snaketune.evaluation import cases, cautions, figures, predict, results, scores
from snaketune.evaluation.setup import Evaluation
from snaketune.models import hardware, inference, loading, suitability
from snaketune.stages import pins
from snaketune.stages.files import read_json, write_json
from snaketune.stages.lineage import Lineage
from snaketune.terminal import count, say
from snaketune.tokens import added, templates
from snaketune.tokens.encoding import TOO_LONG, Encoder
from snaketune.tokens.prepare import context_length
from snaketune.tokens.store import Tokens


@compat.or_by_name
def evaluate(given: Evaluation, out: Path) -> None:
    spec, baseline = given.spec, given.baseline
    trained = bool(baseline and given.model.spec.data)
    if given.dataset:
        require_test_rows(given.name, given.rows)
    if baseline and not trained:
        shutil.copyfile(baseline / "predictions.jsonl", out / "predictions.jsonl")
        found, summary = (read_json(baseline / name) for name in ("metrics.json", "summary.json"))
    else:
        weights = (loading.trained_weights if trained else loading.starting_weights)(given.model)
        found, summary = (_on_benchmarks if spec.benchmarks else _on_rows)(given, weights, out)
    if baseline:
        entries, earlier = (list(read_rows(folder / "predictions.jsonl")) for folder in (out, baseline))
        before = read_json(baseline / "metrics.json")
        found = {metric: entry | {"baseline": before[metric]["value"]} for metric, entry in found.items()}
        summary |= {
            "trained": trained,
            "lower_is_better": sorted({*summary["lower_is_better"], *spec.lower_is_better}),
            "changes": {metric: figures.difference(entries, earlier, metric) for metric in found if trained},
            "warnings": cautions.find(given.model, entries, earlier, found),
        }
        for warning in summary["warnings"]:
            say(f"warning: {warning}")
    write_json(out / "summary.json", summary)
    write_json(out / "metrics.json", found)
    say(", ".join(f"{metric} {results.shown(entry['value'])}" for metric, entry in found.items()))


def _on_benchmarks(given: Evaluation, weights: loading.Weights, out: Path) -> tuple[Any, Any]:
    from snaketune.evaluation import benchmarks

    return benchmarks.run(given, weights, tokenizer_for(given.model, bool(given.baseline), []), out)


def _on_rows(given: Evaluation, weights: loading.Weights, out: Path) -> tuple[Any, Any]:
    spec, model_spec, dataset, folder = given.spec, given.model.spec, given.dataset, given.rows
    assert dataset
    rows, judges = cases.chosen(folder, spec.limit, given.seed), given.model.is_reward_model
    context = context_length(weights.folder) or 2**31
    features = read_json(folder / "summary.json")["features"]["test"]
    tokenizer = tokenizer_for(given.model, bool(given.baseline), features)
    limit, reserved = model_spec.setting("max_length") or context, added.reserved_by(weights.folder)
    encoder = Encoder(tokenizer, limit, model_spec.train_on, reserved)
    needs = set(map(scores.needs_of, spec.metrics))
    prepared = cases.prepare(rows, encoder, needs, dataset.skip_bad_rows, judges, out)
    usable, parameters = [case for case in prepared if not case.left_out], 0
    answered, asked = [case for case in usable if case.sequences], [case for case in usable if case.prompt]
    paired = [case for case in usable if case.sides]
    # A reward model's start has no score layer yet, and so prefers neither reply.
    if (answered or asked or paired) and judges == weights.reward_model:
        device = hardware.for_evaluation()
        say(f"scoring {count(len(rows), 'row')} on {device}")
        model = inference.load(weights, device)
        parameters = inference.size(model)
        sample = [Tokens(np.array(case.prompt), np.zeros(0)) for case in asked[:2]]
        share = suitability.shares_prefixes(
            model, sample or (answered[0].sequences if answered else [paired[0].sides[0][0]])
        )
        if answered and "loss" in needs:
            predict.losses(model, answered, share)
        if paired:
            predict.margins(model, paired, share)
        if asked and "label" in needs:
            predict.labels(model, asked, share, _labels(folder, encoder, dataset.skip_bad_rows))
        if asked and "reply" in needs:
            predict.replies(model, asked, share, tokenizer, loading.stops_of(weights), spec.max_new_tokens, context)
        del model  # a reward model may need its place
        gc.collect()
    _compare_with_start(given.baseline, prepared, judges)
    entries = scores.entries(given, prepared)
    scores.write(entries, out)
    lower = [name for name, metric in tasks.metrics().items() if metric.lower_is_better and name in spec.metrics]
    summary = {"parameters": parameters, "lower_is_better": lower} | figures.confusion(entries)
    return {metric: figures.of(given.name, entries, metric) for metric in spec.metrics}, summary


def _compare_with_start(baseline: Path | None, prepared: list[cases.Case], judges: bool) -> None:
    """A language model's preference is how far it has moved from its start. A reward model's is its own score."""
    earlier = read_rows(baseline / "predictions.jsonl") if baseline else None
    for case, before in zip(prepared, earlier or [{}] * len(prepared), strict=True):
        made = case.prediction
        if judges and case.sides:
            made.margin = made.margin or 0.0
            made.loss, made.tokens = float(np.logaddexp(0, -made.margin)), 1
        elif case.sides:
            made.margin_before = before.get("margin", made.margin)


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


def _labels(folder: Path, encoder: Encoder, may_skip: bool) -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    for number, row in enumerate(read_rows(folder / "test.jsonl"), 1):
        if "messages" in row and len(found) <= predict.MAX_LABELS:
            try:
                found.setdefault(*cases.reference_of(row, encoder))
            except BadRow as fault:
                if not may_skip and fault.cause != TOO_LONG:
                    raise UserError(f"{folder / 'test.jsonl'}:{number}: {fault}") from None
    return dict(sorted(found.items()))
