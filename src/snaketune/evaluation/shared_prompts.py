"""The turns of one conversation share their history in predictions.jsonl, or the file would grow with their square."""

from collections.abc import Iterable, Iterator
from itertools import takewhile

from snaketune.data.records import Row

SHARED = "prompt_shared"
"""How many messages of the previous line's whole prompt come before this line's `prompt`."""


def shortened(entries: Iterable[Row]) -> Iterator[Row]:
    """Leave out of each later turn's prompt what the turn before it has. Its last message always stays."""
    before: list[Row] = []
    for entry in entries:
        prompt = entry.get("prompt") if entry.get("turn") and "transcript" not in entry else None
        pairs = zip(before, prompt[:-1], strict=False) if prompt and entry["turn"] > 1 else ()
        shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        yield entry | {"prompt": prompt[shared:], SHARED: shared} if prompt and shared else entry
        before = prompt or []


def whole(entries: Iterable[Row]) -> Iterator[Row]:
    """Give each line of a file its whole prompt again."""
    before: list[Row] = []
    for entry in entries:
        before = before[: entry[SHARED]] + entry["prompt"] if SHARED in entry else entry.get("prompt", [])
        yield {key: part for key, part in entry.items() if key != SHARED} | {"prompt": before}
