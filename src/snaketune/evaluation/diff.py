"""Lists two results' rows side by side, with both replies, for `snaketune diff` and the report."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from snaketune.data.records import Row
from snaketune.evaluation.table import ABSENT_ROW, ResultTable, is_scored, join
from snaketune.rollouts import episode_stats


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


def row_diffs(first: ResultTable, second: ResultTable, metrics: Sequence[str]) -> Iterator[RowDiff]:
    """Yield each row that both scored by one of these metrics."""
    for a, b in join(first.rows(), second.rows(), absent=ABSENT_ROW):
        if not (shared := [metric for metric in metrics if is_scored(a, metric) and is_scored(b, metric)]):
            continue
        metric = next((metric for metric in shared if a["scores"][metric] != b["scores"][metric]), shared[0])
        ours, theirs = a["scores"][metric], b["scores"][metric]
        direction = -1 if first.lower_is_better(metric) or second.lower_is_better(metric) else 1
        yield RowDiff(
            place=f"{a['place']}, reply {a['turn']}" if "turn" in a else a["place"],
            metric=metric,
            ahead=direction * ((ours > theirs) - (ours < theirs)),
            scores=(ours, theirs),
            asked=a["prompt"][-1]["content"] if a["prompt"] else "",
            expected=a.get("reference") or "",
            replies=(_reply(a), _reply(b)),
        )


def default_metrics(metrics: Collection[str]) -> list[str]:
    """Leave out the loss, which differs on every row, unless it is all that there is."""
    return [metric for metric in metrics if metric != "loss"] or list(metrics)


def _reply(entry: Row) -> str:
    if "transcript" in entry:
        return episode_stats.as_text(entry["transcript"])
    whole = entry.get("text") if entry.keys() & {"reasoning", "tool_calls"} else None
    return whole or entry.get("reply", entry.get("label")) or ""
