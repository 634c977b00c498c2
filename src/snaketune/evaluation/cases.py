"""The test rows of an evaluation, as the tokens that training would have made of them."""

import heapq
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from snaketune.data import splits
from snaketune.data.faults import Faults
from snaketune.data.records import Row
from snaketune.data.rows import last_reply, placed_rows
from snaketune.errors import BadRow
from snaketune.tasks.metric import Prediction
from snaketune.tokens.encoding import TOO_LONG, Encoder
from snaketune.tokens.store import Tokens


@dataclass
class Case:
    place: str
    prediction: Prediction
    sequences: list[Tokens] = field(default_factory=list)
    """What the loss is taken over."""
    prompt: list[int] = field(default_factory=list)
    reference: list[int] = field(default_factory=list)
    left_out: str = ""
    """The name under which a row that cannot be scored is counted."""


def chosen(folder: Path, limit: int | None, seed: int) -> list[tuple[str, Row]]:
    """A row's place in the sample depends on the seed and the row alone."""
    rows = enumerate(placed_rows(folder, "test"))
    if limit is None:
        return [row for _, row in rows]
    sample = heapq.nsmallest(limit, rows, key=lambda item: splits.digest([seed, splits.content_digest(item[1][1])]))
    return [row for _, row in sorted(sample, key=lambda item: item[0])]


def reference_of(row: Row, encoder: Encoder) -> tuple[str, list[int]]:
    """The last reply as text and as tokens. A tool call's text is what the template makes of it."""
    messages = row["messages"][: last_reply(row["messages"]) + 1]
    ids = encoder.reply(messages, row.get("tools"))
    return encoder.tokenizer.decode(ids[:-1]) if "tool_calls" in messages[-1] else messages[-1]["content"], ids


def prepare(
    rows: list[tuple[str, Row]], encoder: Encoder, needs: Collection[str], may_skip: bool, out: Path
) -> list[Case]:
    refused = Faults(out / "refused.jsonl")
    cases = [Case(place, Prediction(row)) for place, row in rows]
    answered = [case for case in cases if case.prediction.row.keys() & {"messages", "text"}]
    encodings: dict[int, Any] = dict(
        zip(map(id, answered), encoder.encode(case.prediction.row for case in answered), strict=True)
    )
    for case in cases:
        row, encoded = case.prediction.row, encodings.get(id(case))
        try:
            if encoded and encoded.fault:
                raise encoded.fault
            case.sequences = list(map(Tokens.of, encoded.sequences)) if encoded else []
            if "messages" in row:
                case.prediction.reference, case.reference = reference_of(row, encoder)
            if set(needs) != {"loss"} and "text" not in row:
                case.prompt, _ = encoder.prompt(row, max(1, len(case.reference)))
        except BadRow as fault:
            case.left_out = "too_long" if fault.cause == TOO_LONG else "skipped"
            if fault.cause != TOO_LONG and not may_skip:
                refused.add(case.place, fault)
    if refused.causes:
        raise refused.stop("Mend them, or set `skip_bad_rows: true` on the dataset to count them apart.")
    return cases
