"""JSON files: an array of rows, one under a key such as `data`, or rows one after another."""

import json
import re
from collections.abc import Iterator

from snaketune.data.formats.source_file import SourceFile
from snaketune.data.json_values import TOO_DEEP, parse
from snaketune.data.records import MAX_ROW_CHARACTERS, Record, fold, too_large
from snaketune.errors import BadRow, UserError

MAX_JSON_CHARACTERS = 1_000_000_000
SPACE = re.compile(r"[\s\ufeff]*")
WRAPPER = re.compile(r'\{\s*"([^"]*)"\s*:\s*(?=\[)')
WRAPPER_NAMES = ("data", "rows", "records", "items", "examples", "train")


_SKIMMER = json.JSONDecoder()


def parse_record(place: str, text: str) -> Record:
    """Parse one row. No type is guessed: text stays text, and a number keeps its spelling."""
    try:
        if len(text) > MAX_ROW_CHARACTERS:
            raise too_large()
        value = parse(text)
        if isinstance(value, list) and value and isinstance(value[0], dict) and value[0].keys() & {"role", "from"}:
            value = {"messages": value}
        if not isinstance(value, dict):
            raise BadRow("the row is not a JSON object", detail='write it as {"prompt": ..., "completion": ...}')
    except BadRow as fault:
        return Record(place, {"line": text[:1000].rstrip()}, fault)
    return Record(place, value)


def read(file: SourceFile) -> Iterator[Record]:
    with file.open_text() as opened:
        name, text = file.name, opened.read(MAX_JSON_CHARACTERS + 1)
    if len(text) > MAX_JSON_CHARACTERS:
        raise UserError(f"{name}: a JSON file may hold {MAX_JSON_CHARACTERS:,} characters. Save it as JSON Lines.")
    line, counted = 1, 0
    try:
        for start, end in _row_spans(text):
            line, counted = line + text.count("\n", counted, start), start
            yield parse_record(f"{name}:{line}", text[start:end])
    except json.JSONDecodeError as error:
        raise UserError(
            f"{name}:{error.lineno}: not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}. "
            "Nothing after this can be read; mend the file there."
        ) from None
    except (RecursionError, ValueError):
        raise UserError(f"{name}: after line {line}, {TOO_DEEP} or has an endless number. Mend it.") from None


def _row_spans(text: str) -> Iterator[tuple[int, int]]:
    def skip(position: int) -> int:
        return SPACE.match(text, position).end()  # type: ignore[union-attr]

    def expect(mark: str, position: int) -> int:
        if not text.startswith(mark, position):
            raise json.JSONDecodeError(f"Expecting '{mark}'", text, position)
        return skip(position + 1)

    at = skip(0)
    while at < len(text):
        wrapper = WRAPPER.match(text, at)
        wrapped = wrapper is not None and fold(wrapper[1]) in WRAPPER_NAMES
        if wrapper and wrapped:
            at = wrapper.end()
        if text[at] != "[":
            end = _SKIMMER.raw_decode(text, at)[1]
            yield at, end
            at = skip(end)
            continue
        at = skip(at + 1)
        while not text.startswith("]", at):
            end = _SKIMMER.raw_decode(text, at)[1]
            yield at, end
            at = skip(end)
            if not text.startswith("]", at):
                at = expect(",", at)
        at = skip(at + 1)
        if wrapped:
            at = expect("}", at)
