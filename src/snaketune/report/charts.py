"""Draws the report's line charts, and lays out its graph of stages."""

import io
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import cycle, product
from typing import Any

from snaketune.build.graph import Stage
from snaketune.config.spelling import spell

WIDTH, HEIGHT = 475, 210
COLORS = ("#2a7fb8", "#d08a00", "#2b8a3e", "#d9480f", "#9c6ade", "#12a4a4", "#d6569b", "#8c7355")
DASHES = {"-": "\u2501", "--": "\u254d\u254d", ":": "\u2509", "-.": "\u2501\u00b7"}
"""Once the colours are used up, lines differ by these. Each has its sign for the legend."""
STYLE = {
    "svg.fonttype": "none",  # text stays text, and takes the page's colour
    "svg.hashsalt": "snaketune",  # else the ids are random
    "text.parse_math": False,
    "font.size": 12,
    "savefig.transparent": True,
    "axes.autolimit_mode": "round_numbers",
    "axes.grid": True,
    "axes.grid.axis": "y",
    "axes.linewidth": 0,
    "grid.color": "#88888844",
    "lines.linewidth": 2,
    "lines.markersize": 4,
    "axes.xmargin": 0,
    "axes.ymargin": 0,
    "xtick.bottom": False,
    "ytick.left": False,
}
POINTS = 300
NODE_WIDTH, NODE_HEIGHT, COLUMN, ROW, LETTERS = 150, 34, 190, 44, 22

Points = Sequence[tuple[float, float]]


def by_step(values: Sequence[float | None]) -> Points:
    """Return a curve's points. A long run is drawn as means of neighbouring steps."""
    known = [(step, value) for step, value in enumerate(values, 1) if value is not None]
    stride = max(1, -(-len(known) // POINTS))
    parts = (known[at : at + stride] for at in range(0, len(known), stride))
    return [(part[-1][0], sum(value for _, value in part) / len(part)) for part in parts]


def lines(
    title: str,
    x_name: str,
    series: dict[str, Points],
    marks: dict[str, tuple[float, float]] | None = None,
    from_zero: bool = True,
    log_x: Sequence[float] = (),
) -> dict[str, Any]:
    """Draw a line chart as SVG.

    The title and the series' names, which may be the user's, stay out of the SVG: the template writes them.
    `log_x` gives the ticks of a logarithmic x axis.
    """
    from matplotlib import style
    from matplotlib.figure import Figure

    drawn, svg = {name: points for name, points in series.items() if points}, io.StringIO()
    looks = dict(zip(drawn, cycle(product(DASHES, range(len(COLORS))))))
    with style.context(["default", STYLE]):
        figure = Figure(figsize=(WIDTH / 72, HEIGHT / 72))
        axes = figure.add_axes((0.12, 0.19, 0.76, 0.71), xlabel=x_name)
        for points, (dash, color) in zip(drawn.values(), looks.values(), strict=True):
            marker = "o" if len(points) < 13 else ""
            axes.plot(*zip(*points, strict=True), linestyle=dash, color=COLORS[color], marker=marker, clip_on=False)
        for name, point in (marks or {}).items():
            axes.plot(*point, "o", color="grey", markersize=8, clip_on=False)
            axes.annotate(name, point, (0, 8), textcoords="offset points", ha="center", annotation_clip=False)
        axes.update_datalim([(0, 0)], updatex=not log_x, updatey=from_zero)
        axes.locator_params(nbins=5, steps=[1, 2, 5, 10])
        axes.locator_params("x", integer=x_name == "step")
        if log_x:
            axes.set(xscale="log", xlim=(log_x[0] / 1.2, log_x[-1] * 1.2))
            axes.set_xticks(log_x, list(map(spell, log_x)))
            axes.minorticks_off()
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    # Every chart would have the same names for its groups.
    body = re.sub(r'(?<=<g) id="[^"]*"', "", "<svg" + svg.getvalue().partition("<svg")[2])
    legend = {name: (color + 1, DASHES[dash]) for name, (dash, color) in looks.items()}
    return {"title": title, "x_name": x_name, "series": legend, "svg": body}


def graph(stages: Iterable[Stage]) -> dict[str, Any]:
    """Lay the stages out from left to right.

    Downloads, tokens and baselines are left out, as is an arrow that a longer way implies.
    """
    needs: dict[str, set[str]] = {}
    before: dict[str, set[str]] = {}
    shown: dict[str, tuple[Stage, int, int]] = {}
    filled: Counter[int] = Counter()
    edges = []
    for stage in stages:
        needs[stage.id] = {each for need in stage.needs for each in ({need} if need in shown else needs[need])}
        if not stage.kind.drawn:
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
