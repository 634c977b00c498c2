"""The cache of replies, with a folder for each model's identity.

Each process appends to a file of its own, a line a reply as it comes. So no lock is needed, a network file system will
do, and a kill loses at most half a line. Only the lines' places are held in memory. A file is named by the time of its
first line, and of two replies to one request the later counts.
"""

import json
import os
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

from snaketune.system import hashes
from snaketune.system.files import REPLIES

FOLDER = REPLIES
KEY = 24
"""Hexadecimal digits at the start of a line."""
FILES = 1 << 20
DROPPED = {"fits": 0}

Entry = dict[str, Any]
"""A reply as it is stored: a local model's `ids`, or an endpoint's `message`, `finish` and `tokens`."""


def folder_of(identity: Any) -> Path:
    """Return the folder of one model's replies."""
    return FOLDER / hashes.of_value(identity)[:32]


class ReplyCache:
    def __init__(self, identity: Any, since: int = 0) -> None:
        """With `since`, in nanoseconds, the replies from before that time are not seen."""
        self.folder, self.since = folder_of(identity), since
        self.own: Path | None = None
        self.names: list[str] = []
        self.read_to: dict[str, tuple[int, int]] = {}
        """For each file: its number, and the bytes that were read."""
        self.places: dict[int, int] = {}

    def take_over(self, former: Any) -> None:
        """Move here the replies that were stored under a less exact identity, unless another has taken them."""
        with suppress(OSError):
            folder_of(former).rename(self.folder)

    def refresh(self) -> None:
        """Index the lines that were written since the last call, by this process or another."""
        first = _name_from(self.since) if self.since else ""
        for file in os.scandir(self.folder) if self.folder.exists() else ():
            if file.name.endswith(".lines") and file.name >= first:
                if file.name not in self.read_to:
                    self.read_to[file.name] = len(self.names), 0
                    self.names.append(file.name)
                if file.stat().st_size > self.read_to[file.name][1]:
                    self._index(file)

    def get(self, key: str, limit: int) -> Entry | None:
        """Return the latest reply. One that was cut off holds for its limit alone, one that ended for any it fits."""
        places = (self.places.get(int(each[:KEY], 36)) for each in (key, _with_limit(key, limit)))
        for place in sorted((each for each in places if each is not None), key=self._order, reverse=True):
            if (entry := self._entry(place)) and entry["fits"] <= limit:
                return None if entry == DROPPED else entry
        return None

    def put(self, key: str, limit: int, entry: Entry, tokens: int | None, stopped: bool) -> Entry:
        """Store a reply. `tokens` is its length, if that is known."""
        entry = entry | {"fits": min(tokens or limit, limit) if stopped else limit}
        self._append(key if stopped else _with_limit(key, limit), entry)
        return entry

    def drop(self, key: str) -> None:
        """Hide every earlier reply to a request."""
        self._append(key, DROPPED)

    def _append(self, key: str, entry: Entry) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        self.own = self.own or self.folder / f"{_name_from(max(time.time_ns(), self.since))}-{uuid.uuid4().hex}.lines"
        with self.own.open("a") as file:
            file.write(f"{key[:KEY]} {json.dumps(entry)}\n")

    def _index(self, file: os.DirEntry[str]) -> None:
        number, at = self.read_to[file.name]
        with open(file, "rb") as lines:  # noqa: PTH123 - making a Path costs as much as reading a small file
            lines.seek(at)
            for line in (line for line in lines if line.endswith(b"}\n")):
                at = lines.tell()
                if line[:KEY].isalnum():
                    key, place = int(line[:KEY], 36), (at - len(line)) * FILES + number
                    if key not in self.places or self._order(place) > self._order(self.places[key]):
                        self.places[key] = place
        self.read_to[file.name] = number, at

    def _order(self, place: int) -> tuple[str, int]:
        return self.names[place % FILES], place

    def _entry(self, place: int) -> Entry | None:
        with (self.folder / self.names[place % FILES]).open("rb") as file:
            file.seek(place // FILES + KEY)
            try:
                return json.loads(file.readline())
            except ValueError:  # it is asked again
                return None


class NoCache(ReplyCache):
    """Stores nothing: for a model in training, and for requests that must not reach the disk."""

    def __init__(self) -> None:
        self.places, self.since = {}, 0

    def refresh(self) -> None:
        """There is nothing to read."""

    def put(self, key: str, limit: int, entry: Entry, tokens: int | None, stopped: bool) -> Entry:
        return entry


def _name_from(nanoseconds: int) -> str:
    """Return the start of a file's name. It sorts after the hexadecimal names of files that carry no time."""
    return f"t{nanoseconds:020d}"


def _with_limit(key: str, limit: int) -> str:
    return hashes.of_value([key, limit])
