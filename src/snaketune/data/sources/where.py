"""A dataset's `where:`, which keeps the source's rows that have the given values."""

import unicodedata
from collections.abc import Iterable, Iterator
from decimal import Decimal, InvalidOperation
from typing import Any

from snaketune.config.document import FLOAT
from snaketune.config.spelling import spell
from snaketune.data.records import Record, cell, fold
from snaketune.errors import UserError, nearest

SHOWN_VALUES = 8


class RowFilter:
    def __init__(self, name: str, where: dict[str, list[Any]]) -> None:
        self.name, self.where = name, where
        self.kept = self.left_out = 0
        self.columns: set[str] = set()
        self.values: dict[str, set[str]] = {column: set() for column in where}

    def apply(self, records: Iterable[Record]) -> Iterator[Record]:
        """Yield the records that match. One that could not be read passes, to be reported."""
        for record in records:
            if not self.where or record.fault:
                yield record
                continue
            self.columns.update(record.row)
            values = {column: cell(record.row, column) for column in self.where}
            if all(any(_same(values[column], one) for one in wanted) for column, wanted in self.where.items()):
                self.kept += 1
                yield record
                continue
            self.left_out += 1
            for column, value in values.items():
                if len(self.values[column]) < SHOWN_VALUES:
                    self.values[column].add(repr(value)[:40])

    def require_rows(self) -> None:
        """Stop if a column is in no row, or if no row matched."""
        for column in self.where if self.columns else ():
            if fold(column) not in map(fold, self.columns):
                hint = nearest(column, self.columns)
                raise UserError(f"datasets.{self.name}.where.{column}: no row has that column. {hint}")
        if self.left_out and not self.kept:
            wanted = " and ".join(f"{column} {' or '.join(map(spell, each))}" for column, each in self.where.items())
            found = "; ".join(f"{column} has {', '.join(sorted(seen))}" for column, seen in self.values.items())
            raise UserError(f"datasets.{self.name}.where: no row has {wanted}. Ask for values that occur: {found}.")


def _plain(value: Any) -> str:
    """Drop what varies among typists: letter case, full-width forms, outer spaces and a closing full stop."""
    text = "" if value is None else unicodedata.normalize("NFKC", str(value)).strip().casefold()
    return text.removesuffix(".") or text


def _same(value: Any, wanted: Any) -> bool:
    """A table's cells are all text, so 1 is also `1.0`, `1,0` and ` 1`, and true is also `TRUE` and `1`."""
    text = _plain(value)
    if isinstance(wanted, str) and "." in wanted and FLOAT.fullmatch(wanted) and isinstance(value, int | float):
        return value == float(wanted)  # a stored number has no spelling to match
    if wanted is None or isinstance(wanted, str):
        return text == _plain(wanted)
    if text in ("true", "false"):
        return (text == "true") == wanted
    if len(text.partition(",")[2]) != 3:  # 1,000 may be a thousand
        text = text.replace(",", ".")
    try:
        return Decimal(text) == Decimal(str(wanted + 0))
    except InvalidOperation:
        return False
