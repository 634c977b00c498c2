"""An eval's part of the report: its models side by side, their slices and errors, and the rows on which they differ."""

from collections.abc import Iterable
from typing import Any

from snaketune.build.graph import Stage
from snaketune.evaluation import diff, formatting
from snaketune.evaluation.compare import Comparison
from snaketune.evaluation.table import ResultTable
from snaketune.report import answers, charts, episodes
from snaketune.system.files import RESULTS, read_json

EXAMPLES = 3
"""Rows that two models score alike."""
DIFFERENCES = 400
"""Rows shown for an eval, among all its pairs of models."""
BAR = 200
DRAWN = ("value", "low", "high", "baseline")


def section(stages: list[Stage], cascade: Stage | None, rivals: dict[tuple[str, str], ResultTable]) -> dict[str, Any]:
    """Gather what the page shows of one eval. `rivals` has the scores of a gate's rival, by its model and its name."""
    scored = {stage.model: ResultTable(stage.result) for stage in stages}
    rows: dict[str, list[formatting.ScoreRow]] = {}
    for row in formatting.score_rows(stages):
        rows.setdefault(row.metric, []).append(row)
    tables = {metric: _side_by_side(metric, own, scored) for metric, own in rows.items()}
    metrics = diff.default_metrics(tables)
    starts = {s.model: ResultTable(RESULTS / s.baseline) for s in stages if scored[s.model].summary["trained"]}
    compared = {(model, "start"): start for model, start in starts.items()}
    for model, other in [*rivals, *((model, tables[metrics[0]]["best"]) for model in scored)]:
        if other not in (model, "") and (other, model) not in rivals:
            compared[model, other] = rivals.get((model, other)) or scored[other]
    most = max(1, DIFFERENCES // (2 * len(compared) or 1))
    return {
        "tables": tables,
        "warnings": formatting.warnings(stages),
        "judges": formatting.judge_lines(stages),
        "commonest": scored[stages[0].model].summary.get("commonest"),
        "classical": formatting.classical_lines(stages),
        "blind": any(row.blind for own in rows.values() for row in own),
        "slices": _slices(stages, scored),
        "answers": answers.section(scored),
        "differences": {
            (model, name): _differences(diff.row_diffs(scored[model], other, metrics), most)
            for (model, name), other in (compared.items() if {*metrics} - {*diff.ALWAYS_DIFFER} else ())
        },
        "episodes": _episodes({model: each for model, each in scored.items() if "episodes" in each.summary}, starts),
        "cascade": cascade and _cascade(read_json(cascade.result / "cascade.json")),
    }


def _side_by_side(metric: str, rows: list[formatting.ScoreRow], scored: dict[str, ResultTable]) -> dict[str, Any]:
    """One metric's rows, each with its change from the best model and the places of its marks on a bar."""
    figures = {row.model: scored[row.model].metrics[metric] for row in rows}
    lower = any(each.lower_is_better(metric) for each in scored.values())
    values = {model: entry["value"] for model, entry in figures.items() if entry["value"] is not None}
    best = (min if lower else max)(values, key=values.__getitem__, default="")
    marks = {model: {key: entry[key] for key in DRAWN if entry[key] is not None} for model, entry in figures.items()}
    ends = [0, *(mark for own in marks.values() for mark in own.values())]
    left, span = min(ends), (max(ends) - min(ends)) or 1

    def against_best(model: str) -> str:
        if best in (model, ""):
            return "the best" if best else ""
        compared = Comparison(scored[model].column(metric), scored[best].column(metric))
        return formatting.in_words(compared.change_if_comparable(), lower)

    shown = [
        row._asdict()
        | {"against": against_best(row.model)}
        | {"at": {key: BAR * (mark - left) / span for key, mark in marks[row.model].items()}}
        for row in rows
    ]
    return {"rows": shown, "lower": lower, "bar": BAR, "best": best}


def _episodes(played: dict[str, ResultTable], starts: dict[str, ResultTable]) -> dict[str, Any]:
    """A start gets a line once, before the first of its models, unless it is one of the eval's models itself."""
    lines, listed = [], set(played.values())
    for model, result in played.items():
        if model in starts and starts[model] not in listed:
            listed.add(starts[model])
            lines.append(episodes.line(f"start of {model}", starts[model].summary["episodes"]))
        lines.append(episodes.line(model, result.summary["episodes"]))
    shown = {model: episodes.examples(result.rows().values(), len(played)) for model, result in played.items()}
    return {"lines": lines, "transcripts": shown}


def _slices(stages: list[Stage], scored: dict[str, ResultTable]) -> dict[str, dict[str, list[formatting.ScoreRow]]]:
    """Return the rows of each column's table, by its values. The models of one metric stand together."""
    found: dict[str, dict[str, list[formatting.ScoreRow]]] = {}
    order = [metric for result in scored.values() for metric in result.metrics]
    for stage in stages:
        for column, value in (whole := scored[stage.model]).slices:
            part, rows = whole.sliced((column, value)), found.setdefault(column, {}).setdefault(value, [])
            rows += [formatting.score_row(stage, part, metric) for metric in part.metrics]
            rows.sort(key=lambda row: order.index(row.metric))
    return found


def _differences(rows: Iterable[diff.RowDiff], most: int) -> dict[str, Any]:
    """Replies that got worse come first, since they are what a table hides."""
    kinds: dict[str, list[dict[str, Any]]] = {"worse": [], "better": [], "same": []}
    counts = dict.fromkeys(kinds, 0)
    for row in rows:
        kind = "better" if row.ahead > 0 else "worse" if row.ahead else "same"
        counts[kind] += 1
        if len(kinds[kind]) < (most if row.ahead else min(most, EXAMPLES)):
            texts = list(map(answers.cut, (row.asked, row.expected, *row.replies[::-1])))
            about = {"kind": kind, "metric": row.metric, "place": row.place}
            kinds[kind].append(about | {"texts": texts, "images": row.images})
    cut = any(counts[kind] > len(kinds[kind]) for kind in ("worse", "better"))
    return {"rows": [row for each in kinds.values() for row in each], "counts": counts, "cut": cut}


def _cascade(found: dict[str, Any]) -> dict[str, Any]:
    curve = [(point["cost"], point["accuracy"]) for point in found["curve"]]
    floor = [(0, found["commonest"]), (max(1, *(cost for cost, _ in curve)), found["commonest"])]
    marks = {f"{size} alone": (found[size]["cost"], found[size]["accuracy"]) for size in ("small", "large")}
    chart = charts.lines(
        "Accuracy", "cost, where the large model alone is 1", {"cascade": curve, "the commonest action": floor}, marks
    )
    points = {"small alone": found["small"], "cascade, threshold 0.5": found["at_half"], "large alone": found["large"]}
    return {"chart": chart, "points": points, "n": found["n"], "verdict": formatting.cascade_verdict(found)}
