"""CSV, TSV and xlsx as people save them. Every cell is the text that was typed."""

import csv
import datetime
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice, tee
from pathlib import Path
from typing import Any, TextIO

from snaketune.data.records import MAX_ROW_CHARACTERS, Record, fold
from snaketune.errors import BadRow, LeftOut, UserError, first_line, nearest

HEADER_WITHIN = 30
SEPARATORS = ",;\t|"
NO_SEPARATOR = "\x1f"
"""For a lone column, whose commas a spreadsheet that separates by semicolons does not quote."""
SENTENCE = re.compile(r"[?!.][\s,;|]*$|(\S+\s+){4}\S")
NUMBER_FORMAT = re.compile(r'(?:"?([$€£])"?)?(#,##)?(0+)(?:\.(0+))?(%)?')

Lines = Iterable[tuple[int, list[str]]]
IsHeader = Callable[[list[str]], bool]
Note = Callable[[str], None]


class Unnamed(str):
    """Stands for the name of a column that has none in the header."""


def read_csv(file: TextIO, name: str, is_header: IsHeader, note: Note, whole: bool = False) -> Iterator[Record]:
    """Reads the rows below the header. The separator is the one under which an early line reads as a header.

    With `whole`, empty rows and unnamed columns are kept too, so that the table can be written back.
    """
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    top = [line for line in islice(iter(lambda: file.readline(10_000), ""), 200) if line.strip()][:HEADER_WITHIN]
    file.seek(0)
    choices = [
        (line, mark, next(csv.reader([line], delimiter=mark, skipinitialspace=True)))
        for line in top
        for mark in SEPARATORS
    ]
    line, mark, header = choices[_header_among([cells for *_, cells in choices], is_header)] if top else ("", ",", [])
    if whole and len(header) == 1 and is_header(header):
        mark = NO_SEPARATOR
    reader = csv.reader(file, delimiter=mark, strict=True, skipinitialspace=f"{mark} " in line)

    def lines() -> Lines:
        start = 1
        try:
            for cells in reader:
                yield start, cells
                start = reader.line_num + 1
        except csv.Error as error:
            raise UserError(
                f"{name}:{start}: cannot read this row ({error}). A cell may hold {MAX_ROW_CHARACTERS:,} characters; "
                'if it starts with " it must end with one, and each " inside it is written twice.'
            ) from None

    return _records(lines(), name, is_header, note, whole)


def read_xlsx(
    path: Path, name: str, sheet: str | None, is_header: IsHeader, note: Note, whole: bool = False
) -> Iterator[Record]:
    import openpyxl

    try:
        book = openpyxl.load_workbook(path.open("rb"), read_only=True, data_only=True)
    except Exception as error:
        raise UserError(f"{name}: not an xlsx workbook ({first_line(error)}). Save it again as .xlsx.") from None

    def lines(title: str) -> Lines:
        book[title].reset_dimensions()  # some programs record a wrong size, which would cut rows off
        number = 0
        try:
            for number, row in enumerate(book[title].iter_rows(), 1):
                cells = [_shown(cell) for cell in row]
                while cells and not cells[-1]:  # a cell that only has a style
                    cells.pop()
                yield number, cells
        except Exception as error:  # a sheet is parsed only as it is read
            raise UserError(
                f"{name}: the sheet '{title}' cannot be read after row {number} ({first_line(error):.80}). "
                "Mend it there, or save it again as .xlsx."
            ) from None

    titles = [each.title for each in book.worksheets]
    if sheet is not None:
        chosen = [title for title in titles if fold(title) == fold(sheet)]
        if not chosen:
            raise UserError(f"{name}: `sheet:` there is no sheet '{sheet}'. {nearest(sheet, titles)}")
    else:
        tops = {title: [cells for _, cells in islice(_filled(lines(title)), HEADER_WITHIN)] for title in titles}
        filled = [title for title in titles if tops[title]]
        chosen = [title for title in filled if any(map(is_header, tops[title]))] or filled or titles[:1]
        if len(chosen) > 1:
            raise UserError(f"{name}: has rows on the sheets {', '.join(chosen)}. Choose one with `sheet:`.")
        if len(filled) > 1:
            note(f"{name}: read the sheet '{chosen[0]}', the only one with the expected columns")
    return _records(lines(chosen[0]), name, is_header, note, whole, separated=False)


def _shown(cell: Any) -> str:
    """A cell as the spreadsheet shows it; dates in ISO form, since their look depends on the reader's country."""
    value = cell.value
    if value is None or isinstance(value, str):
        return (value or "").replace("_x000D_", "").replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime):
        return value.date().isoformat() if value.time() == datetime.time() else value.isoformat(" ")
    if not isinstance(value, int | float):
        return str(value)
    if not (layout := NUMBER_FORMAT.fullmatch(cell.number_format or "")):
        return f"{value:.15g}" if isinstance(value, float) else str(value)
    currency, thousands, whole, decimals, percent = layout.groups("")
    width = len(whole) + (len(decimals) + 1 if decimals else 0)
    return f"{currency}{value * (100 if percent else 1):0{width}{',' if thousands else ''}.{len(decimals)}f}{percent}"


def _width(cells: list[str]) -> int:
    return sum(bool(text.strip()) for text in cells)


def _filled(lines: Lines) -> Iterator[tuple[int, list[str]]]:
    return (line for line in lines if any(text.strip() for text in line[1]))


def _header_among(lines: list[list[str]], is_header: IsHeader) -> int:
    """Finds the header: the first line of known names, or with none, the first wide line.

    A lone known word may be a title. So a wider line of known names wins over it, unless that reads like a sentence.
    """
    known = [index for index, cells in enumerate(lines) if is_header(cells)]
    wide = [index for index in known or range(len(lines)) if _width(lines[index]) > 1]
    if known and known[:1] != wide[:1]:
        wide = [index for index in wide if not any(map(SENTENCE.search, lines[index]))]
    return next(iter(wide or known), 0)


def _records(
    lines: Lines, name: str, is_header: IsHeader, note: Note, whole: bool, separated: bool = True
) -> Iterator[Record]:
    """Only in a `separated` file may a cell past the header's end be a part of the one before it."""
    ahead, rest = tee(lines)
    top = list(islice(_filled(ahead), HEADER_WITHIN))
    del ahead  # or `tee` would keep every line for it
    if not top:
        return
    at = _header_among([cells for _, cells in top], is_header)
    start, header = top[at][0], [text.strip() for text in top[at][1]]
    if whole and at and top[at - 1][0] == start - 1 and _width(top[at - 1][1]) >= _width(header) > 1:
        raise UserError(
            f"{name}:{start}: this line reads as the header, but the one above it is as wide. If the header is "
            "further up, name its prompt with --prompt COLUMN. If not, put an empty line between the two."
        )
    if at:
        note(f"{name}: the header is on line {start}; what stands above it is not data")
    named = [fold(text) for text in header if text]
    if twice := next((text for text in header if named.count(fold(text)) > 1), None):
        raise UserError(f"{name}:{start}: two columns are called '{twice}'. Rename one.")
    last = max(index for index, text in enumerate(header) if text)
    below = (line for line in rest if line[0] > start)
    for number, cells in _to_last_row(below) if whole else _filled(below):
        fault: BadRow | None = None
        if [text.strip().lstrip("\ufeff") for text in cells] == header and not (whole and len(named) == 1):
            note(f"{name}:{number}: the header is repeated here, and is not data")
            if not whole:
                continue
            fault = LeftOut("the header is repeated")
        if _width(cells[last + 1 :]) and (not whole or (separated and len(cells) > len(header))):
            fault = BadRow("the row has more cells than the header", detail="quote a cell that holds the separator")
        columns = _naming_all(header, 0 if separated else len(cells)) if whole else header
        row = {column: cells[index] if index < len(cells) else "" for index, column in enumerate(columns) if column}
        yield Record(f"{name}:{number}", row, fault)


def _to_last_row(lines: Lines) -> Lines:
    """Leaves out the lines without any cell that end a file."""
    blank: list[int] = []
    for number, cells in lines:
        if cells:
            yield from ((each, []) for each in blank)
            yield number, cells
            blank.clear()
        else:
            blank.append(number)


def _naming_all(header: list[str], width: int) -> list[str]:
    """Gives each column without a name one by its place, such as `column 3`."""
    names = header + [""] * (width - len(header))
    for index in (index for index, text in enumerate(names) if not text):
        made = f"column {index + 1}"
        while made in header:
            made += "_"
        names[index] = Unnamed(made)
    return names
