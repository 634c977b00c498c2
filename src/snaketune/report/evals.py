"""An eval's part of the report: its models side by side, its confusion tables, and the rows on which they differ."""

from collections.abc import Collection, Iterable
from typing import Any

from snaketune.build.graph import Stage
from snaketune.data.rows import read_rows
from snaketune.evaluation import diff, figures, results
from snaketune.evaluation.diff import PARTS
from snaketune.report import charts, episodes
from snaketune.system.files import RESULTS, read_json

EXAMPLES = 3
"""Rows that two models score alike."""
DIFFERENCES = 400
"""Rows shown for an eval, among all its pairs of models."""
SHOWN_CHARACTERS = 500
BAR = 200


def section(stages: list[Stage], cascade: Stage | None, rivals: Collection[tuple[str, str]] = ()) -> dict[str, Any]:
    """`rivals` are models, each with one that a gate compares it with."""
    summaries = {stage.model: read_json(stage.result / "summary.json") for stage in stages}
    metrics = {stage.model: read_json(stage.result / "metrics.json") for stage in stages}
    entries = {stage.model: _scores_only(stage) for stage in stages}
    names = dict.fromkeys(name for each in metrics.values() for name in each)
    tables = {name: _side_by_side(name, metrics, summaries, entries) for name in names}
    folders, telling = {stage.model: stage.result for stage in stages}, diff.telling(names)
    pairs = {(s.model, "start"): RESULTS / s.baseline for s in stages if summaries[s.model]["trained"]}
    others = [*rivals, *((model, tables[telling[0]]["best"]) for model in folders)]
    pairs |= {(a, b): folders[b] for a, b in others if b not in (a, "") and (b, a) not in rivals}
    lower, most = (
        {each for found in summaries.values() for each in found["lower_is_better"]},
        DIFFERENCES // (2 * len(pairs) or 1),
    )
    return {
        "tables": tables,
        "warnings": results.warnings(stages),
        "judges": results.judge_lines(stages),
        "commonest": summaries[stages[0].model].get("commonest"),
        "confusions": {
            model: _confusion(each["confusion"]) for model, each in summaries.items() if "confusion" in each
        },
        "differences": {
            pair: _differences(diff.between(folders[pair[0]], other, telling, lower), max(most, 1))
            for pair, other in (pairs.items() if telling != ["loss"] else ())
        },
        "episodes": _episodes([stage for stage in stages if "episodes" in summaries[stage.model]], summaries),
        "cascade": cascade and _cascade(read_json(cascade.result / "cascade.json")),
    }


def _episodes(stages: list[Stage], summaries: dict[str, Any]) -> dict[str, Any]:
    lines, starts = [], {stage.baseline: stage.model for stage in reversed(stages) if summaries[stage.model]["trained"]}
    for stage in stages:
        if starts.get(stage.baseline) == stage.model and stage.baseline not in [each.id for each in stages]:
            before = read_json(RESULTS / stage.baseline / "summary.json")["episodes"]
            lines.append(episodes.line(f"start of {stage.model}", before))
        lines.append(episodes.line(stage.model, summaries[stage.model]["episodes"]))
    shown = {s.model: episodes.examples(read_rows(s.result / "predictions.jsonl"), len(stages)) for s in stages}
    return {"lines": lines, "transcripts": shown}


def _scores_only(stage: Stage) -> figures.Entries:
    kept = ("scores", "group", "tokens")
    return [{key: row[key] for key in kept if key in row} for row in read_rows(stage.result / "predictions.jsonl")]


def _side_by_side(
    metric: str, metrics: dict[str, Any], summaries: dict[str, Any], entries: dict[str, Any]
) -> dict[str, Any]:
    found = {model: each[metric] for model, each in metrics.items() if metric in each}
    lower = any(metric in each["lower_is_better"] for each in summaries.values())
    values = {model: entry["value"] for model, entry in found.items() if entry["value"] is not None}
    best = (min if lower else max)(values, key=values.__getitem__, default="")
    ends = [0, *(entry[key] for entry in found.values() for key in ("value", "low", "high", "baseline") if entry[key])]
    span = (max(ends) - min(ends)) or 1
    rows = []
    for model, entry in found.items():
        against = None if best in (model, "") else figures.between_models(entries[model], entries[best], metric)
        at = {
            key: BAR * (entry[key] - min(ends)) / span
            for key in ("value", "low", "high", "baseline")
            if entry[key] is not None
        }
        rows.append(
            {
                "model": model,
                "entry": entry,
                "trivial": results.trivial(metric, entry, summaries[model]),
                "counted": results.counted(entry),
                "before": results.shown(entry["baseline"]),
                "after": results.shown(entry["value"]),
                "interval": results.interval(entry),
                "trained": summaries[model]["trained"],
                "change": results.in_words(summaries[model]["changes"].get(metric), lower),
                "against": "the best" if model == best else results.in_words(against, lower),
                "at": at,
            }
        )
    return {"rows": rows, "lower": lower, "bar": BAR, "best": best}


def _confusion(table: dict[str, dict[str, int]]) -> dict[str, Any]:
    labels = list(dict.fromkeys([*table, *(given for row in table.values() for given in row)]))
    return {"labels": labels, "rows": {right: [row.get(label, 0) for label in labels] for right, row in table.items()}}


def _differences(rows: Iterable[diff.Difference], most: int) -> dict[str, Any]:
    """Replies that got worse come first, since they are what a table hides."""
    kinds: dict[str, list[dict[str, Any]]] = {"worse": [], "better": [], "same": []}
    counts = dict.fromkeys(kinds, 0)
    for row in rows:
        kind = "better" if row.ahead > 0 else "worse" if row.ahead else "same"
        counts[kind] += 1
        if len(kinds[kind]) < (most if row.ahead else min(most, EXAMPLES)):
            texts = [_cut(text) for text in (row.asked, row.expected, *row.replies[::-1])]
            kinds[kind].append({"kind": kind, "metric": row.metric, "place": row.place, "texts": texts})
    cut = any(counts[kind] > len(kinds[kind]) for kind in ("worse", "better"))
    return {"rows": [row for each in kinds.values() for row in each], "counts": counts, "cut": cut}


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
    return {"chart": chart, "points": points, "n": found["n"], "verdict": results.cascade_verdict(found)}
