"""Aggregates the rows' scores into what metrics.json has: a metric's value, its interval and its counts."""

import math
from collections import Counter
from typing import Any

from snaketune.data.records import Row
from snaketune.errors import UserError
from snaketune.evaluation import intervals
from snaketune.evaluation.table import by_id, cells_of, is_scored
from snaketune.inference.client import CUT_OFF
from snaketune.scoring import unscored
from snaketune.scoring.metric import NOT_FINITE, built_in_metrics, needs_of


def summarize(evaluation: str, entries: list[Row], metric: str, section: str = "evals") -> dict[str, Any]:
    """Return a metric's entry in metrics.json. A row that it cannot score is counted under its cause, beside `n`."""
    kept, at = [entry for entry in entries if is_scored(entry, metric)], f"{section}.{evaluation}"
    causes = Counter(score for entry in entries if isinstance(score := entry["scores"].get(metric), str))
    causes.update(limit for entry in entries for limit in unscored.LIMITS if metric in entry.get(limit, ()))
    if NOT_FINITE in causes:
        return {"value": None, "low": None, "high": None, "n": len(kept), **causes}
    if not kept:
        listed = ", ".join(f"{cause} ({number:,})" for cause, number in causes.items())
        raise UserError(
            f"{at}: {metric} can score no row: {listed}. {unscored.cure(causes, metric) or 'Check its data'}."
        )
    cells = cells_of(by_id(kept), metric).values()
    scores, weights, groups = [float(c.score) for c in cells], [c.weight for c in cells], [c.group for c in cells]
    if not all(map(math.isfinite, scores)):
        raise UserError(f"{at}: {metric} is not finite. Check the model's weights.")
    shares = intervals.are_shares(metric, scores)
    interval = intervals.for_share(scores, groups) if shares else intervals.for_mean(scores, weights, groups)
    if interval.high and metric in built_in_metrics() and built_in_metrics()[metric].is_share:
        interval = interval._replace(high=min(interval.high, 1.0))
    counts = {"tokens": sum(weights)} if metric == "loss" else {}
    if needs_of(metric) == "reply" and "stopped" in kept[0]:
        counts[CUT_OFF] = sum(not entry["stopped"] for entry in kept)
        counts |= Counter(entry["fault"] for entry in kept if "fault" in entry)
    return {**interval._asdict(), "n": len(kept), **counts, **causes}


def confusion(entries: list[Row]) -> dict[str, Any]:
    """Count how often each right label was taken for each, and what always giving the commonest one would score."""
    pairs = Counter((e["reference"], e["label"]) for e in entries if e.get("label") is not None and e["reference"])
    totals = Counter(reference for reference, _ in pairs.elements())
    if not totals:
        return {}
    ((label, number),) = totals.most_common(1)
    table = {right: {given: n for (of, given), n in pairs.items() if of == right} for right, _ in totals.most_common()}
    return {"confusion": table, "commonest": {"label": label, "accuracy": number / totals.total()}}
