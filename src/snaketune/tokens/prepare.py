"""The tokens stage: a model's datasets as token arrays, beside the tokenizer and template that made them."""

from itertools import tee
from pathlib import Path
from typing import Any

import numpy as np

from snaketune.config.models import Model
from snaketune.data.faults import Faults
from snaketune.data.rows import placed_rows
from snaketune.errors import UserError
from snaketune.stages.files import read_json, write_json
from snaketune.terminal import Progress, count
from snaketune.tokens import templates
from snaketune.tokens.encoding import TOO_LONG, Encoder
from snaketune.tokens.store import RowWriter, TokenRows

SHAPE_FIXES = {
    "prompt": "prompts with no reply. Name the column that holds it: `columns: {completion: COLUMN}`",
    "preference": "preference pairs. To train on the better reply: `columns: {completion: chosen}`",
    "labelled": "labelled replies, bad ones too. To train on them all, name `prompt` and `completion` in `columns:`",
}


def context_length(base: Path) -> int | None:
    config = read_json(base / "config.json")
    config = config.get("text_config") or config
    return next((config[key] for key in ("max_position_embeddings", "n_positions") if config.get(key)), None)


def tokenize(
    name: str, model: Model, tokenizer: Any, limit: int | None, datasets: dict[Path, bool], out: Path
) -> dict[str, Any]:
    """`datasets` has each prepared folder, and whether its bad rows may be skipped. `limit` is the base's context."""
    summaries = {folder: read_json(folder / "summary.json") for folder in datasets}
    for folder, found in summaries.items():
        if shape := next((shape for shape in found["shapes"] if shape in SHAPE_FIXES), None):
            raise UserError(f"models.{name}.data: sft cannot use '{folder.name}', which has {SHAPE_FIXES[shape]}.")
        if not found["train"]:
            raise UserError(f"datasets.{folder.name}: every row is held out. Lower `split.test`; 0 trains on all.")
    max_length = model.setting("max_length") or limit or 2**31
    if max_length < 2 or max_length > (limit or max_length):
        raise UserError(f"models.{name}.train.max_length: the base takes from 2 to {limit:,} tokens. Stay within that.")
    notes: list[str] = []
    features = {feature for found in summaries.values() for feature in found["features"]["train"]}
    template = templates.choose(tokenizer, model.template, model.template_options, "reasoning" in features, notes)
    tokenizer.chat_template = templates.covering(tokenizer, template, features, notes)
    tokenizer.save_pretrained(out / "tokenizer")
    summary: dict[str, Any] = {"max_length": max_length, "train_on": model.train_on, "notes": notes}
    faults = Faults(out / "left_out.jsonl")
    for split in ("train", "test"):
        features = {feature for found in summaries.values() for feature in found["features"][split]}
        tokenizer.chat_template = templates.covering(tokenizer, tokenizer.chat_template, features, [])
        encoder = Encoder(tokenizer, max_length, model.train_on)
        total = sum(found[split] for found in summaries.values())
        summary[split] = _write_split(name, model, encoder, datasets, split, total, faults, out)
    summary["stop_token"] = encoder.stop
    write_json(out / "summary.json", summary)
    return summary


def _write_split(
    name: str,
    model: Model,
    encoder: Encoder,
    datasets: dict[Path, bool],
    split: str,
    total: int,
    faults: Faults,
    out: Path,
) -> dict[str, Any]:
    refused = Faults(out / "refused.jsonl")
    progress = Progress(f"tokenizing {split} rows", total)
    counts = {"cut": 0, "too_long": 0, "skipped": 0}
    kept = dict.fromkeys((folder.name for folder in datasets), 0)
    with RowWriter(out, split) as writer:
        for folder, may_skip in datasets.items():
            places, rows = tee(placed_rows(folder, split))
            for (place, _), encoded in zip(places, encoder.encode(row for _, row in rows), strict=True):
                progress.advance()
                if encoded.fault is None:
                    writer.add(encoded.sequences)
                    kept[folder.name] += 1
                    counts["cut"] += encoded.cut
                elif may_skip or encoded.fault.cause == TOO_LONG:
                    faults.add(place, encoded.fault)
                    counts["too_long" if encoded.fault.cause == TOO_LONG else "skipped"] += 1
                else:
                    refused.add(place, encoded.fault)
        if refused.causes:
            raise refused.stop("Mend them, or set `skip_bad_rows: true` on the dataset to go on without them.")
        if split == "train" and counts["too_long"] > model.max_too_long * total:
            raise UserError(
                f"models.{name}: {counts['too_long']:,} of {total:,} rows do not fit {encoder.max_length:,} tokens, "
                f"even without their older turns (first: {faults.first[0].partition(': ')[0]}). "
                "Raise `train.max_length`, or `max_too_long` to train on the rest."
            )
        if split == "train" and not all(kept.values()):
            raise faults.stop(f"No row of '{min(kept, key=kept.__getitem__)}' is left to train on.")
        seen = _rows_per_epoch(kept, model.data) if split == "train" else kept
        writer.set_copies(np.concatenate([_spread(seen[data], rows) for data, rows in kept.items()]))
    stored = TokenRows(out, split)
    lengths = stored.lengths if len(stored) else np.zeros(1)
    percentiles = {str(p): int(np.percentile(lengths, p, method="higher")) for p in (50, 90, 99, 100)}
    return counts | {
        "rows": len(stored),
        "rows_per_epoch": seen,
        "tokens": len(stored.ids),
        "trained_tokens": int(np.count_nonzero(stored.trained)),
        "length_percentiles": percentiles,
    }


def _rows_per_epoch(rows: dict[str, int], weights: dict[str, float | None]) -> dict[str, int]:
    """Weights are shares of an epoch. The dataset with most rows for its weight is seen once; the others repeat."""
    scale = max(number / (weights[name] or number) for name, number in rows.items())
    return {name: max(number, round(scale * (weights[name] or 0))) for name, number in rows.items()}


def _spread(total: int, rows: int) -> np.ndarray:
    return np.diff(np.arange(rows + 1) * total // max(rows, 1))


def describe(summary: dict[str, Any]) -> list[str]:
    """A tokens summary in words."""
    train = summary["train"]
    lengths = train["length_percentiles"]
    lines = [
        f"{count(train['rows'], 'row')}, {train['tokens']:,} tokens, {train['trained_tokens']:,} trained; "
        f"length median {lengths['50']:,}, p90 {lengths['90']:,}, p99 {lengths['99']:,}, longest {lengths['100']:,}"
    ]
    if len(train["rows_per_epoch"]) > 1:
        lines.append("an epoch holds " + ", ".join(f"{n:,} rows of {d}" for d, n in train["rows_per_epoch"].items()))
    for split in ("train", "test"):
        if cut := summary[split]["cut"]:
            lines.append(f"{count(cut, f'{split} row')} cut to fit {summary['max_length']:,} tokens; no reply is cut")
        for key, words in (("too_long", f"too long for {summary['max_length']:,} tokens"), ("skipped", "bad")):
            if number := summary[split][key]:
                lines.append(f"warning: {count(number, f'{split} row')} left out as {words} (see left_out.jsonl)")
    return lines + summary["notes"]
