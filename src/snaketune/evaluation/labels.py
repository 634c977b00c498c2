"""The labels that a model chooses among: those that it was trained on, and the eval's."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from snaketune.config.evals import Eval
from snaketune.data.records import Row
from snaketune.data.rows import placed_rows, reference_message
from snaketune.errors import BadRow, UserError
from snaketune.evaluation import encoded_rows, row_selection
from snaketune.scoring.metric import needs_of
from snaketune.tokens.encoding import TOO_LONG, Encoder

MAX_LABELS = 200
"""Of an eval's rows. Training rows with more distinct replies hold free text too, so a label there must recur."""
MOST_RECURRING = 1000


def candidates(
    rows: Iterable[tuple[str, Row]], trained_on: Iterable[Path], spec: Eval, encoder: Encoder, may_skip: bool
) -> dict[str, list[int]]:
    """Return each label's tokens. `rows` are all of the eval's side, and `trained_on` are datasets."""
    found: dict[str, list[int]] = {}
    for place, row in _labelled(rows, spec):
        try:
            found.setdefault(*encoded_rows.reference_of(row, encoder))
        except BadRow as fault:
            if not may_skip and fault.cause != TOO_LONG:
                raise UserError(f"{place}: {fault}") from None
        if len(found) > MAX_LABELS:
            raise UserError(
                f"{place}: a metric of labels chooses among the rows' distinct replies, and takes 2 to {MAX_LABELS} "
                "of them, not more. Use exact_match, or give the dataset `output: labels`."
            )
    for row in (row for folder in trained_on for row in _examples(folder, spec)):
        with suppress(BadRow):  # training has refused or counted it
            found.setdefault(*encoded_rows.reference_of(row, encoder))
    if len(found) < 2:
        raise UserError(
            f"a metric of labels chooses among the distinct replies of the training and test rows, and needs 2 to "
            f"{MAX_LABELS} of them, not {len(found)}. Use exact_match."
        )
    return dict(sorted(found.items()))


def _labelled(rows: Iterable[tuple[str, Row]], spec: Eval) -> Iterator[tuple[str, Row]]:
    for turn in row_selection.scored_turns(rows, spec):
        if "label" in map(needs_of, turn.metrics) and "messages" in (row := encoded_rows.answered(turn.row) or {}):
            yield turn.place, row


def _examples(folder: Path, spec: Eval) -> list[Row]:
    """Return a training row for each label. The rows are read twice, so that only those are held."""

    def spelt() -> Iterator[tuple[int, Row]]:
        for _, row in _labelled(placed_rows(folder, "train"), spec):
            reply = reference_message(row) or {}
            yield hash(json.dumps([reply["content"], reply.get("tool_calls")])), row

    times = Counter(label for label, _ in spelt())
    wanted = {label for label, n in times.most_common(MOST_RECURRING) if n > 1 or len(times) <= MAX_LABELS}
    found: dict[int, Row] = {}
    for label, row in spelt():
        if label in wanted:
            found.setdefault(label, row)
        if len(found) == len(wanted):
            break
    return list(found.values())
