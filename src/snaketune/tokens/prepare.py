"""The tokens stage: a model's datasets as token arrays, beside the tokenizer and template that made them."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from snaketune.config import methods
from snaketune.config.models import Model
from snaketune.data.checks.bad_rows import BadRows
from snaketune.data.images.summary import has_images
from snaketune.data.records import Row
from snaketune.data.rows import placed_rows
from snaketune.data.shapes import shape_of
from snaketune.data.splits import sample
from snaketune.errors import BadRow, UserError
from snaketune.system.files import read_json, write_json
from snaketune.terminal import Progress, count
from snaketune.tokens import added, image_ids, mixing, templates
from snaketune.tokens.encoding import TOO_LONG, Encoded, Encoder
from snaketune.tokens.image_processor import ImageProcessor
from snaketune.tokens.loading import padding_id
from snaketune.tokens.store import RowWriter, TokenRows

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

TOKENS_AT_ONCE = 1 << 24
TOO_SHORT = "has fewer tokens than the model's `min_length`"
SHAPES = {
    "messages": "conversations",
    "text": "plain text",
    "prompt": "prompts with no reply",
    "preference": "preference pairs",
    "labelled": "labelled replies",
}


def tokenize(
    name: str,
    model: Model,
    tokenizer: PreTrainedTokenizerBase,
    limit: int | None,
    datasets: dict[Path, bool],
    seed: int,
    out: Path,
    reserved: Collection[int] = (),
    images: ImageProcessor | None = None,
) -> dict[str, Any]:
    """Write a model's tokenizer and the tokens of each split into `out`, and return the summary.

    `datasets` has each prepared folder, and whether its bad rows may be skipped. `limit` is the base's context, and
    `reserved` are the ids that the base's config names.
    """
    summaries = {folder: read_json(folder / "summary.json") for folder in datasets}
    for folder, found in summaries.items():
        usable = model.method_spec.shapes
        if shape := next((shape for shape in found["shapes"] if shape not in usable), None):
            fix = model.method_spec.shape_fixes.get(shape, f"Give it {SHAPES[usable[0]]}; see `columns`")
            raise UserError(
                f"models.{name}.data: {model.method} cannot use '{folder.name}', which has {SHAPES[shape]}. {fix}."
            )
        if not found["train"]:
            raise UserError(f"datasets.{folder.name}: every row is held out. Lower `split.test`; 0 trains on all.")
    max_length = _max_length(name, model, limit or 2**31)
    notes: list[str] = []
    features = {feature for found in summaries.values() for feature in found["features"]["train"]}
    reserved = {*reserved, *added.framing(tokenizer)} if model.template else reserved
    new = added.add(tokenizer, name, model.new_tokens, reserved)
    with_images = [folder.name for folder in summaries if has_images(folder)]
    if with_images or model.images.changed("max_tokens", "train"):
        _require_images(name, model, images, with_images)
    if images and with_images and not model.template:
        templates.showing_images(tokenizer, images, notes)
    template = templates.choose(tokenizer, model.template, model.template_options, "reasoning" in features, notes)
    tokenizer.chat_template = templates.covering(tokenizer, template, features, notes)
    if model.method_spec.has_score_head:
        tokenizer.pad_token_id = padding_id(tokenizer)
    tokenizer.save_pretrained(out / "tokenizer")
    if images and (with_images or images.source.max_tokens):
        images.save(out / "tokenizer")
    summary: dict[str, Any] = {
        "max_length": max_length,
        "method": model.method,
        "train_on": model.train_on,
        "notes": notes,
    }
    faults = BadRows(out / "left_out.jsonl")
    validates = any("validation" in found for folder, found in summaries.items() if folder.name in model.data)
    for split in ("train", "test", "validation") if validates else ("train", "test"):
        features = {feature for found in summaries.values() for feature in found["features"].get(split, ())}
        tokenizer.chat_template = templates.covering(tokenizer, tokenizer.chat_template, features, [])
        encoder = Encoder(tokenizer, max_length, model.train_on, reserved, images)
        total = sum(found.get(split, 0) for folder, found in summaries.items() if folder.name in model.data)
        summary[split] = _write_split(name, model, encoder, datasets, split, total, seed, faults, out)
        if split == "train":
            summary |= _token_facts(model, encoder, new, "tools" in features, out, notes)
            if unknown := ", ".join(f"`{key}`" for key in encoder.unknown_kwargs()[:10]):
                notes.append(f"warning: the chat template has no {unknown}, which rows set in `chat_template_kwargs`")
    summary["stop_token"] = encoder.stop
    write_json(out / "summary.json", summary)
    return summary


def _require_images(name: str, model: Model, images: ImageProcessor | None, datasets: list[str]) -> None:
    """Stop unless the model can train on the images of these datasets, by its `images:`."""
    at, without = f"models.{name}", "or list their column in the dataset's `ignore:`"
    if not (images and images.exists):
        if not datasets:
            raise UserError(f"{at}.images: the base has no vision encoder, or no processor. Remove this.")
        raise UserError(
            f"{at}.base: has no vision encoder, or no processor, and '{datasets[0]}' has images. Use a base that reads "
            f"images, {without}."
        )
    if datasets and not model.method_spec.takes_images:
        raise UserError(
            f"{at}.method: {model.method} takes no images, and '{datasets[0]}' has some. Use another, {without}."
        )


def _token_facts(
    model: Model, encoder: Encoder, new: list[int], tools: bool, out: Path, notes: list[str]
) -> dict[str, Any]:
    """Find the tokens whose embeddings must be trained, and the one that ends a call if it is not the stop token."""
    rows = TokenRows(out, "train")
    framing = encoder.images.marks(rows.images) if encoder.images and rows.images else set()
    wanted, ids = np.array([*new, *(encoder.users_own.keys() - framing)], dtype=int), rows.ids
    used: set[int] = set()
    for start in range(0, len(ids) if len(wanted) else 0, TOKENS_AT_ONCE):
        part = ids[start : start + TOKENS_AT_ONCE]
        used.update(np.intersect1d(part[part >= wanted.min()], wanted).tolist())
    if unused := [token for token, number in zip(model.new_tokens, new, strict=True) if number not in used]:
        notes.append(f"warning: no training row has {', '.join(unused[:10])}, of `new_tokens`")
    if own := [encoder.users_own[number] for number in sorted(used.difference(new))]:
        notes.append(f"the rows use {count(len(own), 'token')} added to the base: {', '.join(own[:10])}")
    facts: dict[str, Any] = {"added_token_ids": sorted(used.union(new))} if used or new else {}
    return facts | ({"call_stop_token": encoder.turns.call_stop} if tools and len(encoder.stop_ids) > 1 else {})


def _max_length(name: str, model: Model, limit: int) -> int:
    """Return the limit on a row's tokens; for a method that samples its replies, on its prompt's."""
    reply = model.setting("max_completion_length") or 0
    key = model.method_spec.length_setting
    length = model.setting(key) or limit - reply
    if limit - reply < 2:
        raise UserError(
            f"models.{name}.train.max_completion_length: {reply:,} leaves no room for a prompt, since the base takes "
            f"{limit:,} tokens. Lower it."
        )
    if not 2 <= length <= limit - reply:
        beside = f", the {reply:,} of `max_completion_length` included" if reply else ""
        raise UserError(
            f"models.{name}.train.{key}: the base takes from 2 to {limit:,} tokens{beside}. Stay within that."
        )
    return length


def _write_split(
    name: str,
    model: Model,
    encoder: Encoder,
    datasets: dict[Path, bool],
    split: str,
    total: int,
    seed: int,
    faults: BadRows,
    out: Path,
) -> dict[str, Any]:
    refused = BadRows(out / "refused.jsonl")
    progress = Progress(f"tokenizing {split} rows", total)
    counts = {"cut": 0, "too_long": 0, "skipped": 0}
    datasets = {folder: skip for folder, skip in datasets.items() if split == "train" or folder.name in model.data}
    datasets = {folder: skip for folder, skip in datasets.items() if (folder / f"{split}.jsonl").exists()}
    kept, windows = dict.fromkeys((folder.name for folder in datasets), 0), 0
    too_short = 0
    with RowWriter(out, split) as writer:
        for folder, may_skip in datasets.items():
            rows: Iterable[tuple[str, Row]] = _counted(placed_rows(folder, split), progress)
            if split != "train":  # a generated dataset's held-out rows keep the shape of its prompts
                rows = (each for each in rows if shape_of(each[1]) in model.method_spec.shapes)
            if folder.name in model.replay:  # these come last, so the size of an epoch is known
                epoch = mixing.rows_per_epoch({data: max(1, number) for data, number in kept.items()}, model)
                results = _replayed(model, encoder, folder, epoch[folder.name], seed)
            else:
                results = model.method_spec.encode(encoder, rows)
            shortest = model.min_length if split == "train" and folder.name in model.data else None
            for place, encoded in results:
                if shortest and encoded.fault is None and all(len(each.ids) < shortest for each in encoded.sequences):
                    faults.add(place, BadRow(TOO_SHORT))
                    too_short += 1
                elif encoded.fault is None:
                    writer.add(encoded.sequences)
                    if encoded.details is not None:
                        writer.add_details(place, encoded.details)
                    kept[folder.name] += 1
                    counts["cut"] += encoded.cut
                    windows += encoded.is_window
                elif may_skip or encoded.fault.cause == TOO_LONG:
                    faults.add(place, encoded.fault)
                    counts["too_long" if encoded.fault.cause == TOO_LONG else "skipped"] += 1
                else:
                    refused.add(place, encoded.fault)
        if refused.causes:
            raise refused.stop("Mend them, or set `skip_bad_rows: true` on the dataset to go on without them.")
        total = sum(kept.values()) + counts["too_long"] + counts["skipped"] + too_short
        if split == "train" and counts["too_long"] > model.max_too_long * total:
            key = model.method_spec.length_setting
            raise UserError(
                f"models.{name}: {counts['too_long']:,} of {total:,} rows do not fit {encoder.max_length:,} tokens, "
                f"even without their older turns (first: {faults.first[0].partition(': ')[0]}). "
                f"Raise `train.{key}`, or `max_too_long` ({model.max_too_long:g} of the rows) to train on the rest."
            )
        if split == "train" and not all(kept.values()):
            raise faults.stop(f"No row of '{min(kept, key=kept.__getitem__)}' is left to train on.")
        seen = mixing.rows_per_epoch(kept, model) if split == "train" else kept
        writer.set_copies(np.concatenate([mixing.copies(seen[data], rows) for data, rows in kept.items()]))
    stored = TokenRows(out, split)
    lengths = stored.lengths if len(stored) else np.zeros(1)
    percentiles = {str(p): int(np.percentile(lengths, p, method="higher")) for p in (50, 90, 99, 100)}
    return counts | {
        **({"windows": windows} if windows else {}),
        **({"too_short": too_short} if too_short else {}),
        **_image_counts(stored),
        "rows": len(stored),
        "rows_per_epoch": seen,
        "tokens": len(stored.ids),
        "trained_tokens": int(np.count_nonzero(stored.trained)),
        "length_percentiles": percentiles,
    }


def _image_counts(stored: TokenRows) -> dict[str, int]:
    if not stored.images:
        return {}
    return {
        "images": int(np.count_nonzero(stored.ids > image_ids.IMAGE)),
        "distinct_images": len(stored.images),
        "image_tokens": int(np.count_nonzero(stored.ids >= image_ids.IMAGE)),
    }


def _replayed(model: Model, encoder: Encoder, folder: Path, limit: int, seed: int) -> Iterator[tuple[str, Encoded]]:
    """Encode a seeded sample of a replayed dataset's training rows."""
    results = model.method_spec.encode(encoder, sample(placed_rows(folder, "train"), limit, seed))
    has_texts = "text" in read_json(folder / "summary.json")["shapes"]
    return mixing.sample_of_windows(results, limit, seed) if has_texts else results


def _counted(rows: Iterable[tuple[str, Row]], progress: Progress) -> Iterator[tuple[str, Row]]:
    for row in rows:
        progress.advance()
        yield row


def describe(summary: dict[str, Any]) -> list[str]:
    """Put a tokens summary into lines for the user."""
    train = summary["train"]
    lengths = train["length_percentiles"]
    method = methods.find(summary["method"])
    trained = "" if method.has_rewards or method.has_score_head else f", {train['trained_tokens']:,} trained"
    lines = [
        f"{count(train['rows'], 'row')}, {train['tokens']:,} tokens{trained}; "
        f"length median {lengths['50']:,}, p90 {lengths['90']:,}, p99 {lengths['99']:,}, longest {lengths['100']:,}"
    ]
    if shown := train.get("images"):
        lines.append(
            f"{count(train['distinct_images'], 'distinct image')}, shown {shown:,} times, take "
            f"{train['image_tokens']:,} of those tokens: {train['image_tokens'] / shown:,.0f} each "
            "(`images.max_tokens`)"
        )
    if len(train["rows_per_epoch"]) > 1:
        lines.append("an epoch holds " + ", ".join(f"{n:,} rows of {d}" for d, n in train["rows_per_epoch"].items()))
    for split in (split for split in ("train", "validation", "test") if split in summary):
        if windows := summary[split].get("windows"):
            lines.append(
                f"{count(windows, f'{split} row')} are windows of texts longer than {summary['max_length']:,} tokens"
            )
        if short := summary[split].get("too_short"):
            lines.append(f"{count(short, f'{split} row')} left out as shorter than `min_length` (see left_out.jsonl)")
        if cut := summary[split]["cut"]:
            lines.append(f"{count(cut, f'{split} row')} cut to fit {summary['max_length']:,} tokens; no reply is cut")
        for key, words in (("too_long", f"too long for {summary['max_length']:,} tokens"), ("skipped", "bad")):
            if number := summary[split][key]:
                lines.append(f"warning: {count(number, f'{split} row')} left out as {words} (see left_out.jsonl)")
    return lines + summary["notes"]
