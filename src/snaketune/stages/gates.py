"""A release's gates, and its choice among models. They read finished evaluations only, so planning can judge them."""

import math
from typing import Any, NamedTuple

from snaketune.config import Config
from snaketune.config.releases import Best, Gate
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


def chosen(config: Config, name: str) -> str:
    release = config.releases[name]
    if (best := release.best) is None:
        return release.model[0]

    def merit(model: str) -> float:
        value = _figure(best, model, "value")
        return -math.inf if value is None else value * _direction(best, model)

    return max(release.model, key=merit)


def checks(config: Config, name: str) -> list[Check]:
    release, model = config.releases[name], chosen(config, name)
    found = [check for gate in release.require for check in (*_checks(gate, model), *_enough_rows(gate, model))]
    return found + (_choice(release.best, model, release.model) if release.best else [])


def failed(config: Config, name: str) -> tuple[str, ...]:
    return tuple(str(check) for check in checks(config, name) if not check.passed)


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


def _choice(best: Best, model: str, among: list[str]) -> list[Check]:
    metric = f"{best.eval}: {best.metric}"
    if _figure(best, model, "value") is None:
        return [Check(metric, "missing", "there to choose by", False)]
    part, unit = ("tokens", "tokens") if best.metric == "loss" else ("n", "rows")
    sizes = {_figure(best, each, part) or 0 for each in among if _figure(best, each, "value") is not None}
    value = f"over {min(sizes):,} {unit} for one model and {max(sizes):,} for another"
    return [Check(metric, value, f"over the same {unit} to choose by", False)] if len(sizes) > 1 else []


def _figure(reader: Gate | Best, model: str, part: str) -> float | None:
    """None if it is missing or not a finite number."""
    figure: Any = read_json(RESULTS / "evals" / reader.eval / model / "metrics.json").get(reader.metric, {}).get(part)
    return figure if isinstance(figure, int | float) and math.isfinite(figure) else None


def _direction(reader: Gate | Best, model: str) -> int:
    summary = read_json(RESULTS / "evals" / reader.eval / model / "summary.json")
    return -1 if reader.metric in summary["lower_is_better"] else 1


def _shown(figure: float | None) -> str:
    return "missing" if figure is None else f"{figure:.5g}"
