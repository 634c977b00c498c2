"""The geometry of the report's drawings. The template turns it into SVG."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from snaketune.stages.graph import Stage

WIDTH, HEIGHT = 400, 150
POINTS = 300
NODE_WIDTH, NODE_HEIGHT, COLUMN, ROW, LETTERS = 150, 34, 190, 44, 22

Points = Sequence[tuple[float, float]]


def by_step(values: Sequence[float | None]) -> Points:
    """A long run is drawn as means of neighbouring steps."""
    known = [(step, value) for step, value in enumerate(values, 1) if value is not None]
    stride = max(1, -(-len(known) // POINTS))
    parts = (known[at : at + stride] for at in range(0, len(known), stride))
    return [(part[-1][0], sum(value for _, value in part) / len(part)) for part in parts]


def lines(
    title: str, x_name: str, series: dict[str, Points], marks: dict[str, tuple[float, float]] | None = None
) -> dict[str, Any]:
    every = [*(point for points in series.values() for point in points), *(marks or {}).values()]
    xs, ys = (_ticks([point[axis] for point in every]) for axis in (0, 1))
    xs = [tick for tick in xs if x_name != "step" or float(tick).is_integer()]

    def x_of(x: float) -> float:
        return round(WIDTH * (x - xs[0]) / ((xs[-1] - xs[0]) or 1), 1)

    def y_of(y: float) -> float:
        return round(HEIGHT * (1 - (y - ys[0]) / (ys[-1] - ys[0])), 1)

    return {
        "title": title,
        "x_name": x_name,
        "width": WIDTH,
        "height": HEIGHT,
        "xs": [(x_of(x), f"{x:g}") for x in xs],
        "ys": [(y_of(y), f"{y:g}") for y in ys],
        "series": [(name, [(x_of(x), y_of(y)) for x, y in points]) for name, points in series.items() if points],
        "marks": [(name, x_of(x), y_of(y)) for name, (x, y) in (marks or {}).items()],
    }


def _ticks(values: Sequence[float]) -> list[float]:
    """Round numbers from 0, or below, to past the largest value."""
    low, high = min([0, *values]), max([0, *values])
    high = high if high > low else low + 1
    power = 10 ** math.floor(math.log10((high - low) / 5))
    step = next(power * each for each in (1, 2, 5, 10) if (high - low) / (power * each) <= 5)
    return [round(n * step, 12) for n in range(math.floor(low / step), math.ceil(high / step - 1e-9) + 1)]


def graph(stages: Iterable[Stage]) -> dict[str, Any]:
    """Left to right. Downloads, tokens and baselines are left out, as is an arrow that a longer way implies."""
    needs: dict[str, set[str]] = {}
    before: dict[str, set[str]] = {}
    shown: dict[str, tuple[Stage, int, int]] = {}
    filled: Counter[int] = Counter()
    edges = []
    for stage in stages:
        needs[stage.id] = {each for need in stage.needs for each in ({need} if need in shown else needs[need])}
        if not stage.does.drawn:
            continue
        implied = set().union(*(before[need] for need in needs[stage.id]))
        before[stage.id] = implied | needs[stage.id]
        column = max((shown[need][1] + 1 for need in needs[stage.id]), default=0)
        shown[stage.id] = stage, column, filled[column]
        filled[column] += 1
        edges += [(need, stage.id) for need in sorted(needs[stage.id] - implied)]
    at = {name: (column * COLUMN, row * ROW) for name, (_, column, row) in shown.items()}
    return {
        "width": max(filled, default=0) * COLUMN + NODE_WIDTH,
        "height": max(filled.values(), default=0) * ROW,
        "box": (NODE_WIDTH, NODE_HEIGHT),
        "nodes": [(stage, _short(stage.name), *at[name]) for name, (stage, _, _) in shown.items()],
        "edges": [
            (at[a][0] + NODE_WIDTH, at[a][1] + NODE_HEIGHT / 2, at[b][0], at[b][1] + NODE_HEIGHT / 2) for a, b in edges
        ],
    }


def _short(name: str) -> str:
    return name if len(name) <= LETTERS else f"{name[:8]}\N{HORIZONTAL ELLIPSIS}{name[9 - LETTERS :]}"
