"""Finished evaluations as rows of a table, for the terminal, the card and the report. It imports no torch."""

from collections.abc import Iterable

from snaketune.stages.files import read_json
from snaketune.stages.graph import Stage

HEADINGS = ["Eval", "Model", "Metric", "Before", "After", "95% interval", "Rows"]


def score_rows(evaluations: Iterable[Stage]) -> list[list[str]]:
    return [
        [
            stage.evaluation,
            stage.model,
            metric,
            f"{entry['baseline']:.3f}",
            f"{entry['value']:.3f}",
            "too few rows" if entry["low"] is None else f"{entry['low']:.3f} to {entry['high']:.3f}",
            f"{entry['n']:,}",
        ]
        for stage in evaluations
        for metric, entry in read_json(stage.result / "metrics.json").items()
    ]


def warnings(evaluations: Iterable[Stage]) -> list[str]:
    return [f"{s.id}: {warning}" for s in evaluations for warning in read_json(s.result / "summary.json")["warnings"]]
