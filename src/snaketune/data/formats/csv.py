"""CSV and TSV files, whatever their separator. Every cell is the text that was typed."""

import csv
from collections.abc import Iterator
from itertools import islice
from typing import TextIO

from snaketune.data.formats import tables
from snaketune.data.formats.source_file import SourceFile
from snaketune.data.records import MAX_ROW_CHARACTERS, Record
from snaketune.errors import UserError

NO_SEPARATOR = "\x1f"
"""For a lone column, whose commas a spreadsheet that separates by semicolons does not quote."""


def read(file: SourceFile) -> Iterator[Record]:
    with file.open_text() as text:
        yield from records(text, file)


def records(text: TextIO, file: SourceFile) -> Iterator[Record]:
    """Yield the rows of a file that is already open."""
    return tables.records(_lines(text, file), file, separated=True)


def _lines(text: TextIO, file: SourceFile) -> tables.Lines:
    """Split each line into cells. The separator is the one under which an early line reads as a header."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    top = [line for line in islice(iter(lambda: text.readline(10_000), ""), 200) if line.strip()] or [""]
    choices = [
        (line, mark, next(csv.reader([line], delimiter=mark, skipinitialspace=True)))
        for line in top[: tables.HEADER_WITHIN]
        for mark in tables.SEPARATORS
    ]
    line, mark, header = choices[tables.find_header([cells for *_, cells in choices], file.is_header)]
    if file.whole and len(header) == 1 and file.is_header(header):
        mark = NO_SEPARATOR
    text.seek(0)
    reader, start = csv.reader(text, delimiter=mark, strict=True, skipinitialspace=f"{mark} " in line), 1
    try:
        for cells in reader:
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{file.name}:{start}: cannot read this row ({error}). A cell may hold {MAX_ROW_CHARACTERS:,} characters; "
            'if it starts with " it must end with one, and each " inside it is written twice.'
        ) from None
