"""Metrics of a classifier. A label that is a JSON list of strings is a set of labels, and the empty label abstains."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from snaketune.errors import Unscorable
from snaketune.rollouts.trajectory import Trajectory, without_reasoning
from snaketune.scoring.metric import Metric
from snaketune.scoring.set_metrics import Aggregate, Counts, f1
from snaketune.tasks.text import reference_text

BINS = 15
"""Of equal width, each with its upper edge, as in Guo et al. (2017)."""
GAP = "gap "


def several(text: str) -> list[str] | None:
    """Return the labels of a JSON list of strings, sorted. None for any other text."""
    if text.startswith("["):
        with suppress(ValueError, RecursionError):
            if all(isinstance(each, str) for each in json.loads(text)):
                return sorted(set(json.loads(text)))
    return None


def labels_in(text: str | None) -> list[str]:
    """Return the labels that a reply or a reference names."""
    listed = several(text := without_reasoning(text or ""))
    return [text] * bool(text) if listed is None else listed


def label_accuracy(trajectory: Trajectory) -> bool:
    given, right = without_reasoning(trajectory.likelihoods.label or ""), reference_text(trajectory)
    return given == right or (several(right) is not None and several(given) == several(right))


def label_counts(trajectory: Trajectory) -> Counts:
    """Count each label as a true positive, a false positive or a miss."""
    given, right = labels_in(trajectory.likelihoods.label), labels_in(reference_text(trajectory))
    found: Counts = {f"{'tp' if label in right else 'fp'} {label}": 1 for label in given}
    return found | {f"fn {label}": 1 for label in right if label not in given}


def macro_f1(totals: Mapping[str, Any]) -> Any:
    """Return the mean F1 of the labels that are right or given anywhere."""
    total, seen = 0, 0
    for label in sorted({name[3:] for name in totals}):
        tp, fp, fn = (totals.get(f"{kind} {label}", 0) for kind in ("tp", "fp", "fn"))
        occurs = tp + fp + fn > 0
        total, seen = total + occurs * f1(tp, fp + fn), seen + occurs
    return (total + (seen == 0)) / (seen + (seen == 0))


def _labels_at(reference: str, end: float) -> Counts:
    return {f"{kind} {label}": 1 for label in labels_in(reference) for kind in (["tp"] if end else ["fp", "fn"])}


def calibration_counts(trajectory: Trajectory) -> Counts:
    """Put the gap between being right and the label's probability into that probability's bin."""
    right, made = label_accuracy(trajectory), trajectory.likelihoods
    if made.probability is None:
        raise Unscorable("no_probability")
    if made.label == "":
        return {}
    if not math.isfinite(made.probability):
        return {"answered": math.nan}
    return {"answered": 1, f"{GAP}{min(BINS, max(1, math.ceil(made.probability * BINS)))}": right - made.probability}


def calibration_error(totals: Mapping[str, Any]) -> Any:
    if "answered" not in totals:
        return math.nan
    return sum(abs(totals[name]) for name in sorted(totals) if name.startswith(GAP)) / totals["answered"]


METRICS = {
    "label_accuracy": Metric(label_accuracy, needs="label"),
    "macro_f1": Metric(label_counts, needs="label", aggregate=Aggregate(macro_f1, _labels_at)),
    "calibration_error": Metric(
        calibration_counts,
        needs="label",
        lower_is_better=True,
        trivially_met=True,
        needs_probability=True,
        # A missing row has a bin of its own, where nothing can cancel it.
        aggregate=Aggregate(calibration_error, lambda _, end: {"answered": 1, f"{GAP}missing": end}, distances=GAP),
    ),
}
