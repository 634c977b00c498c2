"""CSV, TSV and xlsx as people save them. Every cell is the text that was typed."""

import csv
import datetime
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from snaketune.data.records import MAX_ROW_CHARACTERS, Record, fold
from snaketune.errors import BadRow, UserError, first_line, nearest

HEADER_WITHIN = 30
SEPARATORS = ",;\t|"
NUMBER_FORMAT = re.compile(r'(?:"?([$€£])"?)?(#,##)?(0+)(?:\.(0+))?(%)?')

Lines = Iterable[tuple[int, list[str]]]
IsHeader = Callable[[list[str]], bool]
Note = Callable[[str], None]


def read_csv(file: TextIO, name: str, is_header: IsHeader, note: Note) -> Iterator[Record]:
    """The separator is the one under which an early line reads as a header."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    top = [line for line in islice(iter(lambda: file.readline(10_000), ""), 200) if line.strip()][:HEADER_WITHIN]
    file.seek(0)
    choices = [
        (line, mark, next(csv.reader([line], delimiter=mark, skipinitialspace=True)))
        for line in top
        for mark in SEPARATORS
    ]
    headers = [choice for choice in choices if is_header(choice[2])]
    # A lone known word could be a title or a cell, so a wider header wins; with no known one, the first wide line.
    wide = [choice for choice in headers or choices if _width(choice[2]) > 1]
    line, mark, _ = next(iter(wide or headers or choices), ("", ",", []))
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

    return _records(lines(), name, is_header, note)


def read_xlsx(path: Path, name: str, sheet: str | None, is_header: IsHeader, note: Note) -> Iterator[Record]:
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
                yield number, [_shown(cell) for cell in row]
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
    return _records(lines(chosen[0]), name, is_header, note)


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


def _records(lines: Lines, name: str, is_header: IsHeader, note: Note) -> Iterator[Record]:
    rest = _filled(lines)
    top = list(islice(rest, HEADER_WITHIN))
    if not top:
        return
    candidates = [index for index, (_, cells) in enumerate(top) if is_header(cells)] or range(len(top))
    at = next((index for index in candidates if _width(top[index][1]) > 1), candidates[0])
    if at:
        note(f"{name}: the header is on line {top[at][0]}; what stands above it is not data")
    header = [text.strip() for text in top[at][1]]
    named = [fold(text) for text in header if text]
    if twice := next((text for text in header if named.count(fold(text)) > 1), None):
        raise UserError(f"{name}:{top[at][0]}: two columns are called '{twice}'. Rename one.")
    last = max(index for index, text in enumerate(header) if text)
    for number, cells in chain(top[at + 1 :], rest):
        if [text.strip().lstrip("\ufeff") for text in cells] == header:
            note(f"{name}:{number}: the header is repeated here, and is not data")
            continue
        row = {column: cells[index] if index < len(cells) else "" for index, column in enumerate(header) if column}
        fault = None
        if _width(cells[last + 1 :]):
            fault = BadRow("the row has more cells than the header", detail="quote a cell that holds the separator")
        yield Record(f"{name}:{number}", row, fault)
