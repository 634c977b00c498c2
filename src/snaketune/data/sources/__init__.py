"""Finds a dataset's files and reads each by its format."""

import json
from collections.abc import Iterable, Iterator
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from snaketune.config.datasets import Dataset
from snaketune.config.formats import FORMATS, format_by_ending
from snaketune.config.hub import hub_dataset
from snaketune.config.inputs import matching
from snaketune.data import formats
from snaketune.data.formats import arrow
from snaketune.data.formats.source_file import IsHeader, Note, SourceFile
from snaketune.data.records import Record
from snaketune.data.sources import hub
from snaketune.errors import UserError
from snaketune.system.files import files_under

METADATA = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
"""The rows of a folder of images, as the `datasets` library lays one out."""
HELD_OUT = ("test", "validation", "dev", "eval")


class File(NamedTuple):
    name: str
    """As the user knows it."""
    path: Path


def find(dataset: Dataset, note: Note) -> dict[str, list[File]]:
    """List the files of each split. `test` and `validation` are empty if rows are still to be held out."""
    found: dict[str, list[File]] = {"train": [], "test": [], "validation": []}
    for wanted, sources in dataset.source:
        for source in sources:
            splits = _splits(source, dataset)
            held_out = next((name for name in HELD_OUT[wanted == "validation" :] if name in splits), None)
            main = next(iter(splits)) if len(splits) == 1 else "train" if wanted == "train" else held_out
            if main is None or main not in splits:
                raise _name_a_split(source, splits)
            found[wanted] += splits.pop(main)
            given = dataset.source.validation or dataset.split.validation is not None
            if held_out in splits and not dataset.source.test and dataset.split.test is None:
                taken = held_out != "test" and {source, f"{source}/{held_out}"} & {*dataset.source.validation}
                found["test"] += [] if taken else splits.pop(held_out)
            # Where the test rows are named apart, a split that is left over may be those very rows.
            own = next((name for name in HELD_OUT[1:] if name in splits), None)
            if own and wanted == "train" and not given and not dataset.source.test:
                found["validation"] += splits.pop(own)
            if splits:
                note(f"{source}: the splits {', '.join(splits)} are not used")
    return found


def every_file(dataset: Dataset) -> list[File]:
    """List the files of a source that is read as a whole, and refuse one that has several splits."""
    found = []
    for source in dataset.source.train:
        if len(splits := _splits(source, dataset)) > 1:
            raise _name_a_split(source, splits)
        found += [file for files in splits.values() for file in files]
    return found


def local_paths(files: Iterable[File]) -> dict[str, Path | None]:
    """Return each file's path by its name, or None for one from the Hub. A saved folder stands as a file in it."""
    paths = {name: path / "state.json" if path.is_dir() else path for name, path in files}
    return {name: None if name.startswith("hf://") else path for name, path in paths.items()}


def _name_a_split(source: str, splits: Iterable[str]) -> UserError:
    return UserError(f"{source}: has the splits {', '.join(splits)}. Name one, as in {source}/SPLIT.")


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
    if by_split := _of_an_image_folder(Path(source).expanduser()):
        return by_split
    files = []
    for path in matching(source):
        inside = _documents(path) if path.is_dir() and not (path / "state.json").is_file() else [path]
        files += [File(str(each), each) for each in inside]
    kinds = {format_by_ending(file.name) == "text": file.name for file in files}
    if len(kinds) > 1 and not dataset.format:
        raise UserError(f"{source}: matches a document, {kinds[True]}, and {kinds[False]}. Match one kind of file.")
    return {"train": files}


def _of_an_image_folder(folder: Path) -> dict[str, list[File]]:
    """Find a folder's metadata files. Those under `train/`, `test/` and the like are its splits."""
    found: dict[str, list[File]] = {}
    for file in (file for file in (files_under(folder) if folder.is_dir() else ()) if file.name.lower() in METADATA):
        top = file.relative_to(folder).parts[0].lower()
        top = "validation" if top in ("val", "valid") else top
        found.setdefault(top if top in HELD_OUT else "train", []).append(File(str(file), file))
    return found


def _documents(folder: Path) -> list[Path]:
    """List a folder's documents. One with other files is refused, or the README beside some data would be trained."""
    files = files_under(folder)
    if other := next((file for file in files if format_by_ending(file) != "text"), None if files else "no file"):
        raise UserError(
            f"{folder}: a folder must be from save_to_disk, hold images and a metadata.jsonl or metadata.csv, or hold "
            f"only .txt and .md files, and this has {other}. Name its files, as in {folder}/*.jsonl or "
            f"{folder}/**/*.txt."
        )
    return files


def read(
    files: Iterable[File], dataset: Dataset, is_header: IsHeader, note: Note, whole: bool = False
) -> Iterator[Record]:
    """Yield the records of these files, each read by its format. `SourceFile` explains the other arguments."""
    for name, path in files:
        kind = dataset.format or format_by_ending(name)
        if whole and not dataset.format and kind == "text":
            kind = None  # a .txt of prompts to answer probably has one on each line, and is no document
        if dataset.sheet is not None and kind != "xlsx":
            raise UserError(f"{name}: `sheet:` applies to xlsx files only. Remove it.")
        if path.is_dir():
            yield from arrow.read_saved(path, name)
        elif kind is None:
            choices = ", ".join(sorted(FORMATS))
            raise UserError(f"{name}: the ending names no format. Set `format:` to one of {choices}.")
        else:
            file = SourceFile(name, path, is_header, note, dataset.format, dataset.encoding, dataset.sheet, whole)
            yield from import_module(f"{formats.__name__}.{FORMATS[kind].reader}").read(file)
