"""The evaluation stages: a saved model, or the one that it started from, on a dataset's test rows."""

from pathlib import Path
from typing import Any

import numpy as np

from snaketune.config import Config
from snaketune.data.rows import read_rows
from snaketune.errors import BadRow, UserError
from snaketune.evaluation import cases, cautions, predict, scores
from snaketune.models import hardware, inference, loading, suitability
from snaketune.stages.files import RESULTS, read_json, write_json
from snaketune.stages.graph import Stage
from snaketune.tasks import metrics
from snaketune.terminal import count, say
from snaketune.tokens import templates
from snaketune.tokens.encoding import Encoder
from snaketune.tokens.prepare import context_length
from snaketune.tokens.store import Tokens


def evaluate(config: Config, stage: Stage, out: Path) -> None:
    spec, model_spec = config.evals[stage.evaluation], config.models[stage.model]
    dataset, folder = config.datasets[spec.data], RESULTS / "datasets" / spec.data
    rows = cases.chosen(folder, spec.limit, config.seed)
    is_baseline = stage.kind == "baselines"
    weights = (loading.starting_weights if is_baseline else loading.trained_weights)(config, stage.model)
    context = context_length(weights.folder) or 2**31
    tokenizer = _tokenizer(config, stage, weights, read_json(folder / "summary.json")["features"]["test"])
    encoder = Encoder(tokenizer, model_spec.setting("max_length") or context, model_spec.train_on)
    needs = {metrics()[metric].needs for metric in spec.metrics}
    prepared = cases.prepare(rows, encoder, needs, dataset.skip_bad_rows, out)
    answered = [case for case in prepared if case.sequences and not case.left_out]
    asked = [case for case in prepared if case.prompt and not case.left_out]
    if answered or asked:
        device = hardware.for_evaluation()
        say(f"scoring {count(len(rows), 'row')} on {device}")
        model = inference.load(weights, device)
        sample = [Tokens(np.array(case.prompt), np.zeros(0)) for case in asked[:2]] or answered[0].sequences
        share = suitability.shares_prefixes(model, sample)
        if answered and "loss" in needs:
            predict.losses(model, answered, share)
        if asked and "label" in needs:
            predict.labels(model, asked, share, _labels(folder, encoder))
        if asked and "reply" in needs:
            stops = {encoder.stop_id, *loading.stop_ids(weights.adapter or weights.folder)}
            predict.replies(model, asked, share, tokenizer, stops, spec.max_new_tokens, context)
    found = scores.measure(stage.evaluation, spec, prepared, dataset.split.group_by, out)
    if not is_baseline:
        before = read_json(RESULTS / stage.baseline / "metrics.json")
        found = {metric: entry | {"baseline": before[metric]["value"]} for metric, entry in found.items()}
        warnings = cautions.find(config, stage.model, [row for _, row in rows], found)
        write_json(out / "summary.json", {"warnings": warnings})
        for warning in warnings:
            say(f"warning: {warning}")
    write_json(out / "metrics.json", found)
    say(", ".join(f"{metric} {entry['value']:.3f}" for metric, entry in found.items()))


def _tokenizer(config: Config, stage: Stage, weights: loading.Weights, features: list[str]) -> Any:
    """A model's own saved template. Its start is given the one that the model chose, so both read the same prompts."""
    tokenizer = templates.load_tokenizer(weights.adapter or weights.folder, weights.trust_remote_code)
    if stage.kind == "baselines":
        spec = config.models[stage.model]
        if not spec.parent or spec.template or spec.template_options:
            reasons = "reasoning" in features
            tokenizer.chat_template = templates.choose(tokenizer, spec.template, spec.template_options, reasons, [])
    tokenizer.chat_template = templates.covering(tokenizer, tokenizer.chat_template, features, [])
    return tokenizer


def _labels(folder: Path, encoder: Encoder) -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    for number, row in enumerate(read_rows(folder / "test.jsonl"), 1):
        if "messages" in row and len(found) <= predict.MAX_LABELS:
            try:
                found.setdefault(*cases.reference_of(row, encoder))
            except BadRow as fault:
                raise UserError(f"{folder / 'test.jsonl'}:{number}: {fault}") from None
    return dict(sorted(found.items()))
