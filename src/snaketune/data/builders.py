"""Builders make rows out of a source's rows: a built-in one from `tasks`, or a user's function."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snaketune.data.records import Record, Row, each
from snaketune.errors import BadRow, UserError, first_line
from snaketune.system.user_code import load_function, where


@dataclass(frozen=True)
class Builder:
    build: Callable[..., Iterator[Record]]
    """Called with the records, then the dataset's `options:` as keywords."""
    takes_shaped_rows: bool = False
    """Whether it reads rows that are already `messages`, rather than the source's own columns."""
    unshaped_with: str = ""
    """Even so, a row with this column reaches it as it is."""
    reads_ahead: bool = False
    """It needs the whole source at once, and so marks the rows that it leaves out itself, with `LeftOut`."""
    only_selects: bool = False
    """The rows that it keeps are unchanged, so their columns are checked and read as those of any source."""
    group_by: str | None = None
    """A column of its rows that keeps related ones on one side, unless `split.group_by` names another."""

    @property
    def options(self) -> list[str]:
        return list(inspect.signature(self.build).parameters)[1:]


def user_builder(file: Path, name: str) -> Builder:
    """Load a user's `function(row, **options)`, which returns a row, several, or None to leave the row out."""
    function = load_function(file, name)

    def build(records: Iterable[Record], **options: Any) -> Iterator[Record]:
        try:
            inspect.signature(function).bind({}, **options)
        except TypeError as error:
            raise UserError(f"{file}: {name}(row, **options) cannot take the dataset's `options:`: {error}.") from None

        def convert(row: Row) -> list[Row]:
            try:
                made = function(dict(row), **options)
                rows: list[Any] = [] if made is None else [made] if isinstance(made, Mapping | str) else list(made)
            except Exception as error:
                cause = f"the builder raised {type(error).__name__}"
                raise BadRow(cause, detail=f"{where(error, file)}: {first_line(error)}") from None
            if not all(isinstance(item, Mapping) and all(isinstance(key, str) for key in item) for item in rows):
                raise BadRow("the builder should return a dict, a list of dicts, or None", detail=f"{file}:{name}")
            return [dict(item) for item in rows]

        return each(records, convert)

    return Builder(build)
