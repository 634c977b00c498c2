"""Gives a source's rows their images: finds the column, puts each image in its place, and keeps its bytes."""

import hashlib
import re
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

from snaketune.data import splits
from snaketune.data.columns import UNKNOWN_SHAPE, ColumnLayout
from snaketune.data.images import content, files, values
from snaketune.data.images.content import PLACEHOLDER, Part, image_part, text_part
from snaketune.data.messages import MESSAGE_LISTS, Message, messages_of
from snaketune.data.records import Row, fold
from snaketune.data.shapes import reshape
from snaketune.data.tracked_keys import plain
from snaketune.errors import BadRow

MAX_BYTES = 500_000_000
"""Of an image's file."""
MAX_IMAGES = 1000
"""In a row."""
USUAL = re.compile(r"(input)?(image|img|picture|photo)s?(url|uri|path|file|filename|bytes|data|base64)?s?")
IN_METADATA = re.compile(r"(^|/)metadata\.\w+:", re.IGNORECASE)
ENDING = re.compile(r"\.(png|jpe?g|gif|webp|bmp|tiff?|avif)\b", re.IGNORECASE)
NO_IMAGE = "no image: "
"""Opens the group of a row that has none, where rows are grouped by their images."""
CAPTIONS = ("text", "caption", "label", "answer")
"""The reply of a row whose whole prompt is its image."""
AROUND_PLACEHOLDER = re.compile(rf"\n?{PLACEHOLDER}\n?")
"""LLaVA's files set it off by a line break, which is the chat template's to decide."""


class RowImages:
    """The images of one dataset's rows."""

    def __init__(self, named: str | None, ignored: Iterable[str], folder: files.ImageFolder | None) -> None:
        """`named` is the column that `columns:` gives. Without a `folder`, images are placed and stay as given."""
        self.named, self.ignored, self.folder = named, set(map(plain, ignored)), folder
        self.saw_column = False
        self.sources: dict[str, Path | None] = {}
        """Each file that rows come from, by its name. None for the Hub's, whose rows may name no file here."""
        self.read: dict[tuple[Path | None, str], str] = {}
        """The hash of each path that was tried, or "" if it was no file: beside a source, or in the workspace."""
        self._from_file = lru_cache(maxsize=4096)(self._from_file_anew)
        self.candidates = lru_cache(maxsize=1024)(self._candidates)
        """Gives those of a row's names that may be its images' column."""

    def column_of(self, row: Row, place: str) -> str | None:
        """Find the column that holds a row's images. In an image folder's metadata, that is `file_name`."""
        found = self.candidates(tuple(row))
        if self.named:
            self.saw_column |= bool(found)
            return found[0] if found else None
        if not found:
            return None
        filled = (name for name in found if values.holds_any(row[name]))
        listed = IN_METADATA.search(place)
        return next((n for n in filled if USUAL.fullmatch(plain(n)) or (listed and ENDING.search(str(row[n])))), None)

    def _candidates(self, names: tuple[str, ...]) -> list[str]:
        if self.named:
            return [name for name in names if fold(name) == fold(self.named)]
        usual = [name for name in names if USUAL.fullmatch(plain(name)) or plain(name) in ("filename", "filenames")]
        ranked = sorted(usual, key=lambda name: (plain(name).startswith("file"), len(name)))
        return [name for name in ranked if plain(name) not in self.ignored]

    def is_header(self, cells: list[str], layout: ColumnLayout) -> bool:
        """Tell whether a table's line has the columns of images with their captions."""
        captioned = self.candidates(tuple(cells)) and _captioned(dict.fromkeys(cells), layout)
        return bool(captioned and captioned.is_header([*cells, "prompt"]))

    def reshaped(self, row: Row, place: str, layout: ColumnLayout, group_by: str | None = None) -> Row:
        """Do what `reshape` does, with the row's images in its messages. Rows are grouped by an image's bytes."""
        column = self.column_of(row, place)
        given, rest = self.apart(row, column)
        shaped = _shaped(rest, layout) if given else reshape(rest, layout)
        if given and "text" in shaped:
            raise BadRow("an image needs a prompt or a reply, and the row is plain text", str(column), "see `columns`")
        shaped = self.attached(shaped, given, place, column or "")
        if content.images_of(shaped):
            if column and given and group_by and fold(group_by) == fold(column):
                shaped[column] = " ".join(content.images_of(shaped))
            return shaped
        if (self.named or any(map(self._is_for_images, self.candidates(tuple(row))))) and _has_placeholder(shaped):
            raise BadRow(f"the text has {PLACEHOLDER}, and the row has no image", detail="add it, or remove the mark")
        if group_by and self._is_for_images(group_by):
            shaped = {name: value for name, value in shaped.items() if fold(name) != fold(group_by)}
            shaped[group_by] = f"{NO_IMAGE}{splits.input_digest(shaped)}"
        return shaped

    def _is_for_images(self, name: str) -> bool:
        return bool(self.candidates((name,)) and (self.named or USUAL.fullmatch(plain(name))))

    def apart(self, row: Row, column: str | None) -> tuple[list[Any], Row]:
        """Return the images of a row's column, and the row without it."""
        if column is None:
            return [], row
        return values.listed(row[column], column), {name: value for name, value in row.items() if name != column}

    def attached(self, row: Row, given: list[Any], place: str, column: str) -> Row:
        """Put the `given` images into a shaped row's empty places, or else before its first question. Keep them all."""
        if not given and not content.images_of(row):
            return row
        if given and None not in content.images_of(row):
            row = _with_places(row, len(given))
        if (places := content.images_of(row).count(None)) != len(given):
            fix = f"there are {places} for {len(given)}; give each {PLACEHOLDER} or empty image part one image"
            raise BadRow("the images and their places differ in number", column, fix)
        if len(content.images_of(row)) > MAX_IMAGES:
            raise BadRow(f"the row has more than {MAX_IMAGES:,} images", column, "split it into several rows")
        waiting = iter(given)
        return content.with_images(row, lambda own: self._kept(next(waiting) if own is None else own, place, column))

    def _kept(self, value: Any, place: str, field: str) -> Any:
        if self.folder is None:
            return value
        try:
            if (data := values.inline_bytes(value, field)) is not None:
                return self.folder.add(data)
            return self._from_file(place.rpartition(":")[0], value.strip().removeprefix("file://"))
        except BadRow as fault:
            named = value if isinstance(value, str) and len(value) < 200 else ""
            raise BadRow(fault.cause, field, "; ".join(filter(None, (named, fault.detail)))) from None

    def _from_file_anew(self, source: str, path: str) -> str:
        assert self.folder
        while source and source not in self.sources:  # a workbook's places name the sheet too
            source = source.rpartition(":")[0]
        if source and self.sources[source] is None:
            raise BadRow("a Hub dataset names an image by its path", detail="`hf download` it, and name the folder")
        for beside in dict.fromkeys((self.sources.get(source), None)):
            for spelt in dict.fromkeys((path, path.replace("\\", "/"))):
                data = _bytes_at(beside, spelt)
                self.read[beside, spelt] = "" if data is None else hashlib.sha256(data).hexdigest()
                if data is not None:
                    return self.folder.add(data, _path(beside, spelt))
        if files.is_name(path) and files.place(self.folder.path, path).exists():
            return path
        raise BadRow("the image's file is missing", detail="a path is relative to the source, or to the workspace")


def _has_placeholder(row: Row) -> bool:
    return any(each["role"] == "user" and PLACEHOLDER in content.as_text(each) for each in messages_of(row))


def _path(beside: Path | None, path: str) -> Path:
    return (beside.parent if beside else Path()) / Path(path).expanduser()


def _bytes_at(beside: Path | None, path: str) -> bytes | None:
    try:
        if not (file := _path(beside, path)).is_file():
            return None
    except (OSError, ValueError, RuntimeError):  # no file can have such a name
        return None
    if file.stat().st_size > MAX_BYTES:
        raise BadRow(f"the image's file is larger than {MAX_BYTES // 10**6} MB", detail="scale it down")
    try:
        return file.read_bytes()
    except OSError as error:
        raise BadRow("the image cannot be read", detail=str(error.strerror)) from None


def _shaped(row: Row, layout: ColumnLayout) -> Row:
    """Reshape a row that has images. If it has no prompt, they are its prompt."""
    captioned = _captioned(row, layout)
    try:
        if "text" not in (shaped := reshape(row, layout)) or not captioned:
            return shaped
    except BadRow as fault:
        others = [name for name in row if fold(name) in ("prompt", "question", "instruction", "query", "messages")]
        if fault.cause != UNKNOWN_SHAPE or not captioned or others:
            raise
    shaped = reshape(row | {"prompt": PLACEHOLDER}, captioned)
    next(message for message in shaped["messages"] if message["role"] == "user")["content"] = ""
    return shaped


def _captioned(row: Row, layout: ColumnLayout) -> ColumnLayout | None:
    """Return the layout by which a row with a `prompt` added is an image and its caption, if it can be one."""
    if layout.columns.keys() & {"prompt", "messages", "text"}:
        return None
    usual = [name for name in row if fold(name) in CAPTIONS]
    reply = layout.columns.get("completion") or (usual[0] if len(usual) == 1 else None)
    return ColumnLayout(layout.columns | {"prompt": "prompt", "completion": reply}) if reply else None


def _with_places(row: Row, count: int) -> Row:
    """Turn each `<image>` of the users' text into an empty place. With none, the places open the first question."""
    key = next(key for key in MESSAGE_LISTS if isinstance(row.get(key), list))
    messages = [_split(message) if message["role"] == "user" else message for message in row[key]]
    if None not in content.images_in(messages):
        if (at := next((n for n, message in enumerate(messages) if message["role"] == "user"), None)) is None:
            raise BadRow("an image needs a user's message to stand in")
        own = [part for part in content.parts_of(messages[at]) if part != text_part("")]
        messages[at] = messages[at] | {"content": [image_part(None)] * count + own}
    return row | {key: messages}


def _split(message: Message) -> Message:
    if PLACEHOLDER not in content.as_text(message, ""):
        return message
    parts: list[Part] = []
    for part in content.parts_of(message):
        if part["type"] == "image":
            parts.append(part)
            continue
        for number, text in enumerate(AROUND_PLACEHOLDER.split(part["text"])):
            parts += [image_part(None)] * bool(number) + [text_part(text)] * bool(text)
    return message | {"content": parts}
