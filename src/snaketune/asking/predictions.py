"""Every row of a source again, with a model's reply. Rows stream through, and the cache of replies resumes a run."""

import csv
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO, Any

from snaketune.asking.door import NO_REPLY, Answer, Decoding, Door, Question
from snaketune.config.datasets import Dataset
from snaketune.data import sources
from snaketune.data.additions import Additions
from snaketune.data.columns import UNKNOWN_SHAPE
from snaketune.data.prompts import Prompts
from snaketune.data.records import Record, Row, fold
from snaketune.errors import BadRow, UserError
from snaketune.terminal import Progress, say

ROWS_AT_ONCE = 1024
ENDINGS = (".jsonl", ".json", ".csv", ".tsv")
FORMULA = re.compile(r"\s*[=+@-]|[\t\r]")
NUMBER = re.compile(r"[+-]?\d+([.,]\d+)*([eE][+-]?\d+)?%?")


@dataclass(frozen=True)
class Source:
    dataset: Dataset
    prompts: Prompts
    files: list[sources.File]

    def records(self, note: Callable[[str], None] = lambda _: None) -> Iterator[Record]:
        for file in self.files:
            yield from sources.read(file, self.dataset, self.prompts.is_header, note)


@dataclass(frozen=True)
class Survey:
    rows: int
    columns: list[str]
    features: list[str]


def survey(source: Source, added: list[str]) -> Survey:
    """A first pass, so that a row which could not be written back stops the run before any reply is made."""
    rows, columns, additions, features = 0, dict[str, None](), Additions("predict", source.dataset), set[str]()
    for place, row, fault in source.records(say):
        if fault:
            raise UserError(f"{place}: {fault}. Mend it: a row that cannot be read cannot be written back.")
        rows += 1
        columns |= dict.fromkeys(row)
        try:
            asked = additions.to(source.prompts.of(row), place)
            features |= {"tools"} if asked.get("tools") or any(m["role"] == "tool" for m in asked["prompt"]) else set()
        except BadRow as bad:
            if bad.cause == UNKNOWN_SHAPE and rows == 1:
                raise UserError(f"{place}: {bad}") from None
    if not rows:
        raise UserError(f"{', '.join(source.dataset.source.train)}: has no rows. Check the file.")
    if taken := next((column for column in columns if fold(column) in map(fold, added)), None):
        raise UserError(f"the rows have a column '{taken}' already. Name another for the reply, with --column.")
    return Survey(rows, list(columns), sorted(features))


def added_columns(column: str) -> list[str]:
    return [column, *(f"{column}_{part}" for part in ("reasoning", "tool_calls", "fault"))]


def answered(source: Source, door: Door, limit: int, decoding: Decoding) -> Iterator[tuple[Record, Answer]]:
    records, additions = source.records(), Additions("predict", source.dataset)
    while part := list(islice(records, ROWS_AT_ONCE)):
        questions, faults = [], {}
        for number, (place, row, _) in enumerate(part):
            try:
                questions.append(Question(additions.to(source.prompts.of(row), place), limit))
            except BadRow as fault:
                faults[number] = Answer(NO_REPLY, [], 0, "skipped", str(fault))
        answers = iter(door.ask(questions, decoding))
        yield from ((record, faults.get(number) or next(answers)) for number, record in enumerate(part))


def write(rows: Iterable[tuple[Record, Answer]], found: Survey, column: str, out: Path) -> Counter[str]:
    """Returns the faults. A table gets the columns for reasoning and calls only if some reply needs them."""
    faults, used, names = Counter[str](), {column}, added_columns(column)
    progress, lines = Progress("rows", found.rows), out.with_name(f".{out.name}.lines")
    try:
        with lines.open("w", encoding="utf-8") as file:
            for (place, row, _), answer in rows:
                reply, fault = answer.reply, answer.fault + (answer.detail and f": {answer.detail}")
                parts = zip(names, (reply.content, reply.reasoning, reply.tool_calls, fault), strict=True)
                used.update(own := {name: part for name, part in parts if part or name == column})
                if answer.fault and not faults[answer.fault]:
                    say(f"warning: {place}: {fault.replace('_', ' ', 1)}")
                faults.update([answer.fault] if answer.fault else [])
                file.write(json.dumps(row | own, default=str) + "\n")
                progress.advance()
        with lines.open(encoding="utf-8") as file, _replacing(out) as target:
            _convert(map(json.loads, file), [*found.columns, *(name for name in names if name in used)], out, target)
    finally:
        lines.unlink(missing_ok=True)
    return faults


def _convert(rows: Iterable[Row], columns: list[str], out: Path, target: IO[str]) -> None:
    ending = out.suffix.lower()
    if ending in (".csv", ".tsv"):
        table = csv.writer(target, delimiter="," if ending == ".csv" else "\t")
        table.writerow(map(_as_text, columns))
        table.writerows([_as_text(row.get(name)) for name in columns] for row in rows)
        return
    opening, between, closing = ("[\n", ",\n", "\n]\n") if ending == ".json" else ("", "\n", "\n")
    for number, row in enumerate(rows):
        target.write((between if number else opening) + json.dumps(row, ensure_ascii=False))
    target.write(closing)


def _as_text(value: Any) -> str:
    """A spreadsheet would run a cell that begins like a formula, unless an apostrophe stands before it."""
    text = value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)
    return f"'{text}" if FORMULA.match(text) and not NUMBER.fullmatch(text) else text


@contextmanager
def _replacing(out: Path) -> Iterator[IO[str]]:
    draft = out.with_name(f".{out.name}.draft")
    try:
        with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            yield file
        draft.replace(out)
    finally:
        draft.unlink(missing_ok=True)
