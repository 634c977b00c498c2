"""A release's gates, and its choice among models. They read finished evaluations only, so planning can judge them."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from snaketune import compat
from snaketune.config.releases import Best, Gate, Release
from snaketune.config.spelling import spell
from snaketune.stages.files import RESULTS, read_json

ROUNDING = 1e-9
"""So that 0.8 - 0.75 is no more than 0.05."""
LOST = ("too_long", "skipped", "timed_out", "rejected", "unreadable")
"""Why a row that a metric is about may have no score."""


class Check(NamedTuple):
    metric: str
    """`EVAL: METRIC`."""
    value: str
    threshold: str
    passed: bool

    def __str__(self) -> str:
        return f"{self.metric} is {self.value}, and must be {self.threshold}"


class Finding(NamedTuple):
    check: Check
    figures: dict[str, Any]
    """The same as numbers, for gates.json."""


@dataclass(frozen=True)
class Scores:
    """Where the scores of what is gated lie."""

    model: str

    def folder(self, evaluation: str) -> Path:
        return RESULTS / "evals" / evaluation / self.model

    def difference(self, gate: Gate) -> dict[str, Any] | None:
        """These less those of the gate's `against`."""
        found = read_json(RESULTS / "comparisons" / gate.eval / str(gate.against) / "differences.json")
        return found[self.model].get(gate.metric)


@compat.or_by_name
def chosen(release: Release) -> str:
    return _choice(release)[0]


@compat.or_by_name
def checks(release: Release) -> list[Check]:
    return [finding.check for finding in findings(release)]


@compat.or_by_name
def failed(release: Release) -> tuple[str, ...]:
    return tuple(str(check) for check in checks(release) if not check.passed)


def findings(release: Release) -> list[Finding]:
    model, undecided = _choice(release)
    return [finding for gate in release.require for finding in of_gate(gate, Scores(model))] + undecided


def of_gate(gate: Gate, scores: Scores) -> Iterator[Finding]:
    folder = scores.folder(gate.eval)
    value, before = (_figure(folder, gate.metric, part) for part in ("value", "baseline"))
    # Each bound, the side of it that passes, and where it comes from.
    bounds: list[tuple[float | None, int, str]] = [
        (bound, side, "") for bound, side in ((gate.min, 1), (gate.max, -1)) if bound is not None
    ]
    if gate.max_regression is not None and not gate.against:
        side = _direction(folder, gate.metric)
        origin = f" (its start has {_shown(before)}; max_regression {spell(gate.max_regression)})"
        bounds.append((None if before is None else before - side * gate.max_regression, side, origin))
    for bound, side, origin in bounds:
        passed = value is not None and bound is not None and side * (value - bound) >= -ROUNDING
        words = _shown(value), f"at {'least' if side > 0 else 'most'} {_shown(bound)}{origin}"
        yield _finding(gate, *words, passed, value=value, bound=bound, side="min" if side > 0 else "max")
    if gate.against:
        yield _paired(gate, value, scores.difference(gate), _direction(folder, gate.metric))
    scored, lost = _figure(folder, gate.metric, "n") or 0, sum(_figure(folder, gate.metric, each) or 0 for each in LOST)
    if lost > scored:
        words = f"from {scored:,} of {scored + lost:,} rows", "from at least half"
        yield _finding(gate, *words, False, value=scored, bound=(scored + lost) / 2, side="min", of="rows")


def _paired(gate: Gate, value: float | None, difference: dict[str, Any] | None, side: int) -> Finding:
    """It fails on evidence of a fall, so equal models do at most 2.5 times in 100. A gain must be clear."""
    allowed, theirs = (
        gate.max_regression or 0,
        _figure(Scores(str(gate.against)).folder(gate.eval), gate.metric, "value"),
    )
    must = f"not clearly worse than {gate.against}'s {_shown(theirs)} by more than {spell(allowed)}"
    if allowed < 0:
        must = f"clearly better than {gate.against}'s {_shown(theirs)}, by at least {spell(-allowed)}"
    figures = {"value": value, "bound": None if theirs is None else theirs - side * allowed}
    more = {"side": "min" if side > 0 else "max", "against": gate.against, "difference": difference}
    if difference is None or difference["low"] is None:
        return _finding(gate, f"{_shown(value)}, on too few shared rows to compare", must, False, **figures, **more)
    worst, best = sorted(side * difference[end] for end in ("low", "high"))
    passed = (best if allowed >= 0 else side * difference["value"]) + allowed >= -ROUNDING and (
        allowed >= 0 or worst > 0
    )
    gap = "a difference of {value:+.3g}, 95% interval {low:+.3g} to {high:+.3g}".format(**difference)
    return _finding(gate, f"{_shown(value)} ({gap})", must, passed, **figures, **more)


def _finding(reader: Gate | Best, shown: str, must: str, passed: bool, **figures: Any) -> Finding:
    check = Check(f"{reader.eval}: {reader.metric}", shown, must, passed)
    return Finding(check, {"eval": reader.eval, "metric": reader.metric, **figures, "passed": passed})


def cautions(release: Release) -> Iterator[str]:
    """Why gates that pass may prove little."""
    scores = Scores(chosen(release))
    if release.best and len(release.model) > 1 and not chosen_on_validation_rows(release):
        yield (
            f"the scores on {release.best.eval} are optimistic: the same rows chose {scores.model} among "
            f"{len(release.model)} models. Give that dataset a `split.validation`"
        )
    for gate in release.require:
        bounds = [each.figures for each in of_gate(gate, scores) if "of" not in each.figures]
        floor = read_json(scores.folder(gate.eval) / "summary.json").get("trivial", {}).get(gate.metric, {})
        for way, value in floor.get("all", {}).items():
            if all(_meets(value, each) for each in bounds):
                yield f"the gate on {gate.eval}: {gate.metric} is one that {way} would pass, with {value:.3f}"
                break
        if gate.against and bounds[-1]["passed"] and not _meets(bounds[-1]["value"], bounds[-1]):
            yield (
                f"the gate on {gate.eval}: {gate.metric} passes only because these rows are too few to show that the "
                f"fall against {gate.against} is real. Score more rows, or add a `min` or `max`"
            )


def _meets(value: float, figures: dict[str, Any]) -> bool:
    side = 1 if figures["side"] == "min" else -1
    return figures["bound"] is not None and side * (value - figures["bound"]) >= -ROUNDING


def chosen_on_validation_rows(release: Release) -> bool:
    if release.best is None:
        return False
    return read_json(_judged_in(release.best, release.model[0]) / "summary.json").get("split") == "validation"


def _judged_in(best: Best, model: str) -> Path:
    folder = Scores(model).folder(best.eval)
    return folder / "validation" if (folder / "validation").is_dir() else folder


def _choice(release: Release) -> tuple[str, list[Finding]]:
    """The model to release, with a failed check if `best` has nothing to choose by."""
    first = release.model[0]
    if (best := release.best) is None:
        return first, []
    folders = {model: _judged_in(best, model) for model in release.model}
    if values := _comparable(best.metric, folders):
        side = _direction(folders[first], best.metric)
        return max(values, key=lambda model: values[model] * side), []
    value = _figure(folders[first], best.metric, "value")
    words = "missing" if value is None else "over other rows or tokens for each model"
    return first, [_finding(best, words, "comparable, to choose by", False, value=value, bound=None, of="best")]


def _comparable(metric: str, folders: dict[str, Path]) -> dict[str, float]:
    """The values to choose by. If the models scored different rows, they are means over those that all scored."""
    values = {model: value for model, each in folders.items() if (value := _figure(each, metric, "value")) is not None}
    if len({tuple(_figure(folders[model], metric, part) for part in ("n", "tokens")) for model in values}) < 2:
        return values
    rows = zip(*(_scores(folders[model], metric) for model in values), strict=True)
    shared = [row for row in rows if all(weight == row[0][1] > 0 for _, weight in row)]
    total = sum(row[0][1] for row in shared)
    return {model: sum(math.prod(row[n]) for row in shared) / total for n, model in enumerate(values) if shared}


def _scores(folder: Path, metric: str) -> Iterator[tuple[float, int]]:
    """Each row's score and weight, which is 0 if it has none."""
    with (folder / "predictions.jsonl").open("rb") as file:
        for entry in map(json.loads, file):
            score = entry["scores"].get(metric, "")
            yield (0, 0) if isinstance(score, str) else (score, entry["tokens"] if metric == "loss" else 1)


def _figure(folder: Path, metric: str, part: str) -> float | None:
    """None if it is missing or not a finite number."""
    figure: Any = read_json(folder / "metrics.json").get(metric, {}).get(part)
    return figure if isinstance(figure, int | float) and math.isfinite(figure) else None


def _direction(folder: Path, metric: str) -> int:
    return -1 if metric in read_json(folder / "summary.json")["lower_is_better"] else 1


def _shown(figure: float | None) -> str:
    return "missing" if figure is None else f"{figure:.5g}"
