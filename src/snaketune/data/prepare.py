"""The dataset stage: sources in; a JSONL file for each side, and summary.json, out. Rows stream through."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import Any

from snaketune.config.datasets import DEFAULT_TEST_SHARE, Dataset
from snaketune.data import sources, splits
from snaketune.data.builders import Builder
from snaketune.data.checks.bad_rows import BadRows
from snaketune.data.checks.warnings import Findings
from snaketune.data.columns import UNKNOWN_SHAPE, ColumnLayout
from snaketune.data.defaults import Additions
from snaketune.data.messages import messages_of
from snaketune.data.records import MAX_ROW_CHARACTERS, Record, Row, cell, each, too_large
from snaketune.data.shapes import reshape, shape_of, uses_tools
from snaketune.data.sources.where import Selection
from snaketune.data.splits import leaks
from snaketune.data.splits.recorded_splits import Recorded
from snaketune.data.splits.splitter import Sides
from snaketune.data.template_kwargs import template_kwargs
from snaketune.errors import BadRow, LeftOut, UserError
from snaketune.system.files import write_json
from snaketune.terminal import count

SIDES = ("train", "test")
GIVE_UP_AFTER = 1000
"""Rows of an unknown shape, with no good one among them."""

_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


def prepare(
    name: str,
    dataset: Dataset,
    seed: int,
    builder: Builder | None,
    out: Path,
    given: dict[str, Iterable[Record]] | None = None,
    recorded: Recorded | None = None,
) -> dict[str, Any]:
    """Writes each side's rows, and returns the summary.

    `given` holds each side's records, where they come from no file. `recorded` has the sides that rows must keep.
    """
    unused: Counter[str] = Counter()
    notes: list[str] = []
    tally: Counter[str] = Counter()
    shapes: Counter[str] = Counter()
    faults = BadRows(out / "skipped.jsonl")
    files = sources.find(dataset, notes.append)
    share = DEFAULT_TEST_SHARE if dataset.split.test is None else dataset.split.test
    shares = 0 if given or files["test"] else share, dataset.split.validation or 0
    validates = shares[1] or files["validation"] or "validation" in (given or ())
    sides = (*SIDES, "validation") if validates else SIDES
    features: dict[str, set[str]] = {side: set() for side in sides}
    seen: dict[str, set[int]] = {side: set() for side in sides}
    group_by = dataset.split.group_by or (builder.group_by if builder else None)
    dealer = Sides(name, dataset, seed, shares, group_by, recorded)
    with ExitStack() as stack:
        findings = stack.enter_context(Findings(dataset, are_built=bool(builder or given)))
        selection, additions = Selection(name, dataset.where), Additions(name, dataset)
        findings.note_keys(f"datasets.{name}.tools")
        outputs = {
            side: [stack.enter_context((out / f"{side}.{kind}").open("wb")) for kind in ("jsonl", "places")]
            for side in sides
        }
        prompts = stack.enter_context((out / "train.prompts").open("wb"))
        for given_side in sides:
            read = given[given_side] if given else _read(files[given_side], dataset, notes)
            for place, row, fault in dealer.previewed(_rows(selection.of(read), dataset, builder, additions, tally)):
                if isinstance(fault, LeftOut):
                    unused[fault.cause] += 1
                    tally["left_out_by_builder"] += 1
                    continue
                try:
                    if fault:
                        raise fault
                    findings.require_usable(row)
                    as_given, row = row, row if builder and builder.takes_shaped_rows else additions.to(row, place)
                    line, content = _line(row), splits.content_digest(row)
                    side, asked = dealer.of(as_given, row, content, given_side)
                except BadRow as bad:
                    faults.add(place, bad, row)
                    if not shapes and faults.causes[UNKNOWN_SHAPE] >= GIVE_UP_AFTER:
                        break
                    continue
                finally:
                    findings.note_keys(place)
                if dataset.deduplicate:
                    if variables := template_kwargs(row):  # under other ones, the same messages are other tokens
                        content = splits.digest([content, variables])
                    if content in seen[side]:
                        tally["duplicates"] += 1
                        continue
                    seen[side].add(content)
                tally[side] += 1
                dealer.keep(side, asked, given_side)
                shapes[shape_of(row)] += 1
                features[side] |= features_of(row, line)
                findings.add(row, place)
                outputs[side][0].write(line)
                outputs[side][1].write(f"{place}\n".encode())
                if side == "train":
                    prompts.write(leaks.prompt_digest(row).to_bytes(8, "little"))
    seen.clear()
    selection.require_rows()
    if not shapes and faults.causes.keys() == {UNKNOWN_SHAPE}:
        raise UserError(faults.first[0])
    if faults.causes and not (dataset.skip_bad_rows and shapes):
        skip = f", or set `skip_bad_rows: true` on datasets.{name} to go on without them" if shapes else ""
        raise faults.stop(f"Mend them{skip}.")
    by_cause = ": " + "; ".join(f"{cause} ({n:,})" for cause, n in unused.most_common()) if unused else ""
    if not shapes:
        cause = "the builder left out every row of" if tally["read"] else "there are no rows in"
        raise UserError(f"datasets.{name}: {cause} {', '.join(dataset.source.train)}{by_cause}. Check the source.")
    notes += [f"left out by the builder{by_cause}"] if unused else []
    notes[:0] = additions.notes() + findings.notes()
    tally["read"] += selection.left_out
    dealer.require_distinct_inputs()
    if validates and not tally["validation"]:
        raise UserError(f"datasets.{name}: no row is a validation row. Raise `split.validation`, or remove it.")
    leaked = dealer.remove_leaks(out, sides[1:])
    tally["train"] -= leaked
    summary = {
        **{key: tally[key] for key in ("read", *sides, "duplicates", "left_out_by_builder")},
        **({"leaks_removed": leaked} if leaked or dataset.split.drop_leaks else {}),
        **({"left_out_by_where": selection.left_out} if dataset.where else {}),
        "skipped": faults.causes.total(),
        "skipped_by_cause": dict(faults.causes),
        "shapes": dict(shapes),
        "features": {side: sorted(found) for side, found in features.items()},
        "leaks": leaks.find(out),
        **({"validation_leaks": leaks.find(out, "validation")} if validates else {}),
        "notes": notes[:50],
    }
    write_json(out / "summary.json", summary)
    return summary


def describe(summary: dict[str, Any]) -> list[str]:
    """A dataset's summary in words."""
    removed = {
        "left_out_by_where": "left out by `where`",
        "duplicates": "duplicates removed",
        "left_out_by_builder": "left out by the builder",
        "leaks_removed": "training rows removed for having a held-out row's input",
        "skipped": "bad rows skipped (see skipped.jsonl)",
    }
    sides = [f"{summary[side]:,} {side}" for side in ("train", "validation", "test") if side in summary]
    others = [f"{summary[key]:,} {words}" for key, words in removed.items() if summary.get(key)]
    lines = [f"{count(summary['read'], 'row')} read: {', '.join(sides + others)}"]
    for side, found in (("test", summary["leaks"]), ("validation", summary.get("validation_leaks", {}))):
        for first in found.get("examples", [])[:1]:
            # A summary that an earlier release stored has only the lines of the result's own files.
            held_out = first.get("test_place", f"{side}.jsonl:{first['test_line']}")
            trained = first.get("train_place", f"train.jsonl:{first['train_line']}")
            lines.append(
                f"warning: {side} prompts leak: {found['exact']:,} are in training too, and {found['near']:,} nearly "
                f"(first: {held_out} and {trained}). "
                "`split.group_by` keeps related rows on one side, and `split.drop_leaks: true` removes exact repeats."
            )
    return lines + summary["notes"]


def _read(files: list[sources.File], dataset: Dataset, notes: list[str]) -> Iterator[Record]:
    for file in files:
        yield from sources.read(file, dataset, ColumnLayout(dataset.columns).is_header, notes.append)


def _rows(
    source: Iterable[Record], dataset: Dataset, builder: Builder | None, additions: Additions, tally: Counter[str]
) -> Iterator[Record]:
    layout = ColumnLayout(dataset.columns)
    source_row: Row = {}

    def read() -> Iterator[Record]:
        nonlocal source_row
        in_step = not (builder and builder.reads_ahead)
        for record in source:
            tally["read"] += 1
            source_row, made = record.row if in_step else {}, tally["made"]
            yield record
            tally["left_out_by_builder"] += in_step and made == tally["made"]

    def shaped(records: Iterable[Record], layout: ColumnLayout, unless: str = "") -> Iterator[Record]:
        return each(records, lambda row: [row if unless and cell(row, unless) is not None else reshape(row, layout)])

    if builder is None:
        records = shaped(read(), layout)
    elif builder.takes_shaped_rows:
        unless = "" if dataset.columns else builder.unshaped_with
        completed = (
            record
            if record.fault or (unless and cell(record.row, unless) is not None)
            else Record(record.place, additions.to(record.row, record.place))
            for record in shaped(read(), layout, unless)
        )
        records = shaped(builder.build(completed, **dataset.options), ColumnLayout({}))
    else:
        records = shaped(builder.build(read(), **dataset.options), layout)
    column = dataset.split.group_by
    for record in records:
        tally["made"] += 1
        if column and cell(record.row, column) is None:
            groups = cell(source_row, column), cell(record.row, f"source_{column}") if dataset.environment else None
            record.row.update((column, group) for group in groups if group is not None)
        yield record


def _line(row: Row) -> bytes:
    try:
        text = _encode(row)
        if len(text) > MAX_ROW_CHARACTERS:
            raise too_large()
        return f"{text}\n".encode()
    except UnicodeEncodeError:
        raise BadRow("the text holds half of a character", detail="often an emoji that was cut in two") from None
    except (TypeError, ValueError, RecursionError) as error:
        raise BadRow("a value cannot be written as JSON", detail=str(error)) from None


def features_of(row: Row, line: bytes) -> set[str]:
    """What a chat template must be able to show."""
    found = set()
    if b'"tool' in line and uses_tools(row):
        found.add("tools")
        if any(
            len(reply.get("tool_calls", ())) > 1 and after["role"] == "tool" and "tool_call_id" not in after
            for reply, after in pairwise(messages_of(row))
        ):
            found.add("results_without_ids")
    if b"</think>" in line or b'"reasoning_content"' in line:
        replies = [message for message in messages_of(row) if message["role"] == "assistant"]
        if any("reasoning_content" in message or "</think>" in message["content"] for message in replies):
            found.add("reasoning")
    return found
