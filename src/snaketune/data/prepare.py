"""The dataset stage: sources in; a JSONL file for each split, and summary.json, out. Rows stream through."""

from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from snaketune.config.datasets import Dataset
from snaketune.data import sources, splits
from snaketune.data.builders import Builder
from snaketune.data.checks.bad_rows import BadRows, by_cause
from snaketune.data.checks.extra_columns import ExtraColumns
from snaketune.data.checks.invalid_calls import InvalidCalls
from snaketune.data.checks.output import OutputCheck
from snaketune.data.columns import UNKNOWN_SHAPE
from snaketune.data.defaults import DatasetDefaults
from snaketune.data.images import summary as image_summary
from snaketune.data.images.files import FOLDER, ImageFolder
from snaketune.data.json_replies import JsonText
from snaketune.data.messages import messages_of
from snaketune.data.pipeline import Pipeline
from snaketune.data.records import Record, Row
from snaketune.data.shapes import shape_of
from snaketune.data.splits import leaks
from snaketune.data.splits.recorded_splits import Recorded
from snaketune.data.splits.splitter import Splitter
from snaketune.data.splits.writer import SplitWriter, as_line
from snaketune.data.template_kwargs import template_kwargs
from snaketune.data.unread_keys import UnreadKeys
from snaketune.errors import BadRow, LeftOut, UserError
from snaketune.system.files import write_json
from snaketune.terminal import count

GIVE_UP_AFTER = 1000
"""Rows of an unknown shape, with no good one among them."""


def prepare(
    name: str,
    dataset: Dataset,
    seed: int,
    builder: Builder | None,
    out: Path,
    given: dict[str, Iterable[Record]] | None = None,
    recorded: Recorded | None = None,
    image_files: dict[tuple[Path | None, str], str] | None = None,
) -> dict[str, Any]:
    """Write each split's rows into `out`, and return the summary.

    `given` holds each split's records, where they come from no file. `recorded` has the splits that rows must keep.
    `image_files` gets what `RowImages.read` says of the paths that rows name.
    """
    source_notes: list[str] = []
    files = sources.find(dataset, source_notes.append)
    shares = 0 if given or files["test"] else dataset.split.test_share, dataset.split.validation or 0
    validates = shares[1] or files["validation"] or "validation" in (given or ())
    names = ("train", "test", "validation") if validates else ("train", "test")
    group_by = dataset.split.group_by or (builder.group_by if builder else None)
    pipeline, unread = Pipeline(name, dataset, builder, ImageFolder(out / FOLDER)), UnreadKeys(dataset.ignore)
    splitter = Splitter(name, dataset, seed, shares, group_by, recorded)
    with ExitStack() as stack:
        stack.enter_context(unread.listening())
        writers = {split: stack.enter_context(SplitWriter(out, split)) for split in names}
        are_built = bool(given or (builder and not builder.only_selects))
        stage = _Stage(name, pipeline, splitter, writers, unread, out, are_built=are_built)
        for split in names:
            stage.add_all(given[split] if given else pipeline.read(files[split], source_notes.append), split)
    stage.require_rows()
    summary = stage.finish(source_notes)
    write_json(out / "summary.json", summary)
    if image_files is not None:
        image_files |= pipeline.images.read
    return summary


class _Stage:
    """Checks each shaped row, writes it to its split, and keeps the counts that the summary gives."""

    def __init__(
        self,
        name: str,
        pipeline: Pipeline,
        splitter: Splitter,
        writers: dict[str, SplitWriter],
        unread: UnreadKeys,
        out: Path,
        are_built: bool,
    ) -> None:
        self.at, self.dataset, self.out = f"datasets.{name}", pipeline.dataset, out
        self.pipeline, self.splitter, self.writers, self.unread = pipeline, splitter, writers, unread
        self.defaults = DatasetDefaults(name, self.dataset)
        unread.end_row(f"{self.at}.tools")
        self.bad_rows = BadRows(out / "skipped.jsonl")
        self.extra_columns, self.invalid_calls = ExtraColumns(self.dataset, are_built), InvalidCalls()
        self.shapes, self.left_out = Counter[str](), Counter[str]()
        self.seen: dict[str, set[int]] = {split: set() for split in writers}
        self.output = OutputCheck(f"{self.at}.output", self.dataset.output) if self.dataset.output else None
        self.duplicates = self.json_replies = 0

    def add_all(self, records: Iterable[Record], source_split: str) -> None:
        """Take the records that the source has under one split. Only those of `train` may be held out."""
        for place, row, fault in self.splitter.previewed(self.pipeline.shaped(records, self.defaults.complete)):
            if isinstance(fault, LeftOut):
                self.left_out[fault.cause] += 1
                continue
            if fault:
                self.bad_rows.add(place, fault, row)
            else:
                self._add(place, row, source_split)
            self.unread.end_row(place)
            if not self.shapes and self.bad_rows.causes[UNKNOWN_SHAPE] >= GIVE_UP_AFTER:
                return

    def _add(self, place: str, as_given: Row, source_split: str) -> None:
        row, builder = as_given, self.pipeline.builder
        try:
            self.extra_columns.require_harmless(row)
            variables = template_kwargs(row)
            if not (builder and builder.takes_shaped_rows):  # whose inputs were completed
                row = self.defaults.complete(row, place)
            line, content = as_line(row), splits.content_digest(row)
            split, input_digest = self.splitter.assign(as_given, row, content, source_split)
            if self.output:
                content = splits.content_digest(self.output.checked(row))
        except BadRow as fault:
            self.bad_rows.add(place, fault, row)
            return
        if self.dataset.deduplicate:
            if variables:  # under other ones, the same messages are other tokens
                content = splits.digest([content, variables])
            if content in self.seen[split]:
                self.duplicates += 1
                return
            self.seen[split].add(content)
        self.writers[split].add(place, row, line)
        self.splitter.keep(split, input_digest, source_split)
        self.shapes[shape_of(row)] += 1
        self.json_replies += any(isinstance(message["content"], JsonText) for message in messages_of(as_given))
        self.extra_columns.add(row)
        self.invalid_calls.add(row, place)

    def require_rows(self) -> None:
        """Stop if there are bad rows that may not be skipped, or if a split that is needed has no row."""
        self.pipeline.where.require_rows()
        if (images := self.pipeline.images).named and not images.saw_column and self.pipeline.rows_read:
            raise UserError(f"{self.at}.columns.images: no row has a column '{images.named}'. Check its name.")
        if not self.shapes and self.bad_rows.causes.keys() == {UNKNOWN_SHAPE}:
            raise UserError(self.bad_rows.first[0])
        if self.bad_rows.causes and not (self.dataset.skip_bad_rows and self.shapes):
            skip = f", or set `skip_bad_rows: true` on {self.at} to go on without them" if self.shapes else ""
            raise self.bad_rows.stop(f"Mend them{skip}.")
        if not self.shapes:
            cause = "the builder left out every row of" if self.pipeline.rows_read else "there are no rows in"
            why = f": {by_cause(self.left_out)}" if self.left_out else ""
            raise UserError(f"{self.at}: {cause} {', '.join(self.dataset.source.train)}{why}. Check the source.")
        self.splitter.require_distinct_inputs()
        if "validation" in self.writers and not self.writers["validation"].rows:
            raise UserError(f"{self.at}: no row is a validation row. Raise `split.validation`, or remove it.")

    def finish(self, source_notes: list[str]) -> dict[str, Any]:
        """Remove the training rows that leak, write the replies in the form of `output`, and return the summary."""
        self.seen.clear()  # the search for leaks needs the memory
        pipeline, rows = self.pipeline, {split: writer.rows for split, writer in self.writers.items()}
        splitter, held_out = self.splitter, [split for split in rows if split != "train"]
        inputs = splitter.trained, splitter.held_out
        leaked = leaks.drop_from_training(splitter.at, splitter.dataset.split, self.out, held_out, *inputs)
        rows["train"] -= leaked
        output = {"output": self.output.finish(self.out, list(rows))} if self.output else {}
        return {
            "read": pipeline.rows_read + pipeline.where.left_out,
            **rows,
            "duplicates": self.duplicates,
            "left_out_by_builder": pipeline.rows_dropped + self.left_out.total(),
            **({"leaks_removed": leaked} if leaked or self.dataset.split.drop_leaks else {}),
            **({"left_out_by_where": pipeline.where.left_out} if self.dataset.where else {}),
            "skipped": self.bad_rows.causes.total(),
            "skipped_by_cause": dict(self.bad_rows.causes),
            "shapes": dict(self.shapes),
            **output,
            **image_summary.finish(self.out, list(rows)),
            "features": {split: sorted(writer.features) for split, writer in self.writers.items()},
            "leaks": leaks.find(self.out),
            **({"validation_leaks": leaks.find(self.out, "validation")} if "validation" in rows else {}),
            "notes": self._notes(source_notes)[:50],
        }

    def _notes(self, source_notes: list[str]) -> list[str]:
        notes = self.output.notes() if self.output else []
        if self.json_replies and not self.output:
            notes.append(
                f"{count(self.json_replies, 'row')} had a JSON object or list for a reply, which is trained as its "
                "text. `output: json` holds replies to one schema"
            )
        notes += self.defaults.notes() + self.extra_columns.notes()
        if warning := self.unread.warning():
            notes.append(f"{warning}. Move what the model should see into `content`, and list the rest in `ignore:`")
        notes += self.invalid_calls.notes() + source_notes
        return notes + ([f"left out by the builder: {by_cause(self.left_out)}"] if self.left_out else [])


def describe(summary: dict[str, Any]) -> list[str]:
    """Put a dataset's summary into lines for the user."""
    removed = {
        "left_out_by_where": "left out by `where`",
        "duplicates": "duplicates removed",
        "left_out_by_builder": "left out by the builder",
        "leaks_removed": "training rows removed for having a held-out row's input",
        "skipped": "bad rows skipped (see skipped.jsonl)",
    }
    sizes = [f"{summary[split]:,} {split}" for split in ("train", "validation", "test") if split in summary]
    others = [f"{summary[key]:,} {words}" for key, words in removed.items() if summary.get(key)]
    lines = [f"{count(summary['read'], 'row')} read: {', '.join(sizes + others)}"]
    lines += image_summary.describe(summary)
    for split, found in (("test", summary["leaks"]), ("validation", summary.get("validation_leaks", {}))):
        for first in found.get("examples", [])[:1]:
            # A summary that an earlier release stored has only the lines of the result's own files.
            held_out = first.get("test_place", f"{split}.jsonl:{first['test_line']}")
            trained = first.get("train_place", f"train.jsonl:{first['train_line']}")
            lines.append(
                f"warning: {split} prompts leak: {found['exact']:,} are in training too, and {found['near']:,} nearly "
                f"(first: {held_out} and {trained}). "
                "`split.group_by` keeps related rows in one split, and `split.drop_leaks: true` removes exact repeats."
            )
    return lines + summary["notes"]
