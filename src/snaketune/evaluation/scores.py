"""Turns predictions into metrics.json and predictions.jsonl."""

import json
import math
from collections import Counter
from pathlib import Path
from typing import Any

from snaketune.config.evals import Eval
from snaketune.data import splits
from snaketune.data.rows import before_last_reply
from snaketune.errors import BadRow, UserError
from snaketune.evaluation import intervals
from snaketune.evaluation.cases import Case
from snaketune.tasks import metrics
from snaketune.tasks.metric import Metric, Unscorable


def measure(name: str, spec: Eval, cases: list[Case], group_by: str | None, out: Path) -> dict[str, dict[str, Any]]:
    """A row that a metric cannot score is counted under its cause, beside `n`."""
    scores = {metric: [_score(metrics()[metric], case, spec.options) for case in cases] for metric in spec.metrics}
    groups = [splits.group_of(case.prediction.row, group_by) if group_by else n for n, case in enumerate(cases)]
    found = {}
    for metric, column in scores.items():
        kept = [index for index, score in enumerate(column) if not isinstance(score, str)]
        causes = Counter(score for score in column if isinstance(score, str))
        if not kept:
            listed = ", ".join(f"{cause} ({number:,})" for cause, number in causes.items())
            raise UserError(
                f"evals.{name}: {metric} can score no row: {listed}. Check its data and `train.max_length`."
            )
        values, units = [float(column[index]) for index in kept], [groups[index] for index in kept]
        if not all(map(math.isfinite, values)):
            raise UserError(f"evals.{name}: {metric} is not finite. Check the model's weights.")
        if metrics()[metric].is_share:
            interval = intervals.of_share(values, units)
        else:
            by_token = metrics()[metric].needs == "loss"
            weights = [cases[index].prediction.tokens if by_token else 1 for index in kept]
            interval = intervals.of_mean(values, weights, units)
        found[metric] = {**interval._asdict(), "n": len(kept), **causes}
    _write_predictions(cases, scores, {metrics()[metric].needs for metric in spec.metrics}, out)
    return found


def _score(metric: Metric, case: Case, options: dict[str, Any]) -> float | str:
    if case.left_out:
        return case.left_out
    if not (case.sequences if metric.needs == "loss" else case.prompt):
        return "no_reference" if metric.needs == "loss" else "no_prompt"
    try:
        return float(metric.score(case.prediction, **{key: options[key] for key in metric.options if key in options}))
    except Unscorable as cause:
        return str(cause)
    except BadRow as fault:
        raise UserError(f"{case.place}: {fault}") from None


def _write_predictions(cases: list[Case], scores: dict[str, list[float | str]], needs: set[Any], out: Path) -> None:
    shown = {"reply": ("reply", "stopped"), "label": ("label",), "loss": ("tokens",)}
    with (out / "predictions.jsonl").open("w", encoding="utf-8") as file:
        for index, case in enumerate(cases):
            made = case.prediction
            entry: dict[str, Any] = {
                "place": case.place,
                "prompt": before_last_reply(made.row),
                "reference": made.reference,
            }
            entry |= {field: getattr(made, field) for need in sorted(needs) for field in shown[need]}
            entry["scores"] = {metric: column[index] for metric, column in scores.items()}
            file.write(json.dumps(entry, ensure_ascii=False) + "\n")
