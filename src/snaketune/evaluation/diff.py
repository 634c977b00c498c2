"""The rows on which two models differ, for `snaketune diff` and the report. It imports no torch."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from snaketune.data.records import Row
from snaketune.data.rows import read_rows
from snaketune.evaluation import figures
from snaketune.rollouts import accounts

PARTS = {"reasoning", "tool_calls"}
"""A reply that has one of these is shown whole."""


class Difference(NamedTuple):
    place: str
    metric: str
    """The first on which they differ."""
    ahead: int
    """1 if the first model is the better, -1 if the second is, and 0 for a row that they score alike."""
    scores: tuple[float, float]
    asked: str
    expected: str
    replies: tuple[str, str]


def between(
    first: Path, second: Path, metrics: Sequence[str], lower_is_better: Collection[str]
) -> Iterator[Difference]:
    """One for each row that both scored."""
    for a, b in zip(*(read_rows(folder / "predictions.jsonl") for folder in (first, second)), strict=True):
        shared = [metric for metric in metrics if figures.is_scored(a, metric) and figures.is_scored(b, metric)]
        for metric in [metric for metric in shared if a["scores"][metric] != b["scores"][metric]][:1] or shared[:1]:
            ours, theirs = a["scores"][metric], b["scores"][metric]
            ahead = ((ours > theirs) - (ours < theirs)) * (-1 if metric in lower_is_better else 1)
            place = f"{a.get('place', '')}, reply {a['turn']}" if "turn" in a else a.get("place", "")
            asked = a["prompt"][-1]["content"] if a.get("prompt") else ""
            yield Difference(
                place, metric, ahead, (ours, theirs), asked, a.get("reference") or "", (_said(a), _said(b))
            )


def telling(metrics: Collection[str]) -> list[str]:
    """The loss differs on every row, so it counts only where it is all that there is."""
    return [metric for metric in metrics if metric != "loss"] or list(metrics)


def _said(entry: Row) -> str:
    if "transcript" in entry:
        return accounts.as_text(entry["transcript"])
    whole = entry.get("text") if entry.keys() & PARTS else None
    return whole or entry.get("reply", entry.get("label")) or ""
