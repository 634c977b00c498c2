"""Removes training rows that have a held-out row's input, and finds the test prompts that still occur in training.

Exactly: the same turns before the last reply, whatever their case and spacing.
Nearly: the users' turns share 80% of their word pairs, and half of those that are rare among the test rows.
The second condition keeps a shared instruction or schema from making all rows look alike.
"""

import string
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import compress, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np

from snaketune.config.datasets import Split
from snaketune.data.images.content import as_text, images_in
from snaketune.data.records import Row
from snaketune.data.rows import before_last_reply, has_turns, read_rows
from snaketune.data.splits import prompt_digest
from snaketune.errors import UserError

NEARLY_ALL = 0.9
COMMON = 5
"""A word pair in more test rows than this is boilerplate."""
PROBES = 6
"""Rare word pairs by which each test row can be found."""
EXAMPLES = 20
_COUNTERS = 1 << 26
_PUNCTUATION = bytes.maketrans(string.punctuation.encode(), b" " * len(string.punctuation))


def trained_prompts(folder: Path) -> np.ndarray:
    """Read the `prompt_digest` of each training row of a prepared dataset."""
    return np.fromfile(folder / "train.prompts", dtype="<u8")


def held_out_prompts(folder: Path, splits: Iterable[str]) -> set[int]:
    """Return the `prompt_digest` of each row of these splits."""
    return {prompt_digest(row) for split in splits for row in read_rows(folder / f"{split}.jsonl")}


def repeats(folder: Path, splits: Iterable[str]) -> np.ndarray:
    """Mark each training row whose prompt is exactly one of these splits'."""
    return np.isin(trained_prompts(folder), np.array(list(held_out_prompts(folder, splits)), dtype="<u8"))


def drop_from_training(
    at: str, settings: Split, folder: Path, splits: list[str], trained: Sequence[int], held_out: Sequence[int]
) -> int:
    """Remove the training rows that have a held-out row's input, and return their number.

    `splits` names the held-out splits. `trained` and `held_out` have the digest of each row's input.
    """
    if settings.shares_inputs:
        return 0
    leaked = np.isin(np.asarray(trained), np.asarray(held_out))
    if settings.drop_leaks:
        leaked |= repeats(folder, splits)
    removed = int(leaked.sum())
    if not settings.drop_leaks and removed and removed >= NEARLY_ALL * len(leaked):
        raise UserError(
            f"{at}: {removed:,} of {len(leaked):,} training rows have a held-out row's input, so hardly any "
            "would be left. Hold out other rows. If the splits are meant to share inputs, set "
            "`split: {drop_leaks: false}`."
        )
    if removed:
        remove(folder, leaked)
    return removed


def remove(folder: Path, marked: np.ndarray) -> None:
    """Take the marked training rows out of a prepared dataset."""
    kept = ~marked
    for file in (folder / "train.jsonl", folder / "train.places"):
        with file.open("rb") as lines, (draft := folder / "kept").open("wb") as others:
            others.writelines(compress(lines, kept))
        draft.replace(file)
    trained_prompts(folder)[kept].tofile(folder / "train.prompts")


class _Asked(NamedTuple):
    text: str
    images: int = 0
    """Their digest. The same words about another image are another question."""


def _asked(row: Row) -> _Asked:
    # Episodes that differ by their seed alone may well be worded alike.
    if has_turns(row) and (row["environment"].get("reset") == {} or "repeat" in row["episode"]):
        return _Asked(f"episode {prompt_digest(row):x}")
    turns = [message for message in before_last_reply(row) if message["role"] == "user"]
    return _Asked(row.get("text") or "\n".join(map(as_text, turns)), crc32("".join(images_in(turns)).encode()))


def _pairs(asked: _Asked) -> set[int]:
    words = [0, *map(crc32, asked.text.casefold().encode().translate(_PUNCTUATION).split()), 0]
    return {(first * 40503 + second + asked.images) % _COUNTERS for first, second in pairwise(words)}


def _overlap(ours: set[int], theirs: set[int]) -> float:
    return 2 * len(ours & theirs) / (len(ours) + len(theirs))


def find(folder: Path, split: str = "test") -> dict[str, Any]:
    """Count a split's leaks, in linear time. An example has its rows' lines in the result and places in the source."""
    asked, digests = [], []
    for row in read_rows(folder / f"{split}.jsonl"):
        asked.append(_asked(row))
        digests.append(prompt_digest(row))
    trained = trained_prompts(folder)
    order = np.argsort(trained, kind="stable")
    tests = np.array(digests, dtype="<u8")
    repeated = np.flatnonzero(np.isin(tests, trained))
    exact = dict(zip(repeated.tolist(), order[np.searchsorted(trained[order], tests[repeated])].tolist(), strict=True))
    near = _near(asked, exact, read_rows(folder / "train.jsonl")) if len(exact) < len(asked) else {}
    examples: list[dict[str, Any]] = [
        {"kind": kind, "test_line": test + 1, "train_line": train + 1, "prompt": asked[test].text[-200:]}
        for kind, matches in (("exact", exact), ("near", near))
        for test, train in sorted(matches.items())[:EXAMPLES]
    ]
    for key, file in (("test", f"{split}.places"), ("train", "train.places")):
        places = _lines(folder / file, {each[f"{key}_line"] for each in examples})
        for each in examples:
            each[f"{key}_place"] = places[each[f"{key}_line"]]
    return {"exact": len(exact), "near": len(near), "examples": examples}


def _lines(file: Path, wanted: set[int]) -> dict[int, str]:
    with file.open(encoding="utf-8") as lines:
        numbered = enumerate(islice(lines, max(wanted, default=0)), 1)
        return {number: line.rstrip() for number, line in numbered if number in wanted}


def _near(asked: list[_Asked], exact: dict[int, int], train: Iterable[Row]) -> dict[int, int]:
    frequency = bytearray(_COUNTERS)
    for text in dict.fromkeys(asked):
        for pair in _pairs(text):
            if frequency[pair] <= COMMON:
                frequency[pair] += 1
    index: dict[int, list[int]] = {}
    needed = {}
    for number, text in enumerate(asked):
        if number not in exact:
            probes = sorted((pair for pair in _pairs(text) if frequency[pair] <= COMMON), key=lambda p: p * 7919 % 9973)
            needed[number] = (len(probes[:PROBES]) + 2) // 3
            for pair in probes[:PROBES]:
                index.setdefault(pair, []).append(number)
    near: dict[int, int] = {}
    for line, row in enumerate(train):
        ours = _pairs(_asked(row))
        hits = [number for pair in index.keys() & ours for number in index[pair]]
        for number, shared in Counter(hits).items() if hits else ():
            if shared < needed[number] or number in near:
                continue
            theirs = _pairs(asked[number])
            if _overlap(ours, theirs) >= 0.8:
                rare = [{pair for pair in side if frequency[pair] <= COMMON} for side in (ours, theirs)]
                if _overlap(*rare) >= 0.5:
                    near[number] = line
    return near
