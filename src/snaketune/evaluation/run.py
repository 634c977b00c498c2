"""The evaluation stages: a saved model, or the one that it started from, on a dataset's test rows or on benchmarks."""

import gc
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from snaketune import tasks
from snaketune.config import Config
from snaketune.data.rows import read_rows
from snaketune.errors import BadRow, UserError
from snaketune.evaluation import cases, cautions, figures, predict, results, scores
from snaketune.models import hardware, inference, loading, suitability
from snaketune.stages import pins
from snaketune.stages.files import RESULTS, read_json, write_json
from snaketune.stages.graph import Stage
from snaketune.terminal import count, say
from snaketune.tokens import added, templates
from snaketune.tokens.encoding import Encoder
from snaketune.tokens.prepare import context_length
from snaketune.tokens.store import Tokens


def evaluate(config: Config, stage: Stage, out: Path) -> None:
    spec, is_baseline = config.evals[stage.evaluation], stage.kind == "baselines"
    trained = not is_baseline and bool(config.models[stage.model].data)
    if not is_baseline and not trained:
        shutil.copyfile(RESULTS / stage.baseline / "predictions.jsonl", out / "predictions.jsonl")
        found, summary = (read_json(RESULTS / stage.baseline / name) for name in ("metrics.json", "summary.json"))
    else:
        weights = (loading.starting_weights if is_baseline else loading.trained_weights)(config, stage.model)
        found, summary = (_on_benchmarks if spec.benchmarks else _on_rows)(config, stage, weights, out)
    entries = list(read_rows(out / "predictions.jsonl"))
    if not is_baseline:
        before = read_json(RESULTS / stage.baseline / "metrics.json")
        earlier = list(read_rows(RESULTS / stage.baseline / "predictions.jsonl"))
        found = {metric: entry | {"baseline": before[metric]["value"]} for metric, entry in found.items()}
        summary |= {
            "trained": trained,
            "lower_is_better": sorted({*summary["lower_is_better"], *spec.lower_is_better}),
            "changes": {metric: figures.difference(entries, earlier, metric) for metric in found if trained},
            "warnings": cautions.find(config, stage.model, entries, earlier, found),
        }
        for warning in summary["warnings"]:
            say(f"warning: {warning}")
    write_json(out / "summary.json", summary)
    write_json(out / "metrics.json", found)
    say(", ".join(f"{metric} {results.shown(entry['value'])}" for metric, entry in found.items()))


def _on_benchmarks(config: Config, stage: Stage, weights: loading.Weights, out: Path) -> tuple[Any, Any]:
    from snaketune.evaluation import benchmarks

    return benchmarks.run(
        config, stage.evaluation, weights, tokenizer_for(config, stage.model, stage.kind == "evals", []), out
    )


def _on_rows(config: Config, stage: Stage, weights: loading.Weights, out: Path) -> tuple[Any, Any]:
    spec, model_spec = config.evals[stage.evaluation], config.models[stage.model]
    dataset, folder = config.datasets[str(spec.data)], RESULTS / "datasets" / str(spec.data)
    rows, judges = cases.chosen(folder, spec.limit, config.seed), config.is_reward_model(stage.model)
    context = context_length(weights.folder) or 2**31
    features = read_json(folder / "summary.json")["features"]["test"]
    tokenizer = tokenizer_for(config, stage.model, stage.kind == "evals", features)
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
    _compare_with_start(stage, prepared, judges)
    entries = scores.entries(config, stage.evaluation, prepared)
    scores.write(entries, out)
    lower = [name for name, metric in tasks.metrics().items() if metric.lower_is_better and name in spec.metrics]
    summary = {"parameters": parameters, "lower_is_better": lower} | figures.confusion(entries)
    return {metric: figures.of(stage.evaluation, entries, metric) for metric in spec.metrics}, summary


def _compare_with_start(stage: Stage, prepared: list[cases.Case], judges: bool) -> None:
    """A language model's preference is how far it has moved from its start. A reward model's is its own score."""
    earlier = read_rows(RESULTS / stage.baseline / "predictions.jsonl") if stage.baseline else None
    for case, before in zip(prepared, earlier or [{}] * len(prepared), strict=True):
        made = case.prediction
        if judges and case.sides:
            made.margin = made.margin or 0.0
            made.loss, made.tokens = float(np.logaddexp(0, -made.margin)), 1
        elif case.sides:
            made.margin_before = before.get("margin", made.margin)


def tokenizer_for(config: Config, name: str, trained: bool, features: list[str]) -> Any:
    """A model's own saved template. Its start is given the one that the model chose, so both read the same prompts."""
    spec = config.models[name]
    saved = name if trained else spec.parent
    folder = RESULTS / "models" / saved if saved else pins.tokenizer_folder(config.base_of(name))
    tokenizer = templates.load_tokenizer(folder, config.trusts_code(name))
    if not trained:  # it has no embedding for a token that is really new, and reads that as its letters
        known = {token.content for token in tokenizer.added_tokens_decoder.values()}
        added.add(tokenizer, name, [token for token in spec.new_tokens if token in known], ())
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
                if not may_skip:
                    raise UserError(f"{folder / 'test.jsonl'}:{number}: {fault}") from None
    return dict(sorted(found.items()))
