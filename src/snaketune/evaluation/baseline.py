"""Sets a model's result beside what it must beat: the model that it started from, trivial replies and `classical`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from snaketune.data.records import Row
from snaketune.errors import UserError
from snaketune.evaluation import aggregate, blind, classical, slices, trivial, warnings
from snaketune.evaluation.compare import Comparison
from snaketune.evaluation.inputs import Evaluation
from snaketune.evaluation.table import Cell, Column, ResultTable, by_id, is_scored, row_ids
from snaketune.scoring.metric import Score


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
    """Add the start's, the trivial and the classical scores to `metrics`, and the changes and warnings to `summary`.

    Each slice gets the same figures. The model's own rows are in `out` by now.
    """
    assert given.baseline
    entries, trained = list(ResultTable(out).rows().values()), bool(given.model.spec.data)
    earlier, lower = start_rows(given.baseline, entries), summary["lower_is_better"]
    doubts = warnings.about_rows(given.model, entries, earlier, metrics)  # it counts the tokens as they were
    before = {metric: figures["value"] for metric, figures in ResultTable(given.baseline).metrics.items()}
    if restate_loss(earlier, entries):
        del before["loss"]
    rival = None if given.is_for_choice else classical.score(given)
    rows = _Rows(entries, earlier, rival.scores if rival else [{}] * len(entries))
    summary |= {"trained": trained} | rows.compare(metrics, lower, trained)
    for metric, figures in metrics.items():
        figures["baseline"] = before.get(metric, figures["baseline"])  # a benchmark's may be no mean of rows
    for (column, value), numbers in slices.split(entries).items():
        part = _Rows(*([side[number] for number in numbers] for side in rows))
        found = {metric: aggregate.figures(part.own, metric) for metric in metrics}
        summary.setdefault("by", {}).setdefault(column, {})[value] = part.compare(found, lower, trained)
        for metric, figures in found.items():
            metrics[metric].setdefault("by", {}).setdefault(column, {})[value] = figures
    summary |= {"classical": rival.facts} if rival else {}
    summary["warnings"] = [
        *doubts,
        *warnings.no_better_than_trivial(summary["trivial"], lower),
        *warnings.what_to_change(given.model, summary["trivial"], lower),
        *warnings.worse_than_classical(summary["over_classical"] if trained else {}, metrics, lower),
        *warnings.no_better_than_blind(summary.get("over_blind", {}), metrics, lower),
        *warnings.about_setup(given, metrics, summary.get("episodes", {})),
    ]


class _Rows(NamedTuple):
    """The same rows three times: the model's lines, its start's, and the classical scores."""

    own: list[Row]
    start: list[Row]
    classical: list[dict[str, Score]]

    def compare(self, metrics: dict[str, Any], lower: list[str], trained: bool) -> dict[str, Any]:
        """Add the others' values to `metrics`, and return the paired differences for the summary."""
        own, start, unseen = by_id(self.own), by_id(self.start), [e for e in self.own if not e.get("leaked")]
        found: dict[str, Any] = {"changes": {}, "trivial": {}, "over_classical": {}}
        for metric, figures in metrics.items():
            ours, before = Column.from_rows(own, metric), Column.from_rows(start, metric)
            figures["baseline"] = before.reported
            if trained:
                found["changes"][metric] = Comparison(ours, before).change()
            if floor := trivial.best(unseen, metric, metric in lower):
                found["trivial"][metric], figures["trivial"] = floor, floor["value"]
            unsighted = {row: e[blind.FIELD] for row, e in own.items() if isinstance(e.get(blind.FIELD), dict)}
            if cells := {row: ours.cells[row]._replace(score=s[metric]) for row, s in unsighted.items() if metric in s}:
                rival = Column.from_cells(cells, metric)
                found.setdefault("over_blind", {})[metric] = Comparison(ours, rival).change_if_comparable()
                figures[blind.FIELD] = rival.reported
            theirs = ((row, each) for row, each in zip(own, self.classical, strict=True) if metric in each)
            if cells := {row: Cell(each[metric]) for row, each in theirs if ours.cells[row].is_scored}:
                rival = Column.from_cells(cells, metric)
                found["over_classical"][metric], figures["classical"] = Comparison(ours, rival).change(), rival.reported
        return found
