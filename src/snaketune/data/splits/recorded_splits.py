"""snaketune.splits/, which git tracks: the split of each row that an earlier release has prepared.

Those releases hashed a row's reply too, so their split cannot be computed once a label is mended. Each of their results
gets one file. It holds digests and no text, and applies to every dataset that has its rows and its seed.
"""

import math
import re
from base64 import b64decode, b64encode
from collections import defaultdict, deque
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from snaketune.config.datasets import DEFAULT_TEST_SHARE
from snaketune.data import splits
from snaketune.data.images.content import as_text
from snaketune.data.records import Row
from snaketune.data.rows import placed_rows
from snaketune.errors import UserError
from snaketune.system.files import read_json

SIDES = ("test", "validation", "train")
ENTRY = np.dtype([("words", "<u8"), ("input", "<u4"), ("content", "<u4"), ("side", "u1")])
READING = ("source", "columns", "builder", "options", "where", "sheet", "subset")
"""The settings by which a record is known as a dataset's own after a rename."""
SHORT = 2**32


def _words(row: Row) -> int:
    """Digest the users' words alone, which outlast an edit of `system` and any change in how rows are read."""
    text = row["text"] if "text" in row else "".join(as_text(m) for m in splits.given_turns(row) if m["role"] == "user")
    return splits.digest("".join(text.casefold().split()))


def describe(folder: Path, settings: dict[str, Any]) -> dict[str, Any] | None:
    """Make the record of a result, given its stamp's settings. None if no share of its rows was drawn."""
    split = settings["split"]
    rows = {
        side: [(_order(place), _words(row), *_digests(row), number) for place, row in placed_rows(folder, side)]
        for number, side in enumerate(SIDES)
        if (folder / f"{side}.jsonl").exists()
    }
    files = {side: {entry[0][0] for entry in entries} for side, entries in rows.items()}
    # A Hub dataset or a saved folder may have brought its own test rows, which lie in files of their own.
    whole = all(
        each.startswith("hf://") or Path(each, "dataset_dict.json").exists() for each in settings["source"]["train"]
    )
    brought = "test" not in split and whole and files["test"] and files["test"].isdisjoint(files["train"])
    test = 0 if brought or settings["source"].get("test") else split.get("test", DEFAULT_TEST_SHARE)
    shares = {"test": test, "validation": split.get("validation", 0)}
    if not any(shares.values()):
        return None
    drawn = sorted(entry for side, entries in rows.items() if shares.get(side, 1) for entry in entries)
    return {
        "dataset": folder.name,
        "reading": {key: splits.digest(settings.get(key)) % SHORT for key in READING},
        "seed": split["seed"],
        **shares,
        "dropped_leaks": bool(split.get("drop_leaks")),
        "rows": b64encode(np.array([entry[1:] for entry in drawn], ENTRY).tobytes()).decode(),
    }


def _order(place: str) -> tuple[str, int]:
    found = re.fullmatch(r"(.*):\D*(\d+)", place)
    return (found[1], int(found[2])) if found else (place, 0)


def _digests(row: Row) -> tuple[int, int]:
    return splits.input_digest(row) % SHORT, splits.content_digest(row) % SHORT


class _Alike:
    """Recorded rows that have the same words. Each is matched once: by its content, its input, or else its order."""

    def __init__(self, entries: list[tuple[int, int, int, int]], dropped_leaks: bool) -> None:
        self.sides, self.matched = [entry[3] for entry in entries], set[int]()
        self.by_content = {content: number for number, (_, _, content, _) in enumerate(entries)}
        self.waiting: dict[int | None, deque[int]] = defaultdict(deque, {None: deque(range(len(entries)))})
        self.of_input: dict[int, int] = {}
        for number, (_, given, _, side) in enumerate(entries):
            self.waiting[given].append(number)
            self.of_input[given] = min(side, self.of_input.get(given, side))
        if dropped_leaks:  # a further row with a held-out input was removed then, and is removed again
            self.of_input = dict.fromkeys(self.of_input, SIDES.index("train"))

    def side(self, given: int, content: int) -> int | None:
        if (number := self.by_content.get(content)) is None:
            waiting = self.waiting[given if given in self.waiting else None]
            while waiting and waiting[0] in self.matched:
                waiting.popleft()
            if not waiting:
                return self.of_input.get(given)
            number = self.by_content[content] = waiting.popleft()
            self.of_input.setdefault(given, self.sides[number])
        self.matched.add(number)
        return self.sides[number]


@dataclass
class _Record:
    entries: np.ndarray
    words: np.ndarray
    ranges: list[range]
    """For each side, the points that it had."""
    dropped_leaks: bool

    def __post_init__(self) -> None:
        self.alike: dict[int, _Alike] = {}
        self.first_match = np.full((len(self.entries), 2), -1, dtype=np.int64)
        # Many conversations may open alike, and each would go through all of them.
        self.rows_with, self.sides_of = lru_cache(1024)(self._rows_with), lru_cache(1024)(self._sides_of)

    def _rows_with(self, words: int) -> set[tuple[int, int]]:
        """Give the content and the side of each row that has these words."""
        return set(self.entries[slice(*self.span(words))][["content", "side"]].tolist())

    def _sides_of(self, words: int) -> set[int]:
        return {side for _, side in self.rows_with(words)}

    def span(self, words: int) -> tuple[int, int]:
        key = np.uint64(words)
        return int(self.words.searchsorted(key, "left")), int(self.words.searchsorted(key, "right"))

    def point(self, side: int, words: int) -> int:
        within = self.ranges[side]
        return within.start + splits.point_of(words, 0) * (within.stop - within.start) // 2**64

    def has_at(self, point: int, words: list[int], contents: list[int]) -> bool:
        """Tell whether all these rows were stored on the side of this point, or else were removed as leaks."""
        side = next(number for number, within in enumerate(self.ranges) if point in within)
        may_lack = self.dropped_leaks and SIDES[side] == "train"
        lacking = [
            each for each, content in zip(words, contents, strict=True) if (content, side) not in self.rows_with(each)
        ]
        if may_lack and len(lacking) < len(words):
            return all(self.sides_of(each) - {side} for each in lacking)
        return not lacking

    def side(self, words: int, given: int, content: int) -> int | None:
        start, end = self.span(words)
        if start == end:
            return None
        if end - start == 1 and self.first_match[start, 0] < 0:  # most rows, for which an object each would be costly
            self.first_match[start] = given, content
            return int(self.entries[start]["side"])
        if start not in self.alike:
            self.alike[start] = _Alike(self.entries[start:end].tolist(), self.dropped_leaks)
            if end - start == 1:
                self.alike[start].side(*self.first_match[start].tolist())
        return self.alike[start].side(given, content)


class Recorded:
    """The recorded rows of one seed, for one pass over a dataset."""

    def __init__(self, files: list[Path], name: str, settings: dict[str, Any], seed: int) -> None:
        """Read the records. Where they disagree the dataset's own decides, and of several the latest."""
        ours, ranked = {key: splits.digest(settings.get(key)) % SHORT for key in READING}, []
        for file in files:
            try:
                if (found := read_json(file))["seed"] == seed:
                    likeness = sum(found["reading"].get(key) == digest for key, digest in ours.items())
                    ranked.append(((found["dataset"] == name, likeness, found["number"]), _read(found)))
            except (ValueError, LookupError, TypeError):
                raise UserError(f"{file}: is damaged. Restore it with `git checkout {file}`.") from None
        self.records = [record for _, record in sorted(ranked, key=lambda each: each[0], reverse=True)]

    def point(self, row: Row, given: int, content: int) -> int | None:
        """Give a point within the row's recorded split, so that a changed share moves few rows."""
        words = _words(row) if self.records else 0
        for record in self.records:
            if (side := record.side(words, given % SHORT, content % SHORT)) is not None:
                return record.point(side, words)
        return None

    def point_of_conversation(self, rows: list[Row], former: int) -> int | None:
        """Give one point for the rows that a builder made of a conversation.

        One that is unchanged keeps its `former` point, which its whole text gave. For a mended one the last recorded
        row decides, since conversations often open alike, and a duplicate was stored only once.
        """
        words = list(map(_words, rows)) if self.records else []
        for record in self.records:
            if record.has_at(former, words, [splits.content_digest(row) % SHORT for row in rows]):
                return former
            known = [each for each in words if record.sides_of(each)]
            for each in reversed(known if 2 * len(known) >= len(words) else []):
                if len(sides := record.sides_of(each)) == 1:
                    return record.point(min(sides), each)
        return None


def _read(found: dict[str, Any]) -> _Record:
    entries = np.frombuffer(b64decode(found["rows"], validate=True), ENTRY)
    entries = entries[np.argsort(entries["words"], kind="stable")]
    low, high = math.ceil(found["test"] * 2**64), 2**64 - int(found["validation"] * 2**64)
    ranges = [range(low), range(high, 2**64), range(low, high)]
    return _Record(entries, np.ascontiguousarray(entries["words"]), ranges, found["dropped_leaks"])
