"""What each method trains on, for one row: a conversation, a pair, a labelled reply or a bare prompt."""

from collections.abc import Iterable, Iterator
from itertools import tee

from snaketune.data.records import Row
from snaketune.data.shapes import as_conversation
from snaketune.errors import BadRow
from snaketune.tokens.encoding import Encoded, Encoder, Sequence

SIDES = ("chosen", "rejected")

Placed = Iterable[tuple[str, Row]]


def encode(method: str, encoder: Encoder, rows: Placed) -> Iterator[tuple[str, Encoded]]:
    """Gives a result for each row; for KTO, two for a pair; for plain text, one for each window."""
    if method == "kto":
        rows = ((place, labelled) for place, row in rows for labelled in _unpaired(row))
    first, second = tee(rows)
    plain = (row for _, row in second)
    if method in ("grpo", "reward"):
        results: Iterator[Encoded] = (_or_fault(method, encoder, row) for row in plain)
    elif method in ("dpo", "orpo"):
        results = pairs(encoder, plain)
    else:
        results = encoder.encode(map(as_conversation, plain) if method == "kto" else plain)
    for (place, row), encoded in zip(first, results, strict=True):
        if method == "kto":
            encoded = _whole(encoded)
            encoded.details = {"label": row["label"]}
        if "text" in row and len(encoded.sequences) > 1:
            yield from ((place, Encoded([window], is_window=True)) for window in encoded.sequences)
        else:
            yield place, encoded


def pairs(encoder: Encoder, rows: Iterable[Row]) -> Iterator[Encoded]:
    """The chosen and the rejected reply after one prompt. If one of them needs it shortened, both get that."""
    sides = map(_whole, encoder.encode(as_conversation(row, side) for row in rows for side in SIDES))
    for both in zip(sides, sides, strict=True):
        if fault := both[0].fault or both[1].fault:
            yield Encoded(fault=fault)
            continue
        starts = [(each.sequences[0], each.sequences[0].trained.index(1)) for each in both]
        prompt = min((sequence.ids[:start] for sequence, start in starts), key=len)
        sequences = [Sequence(prompt + ids[at:], b"\0" * len(prompt) + trained[at:]) for (ids, trained), at in starts]
        yield Encoded(sequences, cut=both[0].cut or both[1].cut)


def scored_pair(encoder: Encoder, row: Row) -> Encoded:
    """For a reward model: both whole conversations, each with a mark on the token that is scored."""
    sides = [as_conversation(row, side) for side in SIDES]
    found = [encoder.for_row(row).scored(side["messages"], side.get("tools"), checked=True) for side in sides]
    sequences = [Sequence(ids, b"\0" * (len(ids) - 1) + b"\1") for ids, _ in found]
    return Encoded(sequences, cut=any(cut for _, cut in found))


def _or_fault(method: str, encoder: Encoder, row: Row) -> Encoded:
    try:
        if method == "grpo":
            ids, cut = encoder.prompt(row, room=0)
            return Encoded([Sequence(ids, bytes(len(ids)))], cut, details=row)
        encoded = scored_pair(encoder, row)
        try:
            encoded.details = {"margin": float(row.get("margin") or 0)}
        except (TypeError, ValueError, OverflowError):
            raise BadRow("should be a number", "margin") from None
        return encoded
    except BadRow as fault:
        return Encoded(fault=fault)


def _unpaired(row: Row) -> list[Row]:
    if "chosen" not in row:
        return [row]
    shared = {key: value for key, value in row.items() if key not in SIDES}
    return [shared | {"completion": row[side], "label": side == "chosen"} for side in SIDES]


def _whole(encoded: Encoded) -> Encoded:
    if len(encoded.sequences) > 1:
        cause = "its several replies do not make one sequence under this template and `max_length`"
        return Encoded(fault=BadRow(cause, detail="keep one reply after the prompt"))
    return encoded
