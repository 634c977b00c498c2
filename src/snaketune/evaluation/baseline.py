"""Sets a model's result beside what it must beat: the model that it started from, and trivial replies."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from snaketune.data.records import Row
from snaketune.errors import UserError
from snaketune.evaluation import aggregate, trivial, warnings
from snaketune.evaluation.compare import Comparison
from snaketune.evaluation.inputs import Evaluation
from snaketune.evaluation.table import Column, ResultTable, by_id, is_scored, row_ids


def start_rows(folder: Path, entries: Iterable[Row]) -> list[Row]:
    """Return the start's line for each of these, in their order. They need only the fields of a `RowId`."""
    start, wanted = ResultTable(folder).rows(), row_ids(entries)
    if lacking := [row.place for row in wanted if row not in start]:
        raise UserError(
            f"{folder}: the baseline lacks {len(lacking):,} of the eval's rows (first: {lacking[0]}). "
            f"To score it again: snaketune run --force {'/'.join(folder.parts[1:4])}"
        )
    return [start[row] for row in wanted]


def restate_loss(earlier: list[Row], entries: list[Row]) -> bool:
    """Restate the loss in `start_rows` per token of the model, and say whether they spelt any row differently.

    A text's whole loss compares under two tokenizers, as after `new_tokens`. Its loss per token does not.
    """
    differed = False
    for start, own in zip(earlier, entries, strict=True):
        if is_scored(start, "loss") and is_scored(own, "loss") and start["tokens"] != own["tokens"]:
            start["scores"]["loss"] = start["scores"]["loss"] * start["tokens"] / own["tokens"]
            start["tokens"], differed = own["tokens"], True
    return differed


def compare(given: Evaluation, out: Path, metrics: dict[str, Any], summary: dict[str, Any]) -> None:
    """Add the start's and the trivial scores to `metrics`, and the changes and warnings to `summary`.

    The model's own rows are in `out` by now.
    """
    assert given.baseline
    entries, trained = list(ResultTable(out).rows().values()), bool(given.model.spec.data)
    earlier, before = start_rows(given.baseline, entries), ResultTable(given.baseline).metrics
    doubts = warnings.about_rows(given.model, entries, earlier, metrics)  # it counts the tokens as they were
    if restate_loss(earlier, entries):
        before["loss"] = aggregate.summarize(given.name, earlier, "loss")
    lower, unseen = summary["lower_is_better"], [entry for entry in entries if not entry.get("leaked")]
    floors = {metric: best for metric in metrics if (best := trivial.best(unseen, metric, metric in lower))}
    for metric, entry in metrics.items():
        entry["baseline"] = before[metric]["value"]
        entry |= {"trivial": floors[metric]["value"]} if metric in floors else {}
    ours, start = by_id(entries), by_id(earlier)
    summary["trained"] = trained
    summary["changes"] = {
        metric: Comparison(Column.from_rows(ours, metric), Column.from_rows(start, metric)).change()
        for metric in (metrics if trained else ())
    }
    summary["trivial"] = floors
    summary["warnings"] = [
        *doubts,
        *warnings.no_better_than_trivial(floors, lower),
        *warnings.about_setup(given, metrics, summary.get("episodes", {})),
    ]
