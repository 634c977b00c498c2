"""Finds a dataset's files and reads each by its format."""

import gzip
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from snaketune.config.datasets import Dataset
from snaketune.config.hub import hub_dataset
from snaketune.config.inputs import matching
from snaketune.data.formats import arrow, documents, json_files, tables
from snaketune.data.records import Record
from snaketune.data.sources import hub
from snaketune.errors import UserError
from snaketune.system.files import files_under

FORMATS = {"jsonl", "json", "csv", "tsv", "parquet", "xlsx", "text"}
HELD_OUT = ("test", "validation", "dev", "eval")


class File(NamedTuple):
    name: str
    """As the user knows it."""
    path: Path


def find(dataset: Dataset, note: tables.Note) -> dict[str, list[File]]:
    """The files of each split. `test` and `validation` are empty if rows are still to be held out."""
    found: dict[str, list[File]] = {"train": [], "test": [], "validation": []}
    for side, sources in dataset.source:
        for source in sources:
            splits = _splits(source, dataset)
            held_out = next((name for name in HELD_OUT[side == "validation" :] if name in splits), None)
            main = next(iter(splits)) if len(splits) == 1 else "train" if side == "train" else held_out
            if main is None or main not in splits:
                raise UserError(f"{source}: has the splits {', '.join(splits)}. Name one, as in {source}/SPLIT.")
            found[side] += splits.pop(main)
            given = dataset.source.validation or dataset.split.validation is not None
            if held_out in splits and not dataset.source.test and dataset.split.test is None:
                taken = held_out != "test" and {source, f"{source}/{held_out}"} & {*dataset.source.validation}
                found["test"] += [] if taken else splits.pop(held_out)
            # Where the test rows are named apart, a split that is left over may be those very rows.
            own = next((name for name in HELD_OUT[1:] if name in splits), None)
            if own and side == "train" and not given and not dataset.source.test:
                found["validation"] += splits.pop(own)
            if splits:
                note(f"{source}: the splits {', '.join(splits)} are not used")
    return found


def every_file(dataset: Dataset) -> list[File]:
    """Of a source that is not split any further."""
    found = []
    for source in dataset.source.train:
        if len(splits := _splits(source, dataset)) > 1:
            raise UserError(f"{source}: has the splits {', '.join(splits)}. Name one, as in {source}/SPLIT.")
        found += [file for files in splits.values() for file in files]
    return found


def _splits(source: str, dataset: Dataset) -> dict[str, list[File]]:
    if ref := hub_dataset(source, dataset.subset):
        return {
            split: [File(f"hf://datasets/{ref.repo}/{name}", path) for name, path in files.items()]
            for split, files in hub.download(ref).items()
        }
    if (listing := Path(source).expanduser() / "dataset_dict.json").is_file():
        try:
            names = json.loads(listing.read_text())["splits"]
        except (ValueError, LookupError, TypeError, RecursionError):
            raise UserError(f"{listing}: does not list the splits. Write the folder again with save_to_disk.") from None
        return {name: [File(f"{source}/{name}", listing.with_name(name))] for name in names}
    files = []
    for path in matching(source):
        inside = _documents(path) if path.is_dir() and not (path / "state.json").is_file() else [path]
        files += [File(str(each), each) for each in inside]
    kinds = {documents.is_document(file.name): file.name for file in files}
    if len(kinds) > 1 and not dataset.format:
        raise UserError(f"{source}: matches a document, {kinds[True]}, and {kinds[False]}. Match one kind of file.")
    return {"train": files}


def _documents(folder: Path) -> list[Path]:
    """List a folder's documents. One with other files is refused, or the README beside some data would be trained."""
    files = files_under(folder)
    if other := next((file for file in files if not documents.is_document(file)), None if files else "no file"):
        raise UserError(
            f"{folder}: a folder must be from save_to_disk, or hold only .txt and .md files, and this has {other}. "
            f"Name its files, as in {folder}/*.jsonl or {folder}/**/*.txt."
        )
    return files


def read(
    file: File, dataset: Dataset, is_header: tables.IsHeader, note: tables.Note, whole: bool = False
) -> Iterator[Record]:
    """Reads a file by its format. With `whole`, a table's empty rows and unnamed columns are kept."""
    name, path = file
    ending = Path(name.lower().removesuffix(".gz")).suffix.lstrip(".").replace("ndjson", "jsonl")
    # A .txt of prompts to answer probably has one on each line, so it is not taken for a document unasked.
    kind = dataset.format or ("text" if documents.is_document(name) and not whole else ending)
    if dataset.sheet is not None and kind != "xlsx":
        raise UserError(f"{name}: `sheet:` applies to xlsx files only. Remove it.")
    if path.is_dir():
        yield from arrow.read_saved(path, name)
    elif kind not in FORMATS:
        raise UserError(f"{name}: the ending names no format. Set `format:` to one of {', '.join(sorted(FORMATS))}.")
    elif kind == "parquet":
        yield from arrow.read_parquet(path, name)
    elif kind == "xlsx":
        yield from tables.read_xlsx(path, name, dataset.sheet, is_header, note, whole)
    else:
        encoding = "utf-8-sig" if dataset.encoding == "utf-8" else dataset.encoding
        try:
            with (gzip.open if name.lower().endswith(".gz") else open)(path, "rt", encoding=encoding) as text:
                if kind in ("csv", "tsv"):
                    yield from tables.read_csv(text, name, is_header, note, whole)
                elif kind == "text":
                    yield from documents.read_text(text, name, None if dataset.format else is_header)
                else:
                    yield from (json_files.read_jsonl if kind == "jsonl" else json_files.read_json)(text, name)
        except UnicodeError:
            raise UserError(
                f"{name}: not {dataset.encoding} text. Save it as UTF-8, or give the dataset its `encoding:` "
                "(Excel's plain CSV is usually cp1252, and its Unicode text utf-16)."
            ) from None
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise UserError(f"{name}: not a whole gzip file ({error}). Copy or compress it again.") from None
