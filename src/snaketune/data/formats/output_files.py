"""Writes rows as JSONL, JSON, CSV or TSV. The file appears when it is whole, and has one writer at a time."""

import base64
import csv
import fcntl
import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from snaketune.data.formats.tables import Unnamed
from snaketune.data.json_values import SpeltFloat
from snaketune.data.records import Row
from snaketune.errors import UserError

ENDINGS = (".jsonl", ".json", ".csv", ".tsv")
FORMULA = re.compile(r"\s*[=+@-]|[\t\r]")
NUMBER = re.compile(r"[+-]?\d+([.,]\d+)*([eE][+-]?\d+)?%?")


@contextmanager
def replacing(out: Path) -> Iterator[IO[str]]:
    """Open a draft that replaces `out` at the end. The draft is its own lock, which the kernel frees after a kill."""
    target = out.resolve()
    draft = target.with_name(f".{target.name}.draft")
    with draft.open("a", encoding="utf-8", errors="backslashreplace", newline="") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            ours = os.path.samestat(os.fstat(file.fileno()), draft.lstat())  # its holder may just have renamed it
        except (BlockingIOError, FileNotFoundError):
            ours = False
        if not ours:
            raise UserError(f"--out {out}: another run is writing it. Wait for that to end, or name another file.")
        try:
            file.truncate(0)
            yield file
            file.flush()
            draft.replace(target)
        except BaseException:
            draft.unlink(missing_ok=True)
            raise


def write(rows: Iterable[Row], columns: list[str], out: Path, file: IO[str]) -> None:
    """Write rows in the format that the ending of `out` names. A table has those of `columns` that some row has."""
    ending = out.suffix.lower()
    if ending in (".json", ".jsonl"):
        opening, between, closing = ("[\n", ",\n", "\n]\n") if ending == ".json" else ("", "\n", "\n")
        for number, row in enumerate(rows):
            file.write((between if number else opening) + _as_json(row))
        file.write(closing)
        return
    with tempfile.TemporaryFile("w+", dir=out.parent) as lines:
        used = set[str]()
        for row in rows:
            used.update(row)
            lines.write(json.dumps({name: _as_text(value) for name, value in row.items()}) + "\n")
        lines.seek(0)
        columns = [name for name in columns if name in used]
        table = csv.writer(file, delimiter="," if ending == ".csv" else "\t")
        table.writerow("" if isinstance(name, Unnamed) else _as_text(name) for name in columns)
        table.writerows([row.get(name, "") for name in columns] for row in map(json.loads, lines))


def _as_json(value: Any) -> str:
    """Encode a value, with each number spelt as it was read: a float would round a long one."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_as_json(str(key))}: {_as_json(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_as_json, value))}]"
    if isinstance(value, bytes):
        return f'"{base64.b64encode(value).decode()}"'
    return value.spelling if isinstance(value, SpeltFloat) else json.dumps(value, ensure_ascii=False, default=str)


def _as_text(value: Any) -> str:
    """Return a cell's text. One that begins like a formula gets an apostrophe, or a spreadsheet would run it."""
    text = value if isinstance(value, str) else "" if value is None else _as_json(value)
    return f"'{text}" if FORMULA.match(text) and not NUMBER.fullmatch(text) else text
