"""Where a classifier or an extractor goes wrong: by label or field, by confusion, by confidence, and row by row."""

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate, groupby
from typing import Any

from snaketune.data.images.content import as_text, images_in
from snaketune.data.records import Row
from snaketune.evaluation import diff, formatting
from snaketune.evaluation.aggregate import abstains
from snaketune.evaluation.table import ResultTable, is_scored
from snaketune.report import charts
from snaketune.rollouts.trajectory import Likelihoods, Trajectory, without_reasoning
from snaketune.scoring.metric import needs_of
from snaketune.scoring.set_metrics import f1
from snaketune.tasks import json as fields
from snaketune.tasks import labels

MOST_CLASSES, MOST_CONFUSIONS, MOST_IN_MATRIX = 200, 10, 30
ERRORS = 200
"""Rows listed for an eval, among all its models."""
SHOWN_CHARACTERS = 500
OF_JSON = ("json_match", "field_f1")


def section(scored: dict[str, ResultTable]) -> dict[str, Any]:
    """Gather it for each model of an eval that has a metric of labels or of JSON."""
    models, curves, most = {}, {}, max(10, ERRORS // len(scored))
    for model, result in scored.items():
        of_labels = [metric for metric in result.metrics if needs_of(metric) == "label"]
        if not (metrics := of_labels or [metric for metric in OF_JSON if metric in result.metrics]):
            continue
        rows = [
            entry
            for entry in result.rows().values()
            if entry.get("reference") is not None and any(is_scored(entry, metric) for metric in metrics)
        ]
        right = list(map(_has_label if of_labels else _has_value, rows))
        wrong = [entry for entry, is_right in zip(rows, right, strict=True) if not is_right]
        classes = _classes(Counter(each for row in rows for each in (_of_label if of_labels else _of_fields)(row)))
        models[model] = {
            "noun": "label" if of_labels else "field",
            "classes": classes[:MOST_CLASSES],
            "class_count": len(classes),
            "confusions": _confusions(wrong) if of_labels else [],
            "matrix": _matrix(result.summary.get("confusion", {})),
            "errors": [_error(entry) for entry in sorted(wrong, key=lambda each: -each.get("probability", 0))[:most]],
            "error_count": len(wrong),
            "is_ranked": any("probability" in entry for entry in wrong),
        }
        curves[model] = by_share_answered(rows, right) if of_labels else []
    title, x_name = "Accuracy of the rows answered", "share answered, the most probable first"
    chart = any(curves.values()) and charts.lines(title, x_name, curves, from_zero=False) | {"named": True}
    return {"models": models, "chart": chart}


def _chosen(entry: Row) -> Trajectory:
    return Trajectory({}, entry["reference"], likelihoods=Likelihoods(label=entry["label"]))


def _has_label(entry: Row) -> bool:
    return labels.label_accuracy(_chosen(entry))


def _parsed(entry: Row) -> tuple[Any, Any]:
    return fields.parsed(entry["text" if "tool_calls" in entry else "reply"]), fields.parsed(entry["reference"])


def _has_value(entry: Row) -> bool:
    given, expected = _parsed(entry)
    return given == expected


def _of_label(entry: Row) -> Iterator[tuple[str, str]]:
    """Yield the row's true positives, false positives and misses, each with its label."""
    return ((name[:2], name[3:]) for name in labels.label_counts(_chosen(entry)))


def _of_fields(entry: Row) -> Iterator[tuple[str, str]]:
    for kind, found in fields.compare_fields(*_parsed(entry)).items():
        yield from ((kind, ".".join(path) or "(the whole reply)") for path, _ in found.elements())


def _classes(counts: Counter[tuple[str, str]]) -> list[dict[str, Any]]:
    """Return each label's or field's figures, the lowest F1 first. Those that are in no reference come last."""
    found: list[dict[str, Any]] = []
    for name in sorted({name for _, name in counts}):
        tp, fp, fn = (counts[kind, name] for kind in ("tp", "fp", "fn"))
        shares = {"precision": tp / (tp + fp) if tp + fp else None, "recall": tp / (tp + fn) if tp + fn else None}
        found.append({"name": cut(name), **shares, "f1": f1(tp, fp + fn), "support": tp + fn})
    return sorted(found, key=lambda each: (not each["support"], each["f1"]))


def _confusions(wrong: list[Row]) -> list[tuple[str, str, int]]:
    pairs = Counter((without_reasoning(e["reference"]), e["label"] or "") for e in wrong if not abstains(e))
    return [(cut(right), cut(given), number) for (right, given), number in pairs.most_common(MOST_CONFUSIONS)]


def _matrix(table: dict[str, dict[str, int]]) -> dict[str, Any] | None:
    """Lay out the confusion table, if it has few enough labels to be read."""
    names = list(dict.fromkeys([*table, *(given for row in table.values() for given in row)]))
    if not 0 < len(names) <= MOST_IN_MATRIX:
        return None
    return {"labels": names, "rows": {right: [row.get(label, 0) for label in names] for right, row in table.items()}}


def _error(entry: Row) -> dict[str, Any]:
    given = "(abstained)" if abstains(entry) else entry["label"] or "" if "label" in entry else diff.reply_of(entry)
    texts = [as_text(entry["prompt"][-1]) if entry["prompt"] else "", entry["reference"], given]
    shown = {"texts": list(map(cut, texts)), "images": images_in(entry["prompt"])}
    return {"place": entry["place"], "probability": entry.get("probability")} | shown


def by_share_answered(rows: list[Row], right: list[bool]) -> charts.Points:
    """Return the accuracy at each threshold on the probability. It ends where the model itself abstains."""
    answers = zip(rows, right, strict=True)
    ranked = sorted(
        ((e["probability"], ok) for e, ok in answers if "probability" in e and not abstains(e)), reverse=True
    )
    ties = [[ok for _, ok in same] for _, same in groupby(ranked, key=lambda each: each[0])]
    sums = zip(accumulate(map(len, ties)), accumulate(map(sum, ties)), strict=True)
    # The last point of each hundredth, since the first few rows alone say little.
    points = {-(-100 * answered // len(rows)): (answered / len(rows), good / answered) for answered, good in sums}
    return list(points.values())


def cut(text: str) -> str:
    """Shorten a text to what the page shows of it."""
    return formatting.shortened(text, SHOWN_CHARACTERS)
