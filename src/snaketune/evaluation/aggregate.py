"""Aggregates the rows' scores into what metrics.json has: a metric's value, its interval and its counts."""

import math
from collections import Counter
from typing import Any

from snaketune.data.records import Row
from snaketune.errors import UserError
from snaketune.evaluation import bootstrap, intervals
from snaketune.evaluation.table import Column, by_id, is_scored
from snaketune.inference.client import CUT_OFF
from snaketune.scoring import unscored
from snaketune.scoring.metric import NOT_FINITE, built_in_metrics, needs_of

ABSTAINED = "abstained"
NO_VALUE = {"value": None, "low": None, "high": None}


def summarize(evaluation: str, entries: list[Row], metric: str, section: str = "evals") -> dict[str, Any]:
    """Return a metric's entry in metrics.json, or raise if it can score no row."""
    at, causes = f"{section}.{evaluation}", _causes(entries, metric)
    if NOT_FINITE not in causes and not any(is_scored(entry, metric) for entry in entries):
        listed = ", ".join(f"{cause} ({number:,})" for cause, number in causes.items())
        raise UserError(
            f"{at}: {metric} can score no row: {listed}. {unscored.cure(causes, metric) or 'Check its data'}."
        )
    if any(isinstance(score := entry["scores"].get(metric), float) and not math.isfinite(score) for entry in entries):
        raise UserError(f"{at}: {metric} is not finite. Check the model's weights.")
    return figures(entries, metric)


def figures(entries: list[Row], metric: str) -> dict[str, Any]:
    """Return a metric's value, interval and counts. A row that it cannot score is counted by cause, beside `n`."""
    kept, causes = [entry for entry in entries if is_scored(entry, metric)], _causes(entries, metric)
    if NOT_FINITE in causes or not kept:
        return {**NO_VALUE, "n": len(kept), **causes}
    counts = {"tokens": sum(entry["tokens"] for entry in kept)} if metric == "loss" else {}
    if needs_of(metric) == "label" and (abstained := sum(map(abstains, kept))):
        counts[ABSTAINED] = abstained
    if needs_of(metric) == "reply" and "stopped" in kept[0]:
        counts[CUT_OFF] = sum(not entry["stopped"] for entry in kept)
        counts |= Counter(entry["fault"] for entry in kept if "fault" in entry)
    return {**_interval(Column.from_rows(by_id(kept), metric)), "n": len(kept), **counts, **causes}


def abstains(entry: Row) -> bool:
    """Tell whether the model withheld its label. An endpoint's empty reply has no probability, and is a fault."""
    return entry.get("label") == "" and "probability" in entry


def _causes(entries: list[Row], metric: str) -> Counter[str]:
    causes = Counter(score for entry in entries if isinstance(score := entry["scores"].get(metric), str))
    causes.update(limit for entry in entries for limit in unscored.LIMITS if metric in entry.get(limit, ()))
    return causes


def _interval(column: Column) -> dict[str, Any]:
    metric, cells = column.metric, column.cells.values()
    scores, weights, groups = [c.score for c in cells], [c.weight for c in cells], [c.group for c in cells]
    if column.reported is None:
        return dict(NO_VALUE)
    if column.aggregate:
        return bootstrap.for_value(column.aggregate, column.reported, scores, groups)._asdict()
    shares = intervals.are_shares(metric, scores)
    interval = intervals.for_share(scores, groups) if shares else intervals.for_mean(scores, weights, groups)
    if interval.high and metric in built_in_metrics() and built_in_metrics()[metric].is_share:
        interval = interval._replace(high=min(interval.high, 1.0))
    return interval._asdict()


def confusion(entries: list[Row]) -> dict[str, Any]:
    """Count how often each right label was taken for each, and what always giving the commonest one would score."""
    pairs = Counter((e["reference"], e["label"]) for e in entries if e.get("label") is not None and e["reference"])
    totals = Counter(reference for reference, _ in pairs.elements())
    if not totals:
        return {}
    ((label, number),) = totals.most_common(1)
    table = {right: {given: n for (of, given), n in pairs.items() if of == right} for right, _ in totals.most_common()}
    return {"confusion": table, "commonest": {"label": label, "accuracy": number / totals.total()}}
