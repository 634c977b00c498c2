"""Excel workbooks. Every cell is the text that the sheet shows."""

import datetime
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from snaketune.data.formats import tables
from snaketune.data.formats.source_file import SourceFile
from snaketune.data.records import Record, fold
from snaketune.errors import UserError, first_line, nearest

NUMBER_FORMAT = re.compile(r'(?:"?([$€£])"?)?(#,##)?(0+)(?:\.(0+))?(%)?')


def read(file: SourceFile) -> Iterator[Record]:
    """Read the sheet that the dataset names, or else the only one with the expected columns."""
    import openpyxl

    name, sheet = file.name, file.sheet
    try:
        book = openpyxl.load_workbook(file.path.open("rb"), read_only=True, data_only=True)
    except Exception as error:
        raise UserError(f"{name}: not an xlsx workbook ({first_line(error)}). Save it again as .xlsx.") from None

    def lines(title: str) -> tables.Lines:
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
        tops = {
            title: [cells for _, cells in islice(tables.filled(lines(title)), tables.HEADER_WITHIN)] for title in titles
        }
        filled = [title for title in titles if tops[title]]
        chosen = [title for title in filled if any(map(file.is_header, tops[title]))] or filled or titles[:1]
        if len(chosen) > 1:
            raise UserError(f"{name}: has rows on the sheets {', '.join(chosen)}. Choose one with `sheet:`.")
        if len(filled) > 1:
            file.note(f"{name}: read the sheet '{chosen[0]}', the only one with the expected columns")
    return tables.records(lines(chosen[0]), file, separated=False)


def _shown(cell: Any) -> str:
    """Return a cell as the sheet shows it. Dates get ISO form, since their look depends on the reader's country."""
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
