"""From the rows of predictions.jsonl to a metric's value and interval, and to paired comparisons. No torch."""

import math
from collections import Counter
from typing import Any

from snaketune.errors import UserError
from snaketune.evaluation import intervals
from snaketune.inference.client import CUT_OFF
from snaketune.scoring import unscored
from snaketune.scoring.metric import NOT_APPLICABLE, NOT_FINITE, built_in_metrics, needs_of

Entries = list[dict[str, Any]]


def is_scored(entry: dict[str, Any], metric: str) -> bool:
    return not isinstance(entry["scores"].get(metric, NOT_APPLICABLE), str)


def _column(entries: Entries, metric: str) -> tuple[list[float], list[float]]:
    """Scores and their weights: the loss is per token, and everything else per row."""
    return [e["scores"][metric] for e in entries], [e["tokens"] if metric == "loss" else 1 for e in entries]


def _are_shares(metric: str, scores: list[float]) -> bool:
    """Each row is right, wrong or a tie. Users' functions and benchmarks declare nothing, so their scores decide."""
    declared = built_in_metrics().get(metric)
    return (declared is None or declared.is_share) and all(score in (0, 0.5, 1) for score in scores)


def summarize(evaluation: str, entries: Entries, metric: str, section: str = "evals") -> dict[str, Any]:
    """A row that the metric cannot score is counted under its cause, beside `n`."""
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
    (scores, weights), groups = _column(kept, metric), [entry["group"] for entry in kept]
    if not all(map(math.isfinite, scores)):
        raise UserError(f"{at}: {metric} is not finite. Check the model's weights.")
    shares = _are_shares(metric, scores)
    interval = intervals.for_share(scores, groups) if shares else intervals.for_mean(scores, weights, groups)
    if interval.high and metric in built_in_metrics() and built_in_metrics()[metric].is_share:
        interval = interval._replace(high=min(interval.high, 1.0))
    counts = {"tokens": sum(weights)} if metric == "loss" else {}
    if needs_of(metric) == "reply" and "stopped" in kept[0]:
        counts[CUT_OFF] = sum(not entry["stopped"] for entry in kept)
        counts |= Counter(entry["fault"] for entry in kept if "fault" in entry)
    return {**interval._asdict(), "n": len(kept), **counts, **causes}


def difference(ours: Entries, theirs: Entries, metric: str) -> dict[str, Any] | None:
    """Ours less theirs, on the rows that both scored."""
    pairs = [pair for pair in zip(ours, theirs, strict=True) if all(is_scored(entry, metric) for entry in pair)]
    if not pairs or any(entry["scores"].get(metric) == NOT_FINITE for entry in (*ours, *theirs)):
        return None
    first, second = (_column([pair[side] for pair in pairs], metric) for side in (0, 1))
    groups = [entry["group"] for entry, _ in pairs]
    return intervals.of_difference(first, second, groups, _are_shares(metric, first[0] + second[0])).as_change()


def per_own_token(start: Entries, ours: Entries) -> bool:
    """Restates the start's loss on each row per token of the model, and says whether they spelt any row differently.

    A text's whole loss compares under two tokenizers, as after `new_tokens`. Its loss per token does not.
    """
    pairs = [pair for pair in zip(start, ours, strict=True) if all(is_scored(entry, "loss") for entry in pair)]
    differing = [(theirs, own["tokens"]) for theirs, own in pairs if theirs["tokens"] != own["tokens"]]
    for theirs, tokens in differing:
        theirs["scores"]["loss"], theirs["tokens"] = theirs["scores"]["loss"] * theirs["tokens"] / tokens, tokens
    return bool(differing)


def between_models(ours: Entries, theirs: Entries, metric: str) -> dict[str, Any] | None:
    """None unless they share half of their rows. For `loss`, a row must be of as many tokens for both."""
    pairs = [(a, b) for a, b in zip(ours, theirs, strict=True) if is_scored(a, metric) and is_scored(b, metric)]
    alike = [(a, b) for a, b in pairs if metric != "loss" or a["tokens"] == b["tokens"]]
    if any(entry["scores"].get(metric) == NOT_FINITE for entry in (*ours, *theirs)):
        return None
    scored = max(sum(is_scored(entry, metric) for entry in side) for side in (ours, theirs))
    return difference([a for a, _ in alike], [b for _, b in alike], metric) if 2 * len(alike) >= scored else None


def confusion(entries: Entries) -> dict[str, Any]:
    """How often each right label was taken for each, and what always giving the commonest one would score."""
    pairs = Counter((e["reference"], e["label"]) for e in entries if e.get("label") is not None and e["reference"])
    totals = Counter(reference for reference, _ in pairs.elements())
    if not totals:
        return {}
    ((label, number),) = totals.most_common(1)
    table = {right: {given: n for (of, given), n in pairs.items() if of == right} for right, _ in totals.most_common()}
    return {"confusion": table, "commonest": {"label": label, "accuracy": number / totals.total()}}
