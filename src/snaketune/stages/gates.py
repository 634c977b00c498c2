"""A release's gates, and its choice among models. They read finished evaluations only, so planning can judge them."""

import json
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from snaketune import compat
from snaketune.config.releases import Best, Gate, Release
from snaketune.config.spelling import spell
from snaketune.stages.files import RESULTS, read_json

ROUNDING = 1e-9
"""So that 0.8 - 0.75 is no more than 0.05."""
LOST = ("too_long", "skipped", "timed_out")
"""Why a row that a metric is about may have no score."""


class Check(NamedTuple):
    metric: str
    """`EVAL: METRIC`."""
    value: str
    threshold: str
    passed: bool

    def __str__(self) -> str:
        return f"{self.metric} is {self.value}, and must be {self.threshold}"


@compat.or_by_name
def chosen(release: Release) -> str:
    return _choice(release)[0]


@compat.or_by_name
def checks(release: Release) -> list[Check]:
    model, undecided = _choice(release)
    found = [check for gate in release.require for check in (*_checks(gate, model), *_enough_rows(gate, model))]
    return found + undecided


@compat.or_by_name
def failed(release: Release) -> tuple[str, ...]:
    return tuple(str(check) for check in checks(release) if not check.passed)


def _checks(gate: Gate, model: str) -> list[Check]:
    value, before = _figure(gate, model, "value"), _figure(gate, model, "baseline")
    # Each bound, the side of it that passes, and where it comes from.
    bounds: list[tuple[float | None, int, str]] = [
        (bound, side, "") for bound, side in ((gate.min, 1), (gate.max, -1)) if bound is not None
    ]
    if gate.max_regression is not None:
        side = _direction(gate, model)
        origin = f" (its start has {_shown(before)}; max_regression {spell(gate.max_regression)})"
        bounds.append((None if before is None else before - side * gate.max_regression, side, origin))
    return [
        Check(
            f"{gate.eval}: {gate.metric}",
            _shown(value),
            f"at {'least' if side > 0 else 'most'} {_shown(bound)}{origin}",
            value is not None and bound is not None and side * (value - bound) >= -ROUNDING,
        )
        for bound, side, origin in bounds
    ]


def _enough_rows(gate: Gate, model: str) -> list[Check]:
    scored, lost = _figure(gate, model, "n") or 0, sum(_figure(gate, model, cause) or 0 for cause in LOST)
    value = f"from {scored:,} of {scored + lost:,} rows"
    return [Check(f"{gate.eval}: {gate.metric}", value, "from at least half", False)] if lost > scored else []


def _choice(release: Release) -> tuple[str, list[Check]]:
    """The model to release, with a failed check if `best` has nothing to choose by."""
    first = release.model[0]
    if (best := release.best) is None:
        return first, []
    if values := _comparable(best, release.model):
        return max(values, key=lambda model: values[model] * _direction(best, model)), []
    value = "missing" if _figure(best, first, "value") is None else "over other rows or tokens for each model"
    return first, [Check(f"{best.eval}: {best.metric}", value, "comparable, to choose by", False)]


def _comparable(best: Best, models: list[str]) -> dict[str, float]:
    """The values to choose by. If the models scored different rows, they are means over those that all scored."""
    values = {model: value for model in models if (value := _figure(best, model, "value")) is not None}
    if len({(_figure(best, model, "n"), _figure(best, model, "tokens")) for model in values}) < 2:
        return values
    rows = zip(*(_scores(best, model) for model in values), strict=True)
    shared = [row for row in rows if all(weight == row[0][1] > 0 for _, weight in row)]
    total = sum(row[0][1] for row in shared)
    return {model: sum(math.prod(row[n]) for row in shared) / total for n, model in enumerate(values) if shared}


def _scores(best: Best, model: str) -> Iterator[tuple[float, int]]:
    """Each row's score and weight, which is 0 if it has none."""
    with (RESULTS / "evals" / best.eval / model / "predictions.jsonl").open("rb") as file:
        for entry in map(json.loads, file):
            score = entry["scores"].get(best.metric, "")
            yield (0, 0) if isinstance(score, str) else (score, entry["tokens"] if best.metric == "loss" else 1)


def _figure(reader: Gate | Best, model: str, part: str) -> float | None:
    """None if it is missing or not a finite number."""
    figure: Any = read_json(RESULTS / "evals" / reader.eval / model / "metrics.json").get(reader.metric, {}).get(part)
    return figure if isinstance(figure, int | float) and math.isfinite(figure) else None


def _direction(reader: Gate | Best, model: str) -> int:
    summary = read_json(RESULTS / "evals" / reader.eval / model / "summary.json")
    return -1 if reader.metric in summary["lower_is_better"] else 1


def _shown(figure: float | None) -> str:
    return "missing" if figure is None else f"{figure:.5g}"
