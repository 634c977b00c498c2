"""Lists two results' rows side by side, with both replies, for `snaketune diff` and the report."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

from snaketune.data.images.content import as_text, images_in
from snaketune.data.records import Row
from snaketune.evaluation.table import ABSENT_ROW, Column, ResultTable, is_scored, join
from snaketune.rollouts import episode_stats
from snaketune.scoring.set_metrics import add_up

ALWAYS_DIFFER = ("loss", "calibration_error")


class RowDiff(NamedTuple):
    place: str
    metric: str
    """The first on which they differ."""
    ahead: int
    """1 if the first model is the better, -1 if the second is, and 0 for a row that they score alike."""
    scores: tuple[float, float]
    asked: str
    expected: str
    replies: tuple[str, str]
    images: list[str]


def row_diffs(first: ResultTable, second: ResultTable, metrics: Sequence[str]) -> Iterator[RowDiff]:
    """Yield each row that both scored by one of these metrics."""
    as_numbers = {metric: _as_numbers(first.column(metric)) for metric in metrics}
    for a, b in join(first.rows(), second.rows(), absent=ABSENT_ROW):
        if not (shared := [metric for metric in metrics if is_scored(a, metric) and is_scored(b, metric)]):
            continue
        scores = {metric: as_numbers[metric](a["scores"][metric], b["scores"][metric]) for metric in shared}
        metric = next((metric for metric, (ours, theirs) in scores.items() if ours != theirs), shared[0])
        ours, theirs = scores[metric]
        direction = -1 if first.lower_is_better(metric) or second.lower_is_better(metric) else 1
        yield RowDiff(
            place=f"{a['place']}, reply {a['turn']}" if "turn" in a else a["place"],
            metric=metric,
            ahead=direction * ((ours > theirs) - (ours < theirs)),
            scores=(ours, theirs),
            asked=as_text(a["prompt"][-1]) if a["prompt"] else "",
            expected=a.get("reference") or "",
            replies=(reply_of(a), reply_of(b)),
            images=images_in(a["prompt"]),
        )


def _as_numbers(column: Column) -> Callable[[Any, Any], tuple[float, float]]:
    """Return what turns two scores of a row into numbers. For a metric of a whole set, that is the row's value alone.

    Where one row has no value, it is the first result's whole value, with its own row and then with the other's.
    """
    if not (aggregate := column.aggregate):
        return lambda *scores: scores
    totals, whole = add_up(cell.score for cell in column.cells.values() if cell.is_scored), column.reported or 0.0

    def values(own: Any, other: Any) -> tuple[float, float]:
        if (ours := aggregate.value(own)) is not None and (theirs := aggregate.value(other)) is not None:
            return ours, theirs
        taken_out = {name: -number for name, number in own.items()}
        swapped = None if own == other else aggregate.value(add_up([totals, taken_out, other]))
        return whole, whole if swapped is None else swapped

    return values


def default_metrics(metrics: Collection[str]) -> list[str]:
    """Leave out those that differ on every row, unless they are all that there is."""
    return [metric for metric in metrics if metric not in ALWAYS_DIFFER] or list(metrics)


def reply_of(entry: Row) -> str:
    """Return all that the model said to a row, or else its label."""
    if "transcript" in entry:
        return episode_stats.as_text(entry["transcript"])
    whole = entry.get("text") if entry.keys() & {"reasoning", "tool_calls"} else None
    return whole or entry.get("reply", entry.get("label")) or ""
