"""Replies that were paid for, in a folder for each model's identity.

Each process appends to a file of its own, a line a reply as it comes. So no lock is needed, a network file system will
do, and a kill loses at most half a line. Only the lines' places are held in memory.
"""

import json
import uuid
from pathlib import Path
from typing import Any

from snaketune.stages import hashes
from snaketune.stages.files import STATE

FOLDER = STATE / "replies"
KEY = 24
"""Hexadecimal digits at the start of a line."""
FILES = 1 << 20

Entry = dict[str, Any]


class Cache:
    def __init__(self, identity: Any) -> None:
        self.folder = FOLDER / hashes.of_value(identity)[:32]
        self.own = self.folder / f"{uuid.uuid4().hex}.lines"
        self.files: list[Path] = []
        self.read_to: dict[Path, int] = {}
        self.places: dict[int, int] = {}

    def refresh(self) -> None:
        for path in sorted(self.folder.glob("*.lines")):
            if path not in self.read_to:
                self.files.append(path)
            number, at = self.files.index(path), self.read_to.get(path, 0)
            with path.open("rb") as file:
                file.seek(at)
                for line in (line for line in file if line.endswith(b"}\n")):
                    if line[:KEY].isalnum():
                        self.places[int(line[:KEY], 36)] = (file.tell() - len(line)) * FILES + number
                    at = file.tell()
            self.read_to[path] = at

    def get(self, question: str, limit: int) -> Entry | None:
        """A reply that was cut off holds for its limit alone, and one that ended for any that it fits."""
        whole = self._entry(question)
        return whole if whole and whole["fits"] <= limit else self._entry(_with_limit(question, limit))

    def put(self, question: str, limit: int, entry: Entry, tokens: int | None, stopped: bool) -> Entry:
        """`tokens` is the reply's length, if that is known."""
        entry = entry | {"fits": min(tokens or limit, limit)}
        self.folder.mkdir(parents=True, exist_ok=True)
        with self.own.open("a") as file:
            file.write(f"{(question if stopped else _with_limit(question, limit))[:KEY]} {json.dumps(entry)}\n")
        return entry

    def _entry(self, key: str) -> Entry | None:
        if (place := self.places.get(int(key[:KEY], 36))) is None:
            return None
        with self.files[place % FILES].open("rb") as file:
            file.seek(place // FILES + KEY)
            try:
                return json.loads(file.readline())
            except ValueError:  # it is asked again
                return None


class Forgetful(Cache):
    def __init__(self) -> None:
        self.places = {}

    def refresh(self) -> None:
        """There is nothing to read."""

    def put(self, question: str, limit: int, entry: Entry, tokens: int | None, stopped: bool) -> Entry:
        return entry


def _with_limit(question: str, limit: int) -> str:
    return hashes.of_value([question, limit])
