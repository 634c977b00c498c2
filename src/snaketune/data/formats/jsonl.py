"""JSON Lines files: a row on each line."""

import re
from collections.abc import Iterator

from snaketune.data.formats import json
from snaketune.data.formats.source_file import SourceFile
from snaketune.data.records import MAX_ROW_CHARACTERS, Record, too_large

PLAIN_JSON = re.compile(r"\{\s*\n|\[(?!.*(\"role\"|\"from\"))|\[\s*\{\s*\"(?!role|from|content)")
"""The start of an array of rows, or of indented objects. People save those under the ending of JSON Lines too."""


def read(file: SourceFile) -> Iterator[Record]:
    with file.open_text() as text:
        if PLAIN_JSON.match(text.read(200).lstrip()):
            yield from json.read(file)
            return
        text.seek(0)
        for number, line in enumerate(iter(lambda: text.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARACTERS:
                rest = line
                while rest and not rest.endswith("\n"):
                    rest = text.readline(MAX_ROW_CHARACTERS)
                yield Record(f"{file.name}:{number}", {"line": line[:1000]}, too_large())
            elif row := line.strip().lstrip("\ufeff"):
                yield json.parse_record(f"{file.name}:{number}", row)
