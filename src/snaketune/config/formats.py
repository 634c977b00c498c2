"""The table of file formats that a dataset's `source` can have. Their readers are in `data/formats/`."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple


class FileFormat(NamedTuple):
    reader: str
    """The module of `data/formats/` whose `read` yields a file's records."""
    endings: tuple[str, ...]


FORMATS = {
    "jsonl": FileFormat("jsonl", (".jsonl", ".ndjson")),
    "json": FileFormat("json", (".json",)),
    "csv": FileFormat("csv", (".csv",)),
    "tsv": FileFormat("csv", (".tsv",)),
    "parquet": FileFormat("parquet", (".parquet",)),
    "xlsx": FileFormat("xlsx", (".xlsx",)),
    "text": FileFormat("text", (".txt", ".md", ".text")),
}

if TYPE_CHECKING:
    FormatName = str
else:
    FormatName = Literal[tuple(FORMATS)]


def format_by_ending(name: str | Path) -> str | None:
    """Return the format that a file's ending names, before any `.gz` or `.zst`."""
    ending = Path(str(name).lower().removesuffix(".gz").removesuffix(".zst")).suffix
    return next((kind for kind, entry in FORMATS.items() if ending in entry.endings), None)
