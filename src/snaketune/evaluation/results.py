"""Finished evaluations as rows of a table, for the terminal, the card and the report. It imports no torch."""

from collections.abc import Iterable
from typing import Any

from snaketune.build.graph import Stage
from snaketune.scoring import unscored
from snaketune.system.files import read_json

HEADINGS = ["Eval", "Model", "Metric", "Trivial", "Before", "After", "95% interval", "Change", "Rows"]


def score_rows(evaluations: Iterable[Stage]) -> list[list[str]]:
    rows = []
    for stage in evaluations:
        summary = read_json(stage.result / "summary.json")
        for metric, entry in read_json(stage.result / "metrics.json").items():
            before = shown(entry["baseline"]) if summary["trained"] else ""
            change = in_words(summary["changes"].get(metric), metric in summary["lower_is_better"])
            figures = [trivial(metric, entry, summary), before, shown(entry["value"]), interval(entry), change]
            rows.append([stage.evaluation, stage.model, metric, *figures, counted(entry)])
    return rows


def trivial(metric: str, entry: dict[str, Any], summary: dict[str, Any]) -> str:
    """Format 1's first results have it for labels alone, in the summary."""
    older = summary.get("commonest", {}).get("accuracy") if metric == "label_accuracy" else None
    return "" if (value := entry.get("trivial", older)) is None else shown(value)


def counted(entry: dict[str, Any]) -> str:
    """Says how many rows were scored, how many of their replies were cut off, and how many more have no score."""
    lacking = sum(entry.get(cause, 0) for cause in unscored.CURES if cause not in unscored.LIMITS)
    others = {"cut off": entry.get("cut_off"), "unscored": lacking}
    return f"{entry['n']:,}" + "".join(f", {number:,} {words}" for words, number in others.items() if number)


def shown(figure: float | None) -> str:
    return "NaN" if figure is None else f"{figure:.3f}"


def interval(entry: dict[str, Any]) -> str:
    return "none" if entry["low"] is None else f"{entry['low']:.3f} to {entry['high']:.3f}"


def in_words(change: dict[str, Any] | None, lower_is_better: bool) -> str:
    if change is None:
        return ""
    verdict = "noise" if change["noise"] else "better" if (change["value"] < 0) == lower_is_better else "worse"
    return f"{change['value']:+.3f} {verdict}"


def warnings(evaluations: Iterable[Stage]) -> list[str]:
    return [f"{s.id}: {warning}" for s in evaluations for warning in read_json(s.result / "summary.json")["warnings"]]


def judge_lines(evaluations: Iterable[Stage]) -> list[str]:
    lines = []
    for stage in evaluations:
        for name, found in read_json(stage.result / "summary.json").get("judges", {}).items():
            known = "The rows have no labels to check it by"
            if found:
                share = f"{shown(found['value'])} of the time ({interval(found)}; {found['n']:,} rows)"
                known = f"It agrees with the rows' labels {share}"
            lines.append(f"{stage.evaluation}: the scores of the judge {name} are model-labelled. {known}.")
    return list(dict.fromkeys(lines))


def cascade_lines(stage: Stage) -> list[str]:
    found = read_json(stage.result / "cascade.json")
    points = {"small alone": found["small"], "threshold 0.5": found["at_half"], "large alone": found["large"]}
    listed = "; ".join(f"{name} {each['accuracy']:.3f} at {each['cost']:.2f}" for name, each in points.items())
    line = f"Cascade {stage.name}, accuracy at cost: {listed}; the commonest action {found['commonest']:.3f}"
    return [line, *filter(None, [cascade_verdict(found)]), ""]


def cascade_verdict(found: dict[str, Any]) -> str:
    """Format 1's first results lack the comparison."""
    if not (gain := found.get("over_mix")):
        return ""
    if found["at_half"]["cost"] >= 1:
        verdict = "the cascade costs as much as the large model alone, or more"
    else:
        change = f"{in_words(gain, False)}, with an interval of {interval(gain)}"
        verdict = f"the cascade's lead over a random mix of the two models at the same cost: {change}"
    return f"The verifier reads {found['verified']:.0%} of the proposals. At threshold 0.5, {verdict}."
