"""The ways in which training methods turn rows into sequences: one row at a time, in batches, or as pairs."""

from collections.abc import Callable, Iterable, Iterator
from itertools import tee

from snaketune.data.records import Row
from snaketune.data.shapes import as_conversation
from snaketune.errors import BadRow
from snaketune.tokens.encoding import Encoded, Encoder, Sequence

SIDES = ("chosen", "rejected")

PlacedRows = Iterable[tuple[str, Row]]
"""Each row after its place in its source."""
EncodedRows = Iterator[tuple[str, Encoded]]
"""What a method's `encode` gives. Several may have one place."""


def one_by_one(rows: PlacedRows, encode: Callable[[Row], Encoded]) -> EncodedRows:
    """Encode each row. A `BadRow` that this raises becomes that row's fault."""
    for place, row in rows:
        try:
            yield place, encode(row)
        except BadRow as fault:
            yield place, Encoded(fault=fault)


def in_batches(
    rows: PlacedRows, encode: Callable[[Iterable[Row]], Iterator[Encoded]]
) -> Iterator[tuple[str, Row, Encoded]]:
    """Give each row with its place and its result, where `encode` reads ahead to tokenize many at once."""
    first, second = tee(rows)
    for (place, row), encoded in zip(first, encode(row for _, row in second), strict=True):
        yield place, row, encoded


def pairs(encoder: Encoder, rows: Iterable[Row]) -> Iterator[Encoded]:
    """Encode the chosen and the rejected reply after one prompt. If one of them needs it shortened, both get that."""
    sides = map(one_sequence, encoder.encode(as_conversation(row, side) for row in rows for side in SIDES))
    for both in zip(sides, sides, strict=True):
        if fault := both[0].fault or both[1].fault:
            yield Encoded(fault=fault)
            continue
        starts = [(each.sequences[0], each.sequences[0].trained.index(1)) for each in both]
        prompt = min((sequence.ids[:start] for sequence, start in starts), key=len)
        sequences = [Sequence(prompt + ids[at:], b"\0" * len(prompt) + trained[at:]) for (ids, trained), at in starts]
        yield Encoded(sequences, cut=both[0].cut or both[1].cut)


def scored_pair(encoder: Encoder, row: Row) -> Encoded:
    """Encode both whole conversations for a reward model, each with a mark on the token that is scored."""
    sides = [as_conversation(row, side) for side in SIDES]
    found = [encoder.for_row(row).scored(side["messages"], side.get("tools"), checked=True) for side in sides]
    sequences = [Sequence(ids, b"\0" * (len(ids) - 1) + b"\1") for ids, _ in found]
    return Encoded(sequences, cut=any(cut for _, cut in found))


def one_sequence(encoded: Encoded) -> Encoded:
    """Make it a fault if the row took several sequences."""
    if len(encoded.sequences) > 1:
        cause = "its several replies do not make one sequence under this template and `max_length`"
        return Encoded(fault=BadRow(cause, detail="keep one reply after the prompt"))
    return encoded
