"""Rows that Arrow holds: `save_to_disk` folders, and what any reader of an Arrow format needs."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from snaketune.data.records import Record, Row
from snaketune.errors import UserError, first_line

BATCH = 1000
BATCH_BYTES = 50_000_000


def batch_rows(size: int, rows: int) -> int:
    """Return how many rows of a table of so many bytes to hold at once. Rows with images are large."""
    return max(1, min(BATCH, BATCH_BYTES * rows // max(1, size)))


def read_saved(path: Path, name: str) -> Iterator[Record]:
    import datasets

    def leave_encoded(feature: Any) -> None:
        """An image is known by its file's bytes, which decoding would lose."""
        if isinstance(feature, datasets.Image):
            feature.decode = False
        for inner in (
            feature.values() if isinstance(feature, dict) else filter(None, [getattr(feature, "feature", None)])
        ):
            leave_encoded(inner)

    def rows() -> Iterator[Row]:
        saved = datasets.Dataset.load_from_disk(str(path))
        leave_encoded(saved.info.features)
        for batch in saved.with_format(None).iter(batch_rows(saved.data.nbytes, len(saved))):
            yield from (dict(zip(batch, values, strict=True)) for values in zip(*batch.values(), strict=True))

    return records(rows(), name, "a folder written by save_to_disk")


def records(rows: Iterable[Row], name: str, expected: str) -> Iterator[Record]:
    """Number the rows, and turn Arrow's errors into a `UserError` that says what file was `expected`."""
    import pyarrow

    try:
        for number, row in enumerate(rows, 1):
            yield Record(f"{name}:row {number}", {column: _unpadded(value) for column, value in row.items()})
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise UserError(f"{name}: cannot be read as {expected} ({first_line(error)}). Write it again.") from None


def _unpadded(value: Any) -> Any:
    """Take out the nulls by which Arrow gives every object in a column the keys of all the others."""
    if isinstance(value, dict):
        return {key: _unpadded(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return [_unpadded(item) for item in value]
    if isinstance(value, float) and value != value:
        return None
    return value if isinstance(value, str | int | float | bytes | None) else str(value)
