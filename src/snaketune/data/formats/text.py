"""Documents: each `.txt` or `.md` file is one row of plain text."""

import re
from collections.abc import Iterator

from snaketune.data.formats.source_file import IsHeader, SourceFile
from snaketune.data.formats.tables import SEPARATORS
from snaketune.data.records import MAX_ROW_CHARACTERS, Record, too_large
from snaketune.errors import UserError

JSON_ROWS = re.compile(r'\s*(\[\s*)?\{\s*"')


def read(file: SourceFile) -> Iterator[Record]:
    """Read a document. Unless `format: text` is set, refuse a table or JSON that was only saved under its ending."""
    with file.open_text() as opened:
        name, text = file.name, opened.read(MAX_ROW_CHARACTERS + 1)
    if len(text) > MAX_ROW_CHARACTERS:
        yield Record(name, {"line": text[:1000]}, too_large())
        return
    if not file.format and (kind := _format_of_rows(text[:10_000], file.is_header)):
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
