"""Documents: each `.txt` or `.md` file is one row of plain text."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from snaketune.data.formats.tables import SEPARATORS, IsHeader
from snaketune.data.records import MAX_ROW_CHARACTERS, Record, too_large
from snaketune.errors import UserError

ENDINGS = (".txt", ".md")
JSON_ROWS = re.compile(r'\s*(\[\s*)?\{\s*"')


def is_document(name: str | Path) -> bool:
    return str(name).lower().removesuffix(".gz").endswith(ENDINGS)


def read_text(file: TextIO, name: str, is_header: IsHeader | None) -> Iterator[Record]:
    """Read a document. With `is_header`, refuse a table or JSON that was only saved under such an ending."""
    text = file.read(MAX_ROW_CHARACTERS + 1)
    if len(text) > MAX_ROW_CHARACTERS:
        yield Record(name, {"line": text[:1000]}, too_large())
        return
    if is_header and (kind := _format_of_rows(text[:10_000], is_header)):
        raise UserError(f"{name}: seems to hold rows. Set `format: {kind}`, or `format: text` if it is one document.")
    yield Record(name, {"text": text})


def _format_of_rows(start: str, is_header: IsHeader) -> str:
    if JSON_ROWS.match(start):
        return "jsonl"
    top = [line.strip() for line in start.splitlines() if line.strip()][:5]
    if len(top) > 1 and len({line.count("\t") for line in top}) == 1 and "\t" in top[0]:
        return "tsv"
    cells = ([cell.strip('" ') for cell in line.split(mark)] for line in top[:1] for mark in SEPARATORS if mark in line)
    return "csv" if any(map(is_header, cells)) else ""
