"""Turns the lines of a table, as people save it, into records: finds the header, and names each cell by it."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice, tee

from snaketune.data.formats.source_file import IsHeader, SourceFile
from snaketune.data.records import Record, fold
from snaketune.errors import BadRow, LeftOut, UserError

HEADER_WITHIN = 30
SEPARATORS = ",;\t|"
SENTENCE = re.compile(r"[?!.][\s,;|]*$|(\S+\s+){4}\S")

Lines = Iterable[tuple[int, list[str]]]
"""Each line's number and cells."""


class Unnamed(str):
    """A made-up name for a column that has none in the header."""


def _width(cells: list[str]) -> int:
    return sum(bool(text.strip()) for text in cells)


def filled(lines: Lines) -> Iterator[tuple[int, list[str]]]:
    return (line for line in lines if any(text.strip() for text in line[1]))


def find_header(lines: list[list[str]], is_header: IsHeader) -> int:
    """Return the header's index: the first line of known names, or with none, the first wide line.

    A lone known word may be a title. So a wider line of known names wins over it, unless that reads like a sentence.
    """
    known = [index for index, cells in enumerate(lines) if is_header(cells)]
    wide = [index for index in known or range(len(lines)) if _width(lines[index]) > 1]
    if known and known[:1] != wide[:1]:
        wide = [index for index in wide if not any(map(SENTENCE.search, lines[index]))]
    return next(iter(wide or known), 0)


def records(lines: Lines, file: SourceFile, separated: bool) -> Iterator[Record]:
    """Yield the rows below the header.

    Only in a `separated` file, such as a CSV, may a cell past the header's end be a part of the one before it.
    """
    name, whole = file.name, file.whole
    ahead, rest = tee(lines)
    top = list(islice(filled(ahead), HEADER_WITHIN))
    del ahead  # or `tee` would keep every line for it
    if not top:
        return
    at = find_header([cells for _, cells in top], file.is_header)
    start, header = top[at][0], [text.strip() for text in top[at][1]]
    if whole and at and top[at - 1][0] == start - 1 and _width(top[at - 1][1]) >= _width(header) > 1:
        raise UserError(
            f"{name}:{start}: this line reads as the header, but the one above it is as wide. If the header is "
            "further up, name its prompt with --prompt COLUMN. If not, put an empty line between the two."
        )
    if at:
        file.note(f"{name}: the header is on line {start}; what stands above it is not data")
    named = [fold(text) for text in header if text]
    if twice := next((text for text in header if named.count(fold(text)) > 1), None):
        raise UserError(f"{name}:{start}: two columns are called '{twice}'. Rename one.")
    last = max(index for index, text in enumerate(header) if text)
    below = (line for line in rest if line[0] > start)
    for number, cells in _to_last_row(below) if whole else filled(below):
        fault: BadRow | None = None
        if [text.strip().lstrip("\ufeff") for text in cells] == header and not (whole and len(named) == 1):
            file.note(f"{name}:{number}: the header is repeated here, and is not data")
            if not whole:
                continue
            fault = LeftOut("the header is repeated")
        if _width(cells[last + 1 :]) and (not whole or (separated and len(cells) > len(header))):
            fault = BadRow("the row has more cells than the header", detail="quote a cell that holds the separator")
        columns = _naming_all(header, 0 if separated else len(cells)) if whole else header
        row = {column: cells[index] if index < len(cells) else "" for index, column in enumerate(columns) if column}
        yield Record(f"{name}:{number}", row, fault)


def _to_last_row(lines: Lines) -> Lines:
    """Leave out the lines without any cell that end a file."""
    blank: list[int] = []
    for number, cells in lines:
        if cells:
            yield from ((each, []) for each in blank)
            yield number, cells
            blank.clear()
        else:
            blank.append(number)


def _naming_all(header: list[str], width: int) -> list[str]:
    """Give each column without a name one by its place, such as `column 3`."""
    names = header + [""] * (width - len(header))
    for index in (index for index, text in enumerate(names) if not text):
        made = f"column {index + 1}"
        while made in header:
            made += "_"
        names[index] = Unnamed(made)
    return names
