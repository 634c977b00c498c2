"""Reads one metric of a finished eval, row by row, for gates and choices. Planning uses it, so it imports no numpy."""

import json
import math
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from snaketune.evaluation.turns import needs_of
from snaketune.scoring import unscored
from snaketune.scoring.metric import NOT_APPLICABLE
from snaketune.scoring.unscored import Range
from snaketune.system.files import read_json

UNASKED = ("too_long", "skipped")
"""Causes that a model shares with its start, which reads the rows as it does."""


class Cell(NamedTuple):
    """One row's score, or why it has none."""

    score: float | str
    weight: int = 1
    """The loss is per token, and everything else per row."""
    unit: Hashable = None
    cut_off: bool = False
    leaked: bool = False
    """The model trained on the row's prompt."""
    start: float | str | None = None
    """The score of the model's start, where the eval has kept it."""

    @property
    def is_scored(self) -> bool:
        return not isinstance(self.score, str)


@dataclass(frozen=True)
class Column:
    metric: str
    cells: list[Cell]
    figures: dict[str, Any]
    """Its entry in metrics.json."""
    summary: dict[str, Any]
    whole: bool = False
    """A benchmark's figure that is no mean of rows. Its one cell stands for all of them."""

    @property
    def direction(self) -> int:
        return -1 if self.metric in self.summary["lower_is_better"] else 1

    @property
    def range(self) -> Range | None:
        scale = self.summary.get("scales", {}).get(self.metric)
        return Range(*scale) if scale else unscored.range_of(self.metric)

    @property
    def counted(self) -> list[Cell]:
        """The rows that the metric is about, less those that the model trained on."""
        return [cell for cell in self.cells if not cell.leaked and (cell.is_scored or unscored.is_missing(cell.score))]

    @property
    def missing(self) -> Counter[str]:
        return Counter(str(cell.score) for cell in self.counted if not cell.is_scored)

    @property
    def value(self) -> float | None:
        """The mean of the scored rows. None if there is none, or one was NaN."""
        if number(self.figures.get("value")) is None:
            return None
        return mean(self.counted) if any(cell.leaked for cell in self.cells) else self.figures["value"]

    def at_worst(self, direction: int) -> float | None:
        """The mean with each missing row at the worst value, if the metric has one."""
        if self.value is None or not self.missing or not (ends := self.range):
            return self.value
        return mean(cell if cell.is_scored else Cell(ends.worst(direction)) for cell in self.counted)

    def units(self, cells: Iterable[Cell]) -> int:
        return self.figures.get("n", 0) if self.whole else len({cell.unit for cell in cells if cell.is_scored})

    @property
    def start(self) -> "Column":
        """The same of the model's start. Where its rows' scores were not kept, each has their mean."""
        before = number(self.figures.get("baseline"))

        def of_start(cell: Cell) -> Cell:
            shared = cell.score if cell.score in UNASKED or before is None else before
            return cell._replace(score=shared if cell.start is None else cell.start, cut_off=False)

        return replace(self, cells=list(map(of_start, self.cells)), figures=self.figures | {"value": before})


def column(folder: Path, metric: str) -> Column:
    figures, summary = read_json(folder / "metrics.json").get(metric, {}), read_json(folder / "summary.json")
    file = (folder / "predictions.jsonl").resolve()
    state = file.stat()
    if cells := _cells(file, (state.st_ino, state.st_ctime_ns, state.st_size)).get(metric):
        return Column(metric, cells, figures, summary)
    value = number(figures.get("value"))
    return Column(metric, [] if value is None else [Cell(value)], figures, summary, whole=True)


@lru_cache(maxsize=64)
def _cells(file: Path, _state: tuple[int, ...]) -> dict[str, list[Cell]]:
    """Reads every metric's cells, once for each state of the file."""
    found: dict[str, list[Cell]] = {}
    absent, rows = Cell(NOT_APPLICABLE), 0
    with file.open("rb") as lines:
        for rows, entry in enumerate(map(json.loads, lines), 1):
            leaked, cut_off = entry.get("leaked", False), not entry.get("stopped", True)
            for metric, score in entry["scores"].items():
                cells, weight = found.setdefault(metric, []), entry["tokens"] if metric == "loss" else 1
                cells += [absent] * (rows - 1 - len(cells))
                # Only an endpoint's label is its reply. Any other is the likeliest, however the reply ended.
                is_cut = cut_off and not ("probability" in entry and needs_of(metric) == "label")
                cells.append(Cell(score, weight, entry["group"], is_cut, leaked, entry.get("start", {}).get(metric)))
    return {metric: cells + [absent] * (rows - len(cells)) for metric, cells in found.items()}


def mean(cells: Iterable[Cell]) -> float | None:
    """Of those that are scored."""
    scored = [cell for cell in cells if cell.is_scored]
    total = sum(cell.weight for cell in scored)
    return sum(float(cell.score) * cell.weight for cell in scored) / total if total else None


def number(figure: Any) -> float | None:
    """None unless it is a finite number."""
    return figure if isinstance(figure, int | float) and math.isfinite(figure) else None
