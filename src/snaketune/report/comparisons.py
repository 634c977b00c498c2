"""An eval's part of the report: its models side by side, its confusion tables, and rows that got better or worse."""

from typing import Any

from snaketune.data.rows import read_rows
from snaketune.evaluation import figures, results
from snaketune.report import charts
from snaketune.stages.files import RESULTS, read_json
from snaketune.stages.graph import Stage

EXAMPLES = 3
SHOWN_CHARACTERS = 500
BAR = 200
PARTS = {"reasoning", "tool_calls"}
"""A reply that has one of these is shown whole."""


def section(stages: list[Stage], cascade: Stage | None) -> dict[str, Any]:
    summaries = {stage.model: read_json(stage.result / "summary.json") for stage in stages}
    metrics = {stage.model: read_json(stage.result / "metrics.json") for stage in stages}
    entries = {stage.model: _scores_only(stage) for stage in stages}
    tables = {name: _side_by_side(name, metrics, summaries, entries) for name in metrics[stages[0].model]}
    return {
        "tables": tables,
        "warnings": results.warnings(stages),
        "commonest": summaries[stages[0].model].get("commonest"),
        "confusions": {
            model: _confusion(each["confusion"]) for model, each in summaries.items() if "confusion" in each
        },
        "examples": {s.model: _examples(s, summaries[s.model]) for s in stages if summaries[s.model]["trained"]},
        "cascade": cascade and _cascade(read_json(cascade.result / "cascade.json")),
    }


def _scores_only(stage: Stage) -> figures.Entries:
    kept = ("scores", "group", "tokens")
    return [{key: row[key] for key in kept if key in row} for row in read_rows(stage.result / "predictions.jsonl")]


def _side_by_side(
    metric: str, metrics: dict[str, Any], summaries: dict[str, Any], entries: dict[str, Any]
) -> dict[str, Any]:
    found = {model: each[metric] for model, each in metrics.items()}
    lower = metric in next(iter(summaries.values()))["lower_is_better"]
    values = {model: entry["value"] for model, entry in found.items() if entry["value"] is not None}
    best = (min if lower else max)(values, key=values.__getitem__, default="")
    ends = [0, *(entry[key] for entry in found.values() for key in ("value", "low", "high", "baseline") if entry[key])]
    span = (max(ends) - min(ends)) or 1
    rows = []
    for model, entry in found.items():
        against = None if best in (model, "") else figures.difference(entries[model], entries[best], metric)
        at = {
            key: BAR * (entry[key] - min(ends)) / span
            for key in ("value", "low", "high", "baseline")
            if entry[key] is not None
        }
        rows.append(
            {
                "model": model,
                "entry": entry,
                "before": results.shown(entry["baseline"]),
                "after": results.shown(entry["value"]),
                "interval": results.interval(entry),
                "trained": summaries[model]["trained"],
                "change": results.in_words(summaries[model]["changes"].get(metric), lower),
                "against": "the best" if model == best else results.in_words(against, lower),
                "at": at,
            }
        )
    return {"rows": rows, "lower": lower, "bar": BAR}


def _confusion(table: dict[str, dict[str, int]]) -> dict[str, Any]:
    labels = list(dict.fromkeys([*table, *(given for row in table.values() for given in row)]))
    return {"labels": labels, "rows": {right: [row.get(label, 0) for label in labels] for right, row in table.items()}}


def _examples(stage: Stage, summary: dict[str, Any]) -> list[dict[str, Any]]:
    """Replies that got worse come first, since they are what a table hides."""
    kinds: dict[str, list[dict[str, Any]]] = {"worse": [], "better": [], "same": []}
    files = [folder / "predictions.jsonl" for folder in (RESULTS / stage.baseline, stage.result)]
    for before, after in zip(*map(read_rows, files), strict=True):
        field = next((field for field in ("reply", "label") if after.get(field) is not None), None)
        if field is None or not after["prompt"] or not after.get("prompt_tokens"):
            continue
        moves = [
            (score - before["scores"][metric]) * (-1 if metric in summary["lower_is_better"] else 1)
            for metric, score in after["scores"].items()
            if metric != "loss" and not isinstance(score, str) and not isinstance(before["scores"][metric], str)
        ]
        change = next(filter(None, moves), 0)
        kind = "better" if change > 0 else "worse" if change < 0 else "same"
        if len(kinds[kind]) < EXAMPLES:
            given = (each["text" if each.keys() & PARTS else field] for each in (before, after))
            texts = (after["prompt"][-1]["content"], after["reference"], *given)
            kinds[kind].append({"kind": kind, "texts": [_cut(text or "") for text in texts]})
    return [example for examples in kinds.values() for example in examples][: 2 * EXAMPLES]


def _cut(text: str) -> str:
    return text if len(text) <= SHOWN_CHARACTERS else text[:SHOWN_CHARACTERS] + "\N{HORIZONTAL ELLIPSIS}"


def _cascade(found: dict[str, Any]) -> dict[str, Any]:
    curve = [(point["cost"], point["accuracy"]) for point in found["curve"]]
    floor = [(0, found["commonest"]), (max(1, *(cost for cost, _ in curve)), found["commonest"])]
    marks = {f"{size} alone": (found[size]["cost"], found[size]["accuracy"]) for size in ("small", "large")}
    chart = charts.lines(
        "Accuracy", "cost, where the large model alone is 1", {"cascade": curve, "the commonest action": floor}, marks
    )
    points = {"small alone": found["small"], "cascade, threshold 0.5": found["at_half"], "large alone": found["large"]}
    return {"chart": chart, "points": points, "n": found["n"]}
