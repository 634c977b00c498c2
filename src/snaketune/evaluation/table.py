"""An eval's results as a table, and the join of several such tables by row.

Planning judges gates from it, so it imports neither numpy nor torch.
"""

import json
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from snaketune.data.records import Row
from snaketune.data.rows import read_rows
from snaketune.evaluation import shared_prompts
from snaketune.evaluation.slices import Slice
from snaketune.scoring import unscored
from snaketune.scoring.metric import NOT_APPLICABLE, NOT_FINITE, Score, aggregate_of, needs_of
from snaketune.scoring.set_metrics import Aggregate, add_up
from snaketune.scoring.unscored import Range
from snaketune.system.files import RESULTS, read_json

PREDICTIONS, METRICS, SUMMARY = "predictions.jsonl", "metrics.json", "summary.json"
SHARED_WITH_START = ("too_long", "skipped", *unscored.NO_MODEL_COULD)
"""Causes that hold for a model's start too, which reads the same rows as it does."""
CELL_FIELDS = (
    "place",
    "turn",
    "prompt_digest",
    "scores",
    "tokens",
    "group",
    "stopped",
    "probability",
    "leaked",
    "start",
    "reference",
    "slices",
)
"""What `row_ids` and `cells_of` read of a line. Prompts and replies, which are most of the file, are not among them."""

T = TypeVar("T")


class RowId(NamedTuple):
    """What makes a row the same in two results, wherever it stands in their files.

    A prompt may recur at other places, and a builder may make several rows at one place, so it takes both. A row's
    `group` is no part of it: that may be a number that counts the rows.
    """

    place: str
    turn: int = 0
    prompt_digest: int | None = None
    """A benchmark's rows have none."""
    copy: tuple[int, int] = (1, 1)
    """Which of how many rows that agree in all else. Where one result lacks some of those, none of them is paired."""


def row_ids(entries: Iterable[Row]) -> list[RowId]:
    """Identify each line of predictions.jsonl."""
    names = [(entry.get("place", ""), entry.get("turn", 0), entry.get("prompt_digest")) for entry in entries]
    copies, seen, found = Counter(names), Counter[Hashable](), []
    for name in names:
        seen[name] += 1
        found.append(RowId(*name, copy=(seen[name], copies[name])))
    return found


def by_id(entries: Iterable[Row]) -> dict[RowId, Row]:
    """Index the lines for `join`, in their order."""
    entries = list(entries)
    return dict(zip(row_ids(entries), entries, strict=True))


def join(*tables: Mapping[RowId, T], absent: T) -> list[tuple[T, ...]]:
    """Line up what each table has of each row, in the first one's order. `absent` stands in where one lacks the row."""
    return [tuple(table.get(row, absent) for table in tables) for row in dict.fromkeys(chain(*tables))]


class Cell(NamedTuple):
    """One row's score by one metric, or why it has none."""

    score: Any
    """A `Score`."""
    weight: int = 1
    """The loss is per token, and everything else per row."""
    group: Hashable = None
    cut_off: bool = False
    leaked: bool = False
    """The model trained on the row's prompt."""
    start: Score | None = None
    """The score of the model's start, where the eval has kept it."""
    reference: str | None = None
    """Kept for a metric of a whole set, whose worst and best counts follow from it."""
    slices: Mapping[str, str] = {}

    @property
    def is_scored(self) -> bool:
        return not isinstance(self.score, str)

    @property
    def counts(self) -> bool:
        """Whether a value rests on it. A row may add nothing to a metric of a whole set, as when the model abstains."""
        return self.is_scored and self.score != {}

    @property
    def is_missing(self) -> bool:
        """Whether it lacks a score that another model could have had."""
        return unscored.is_missing(self.score)


ABSENT = Cell("absent")
"""Of a row that only other results have. It is missing, as a row that could not be scored is."""
ABSENT_ROW: Row = {"scores": {}}


def is_scored(entry: Row, metric: str) -> bool:
    return not isinstance(entry["scores"].get(metric, NOT_APPLICABLE), str)


def cells_of(rows: Mapping[RowId, Row], metric: str) -> dict[RowId, Cell]:
    """Return a cell for each of the rows that the metric was given."""
    is_of_set = aggregate_of(metric, ()) is not None

    def cell(entry: Row) -> Cell:
        # Only an endpoint's label is its reply. Any other is the likeliest, however the reply ended.
        cut_off = not entry.get("stopped", True) and not ("probability" in entry and needs_of(metric) == "label")
        weight, start = entry["tokens"] if metric == "loss" else 1, entry.get("start", {}).get(metric)
        rest = entry.get("leaked", False), start, entry.get("reference") if is_of_set else None, entry.get("slices", {})
        return Cell(entry["scores"][metric], weight, entry["group"], cut_off, *rest)

    return {row: cell(entry) for row, entry in rows.items() if metric in entry["scores"]}


def mean(cells: Iterable[Cell]) -> float | None:
    """Return the weighted mean of the cells that are scored."""
    scored = [cell for cell in cells if cell.is_scored]
    total = sum(cell.weight for cell in scored)
    return sum(float(cell.score) * cell.weight for cell in scored) / total if total else None


@dataclass(frozen=True)
class Column:
    """One metric of one result, row by row."""

    metric: str
    cells: Mapping[RowId, Cell]
    reported: float | None
    """Its value over all rows, as metrics.json has it. None if there is none, or a score was NaN."""
    direction: int = 1
    """1 where higher is better, and -1 where lower is."""
    range: Range | None = None
    rows_behind: int | None = None
    """Set for a figure that is no mean of rows, such as a benchmark's perplexity. One cell stands for all of them."""

    @classmethod
    def from_rows(cls, rows: Mapping[RowId, Row], metric: str) -> "Column":
        """Make the column of rows that are not stored yet."""
        return cls.from_cells(cells_of(rows, metric), metric)

    @classmethod
    def from_cells(cls, cells: Mapping[RowId, Cell], metric: str) -> "Column":
        column, is_finite = cls(metric, cells, None), all(cell.score != NOT_FINITE for cell in cells.values())
        return replace(column, reported=column.over(cells.values())) if is_finite else column

    @cached_property
    def aggregate(self) -> Aggregate | None:
        """Set for a metric of a whole set."""
        return aggregate_of(self.metric, (cell.score for cell in self.cells.values()))

    def over(self, cells: Iterable[Cell]) -> float | None:
        """Return the metric's value over those of these cells that are scored."""
        if not self.aggregate:
            return mean(cells)
        scores = [cell.score for cell in cells if cell.is_scored]
        # What is stored is not computed again, so planning loads a user's file only for a gate that leaves out rows.
        if self.reported is not None and scores == self._scores:
            return self.reported
        return self.aggregate.value(add_up(scores)) if scores else None

    @cached_property
    def _scores(self) -> list[Score]:
        return [cell.score for cell in self.cells.values() if cell.is_scored]

    def at_end(self, row: Iterable[Cell], end: float) -> Cell:
        """Return a cell that stands at one end of the range. `row` has what any results hold of that row."""
        reference = next((cell.reference for cell in row if cell.reference is not None), None)
        return Cell(unscored.at_end(self.metric, reference, end))

    @property
    def leaked(self) -> int:
        return sum(cell.leaked for cell in self.cells.values())

    @property
    def counted(self) -> list[Cell]:
        """The rows that the metric is about, less those that the model trained on."""
        return [cell for cell in self.cells.values() if not cell.leaked and (cell.is_scored or cell.is_missing)]

    @property
    def missing(self) -> Counter[str]:
        return Counter(str(cell.score) for cell in self.counted if cell.is_missing)

    @property
    def value(self) -> float | None:
        """The value that a gate reads: over the scored rows that the model did not train on."""
        return self.over(self.counted) if self.leaked and self.reported is not None else self.reported

    def at_worst(self, direction: int) -> float | None:
        """Return `value` with each missing row at the worst score, if the metric has one."""
        if self.value is None or not self.missing or not self.range:
            return self.value
        worst = self.range.worst(direction)
        return self.over(cell if cell.is_scored else self.at_end([cell], worst) for cell in self.counted)

    def units(self, cells: Iterable[Cell]) -> int:
        """Count the independent units among these of its cells: the groups with a cell that `counts`."""
        if self.rows_behind is not None:
            return self.rows_behind
        return len({cell.group for cell in cells if cell.counts})


@dataclass(frozen=True)
class ResultTable:
    """The folder of a finished eval, as any release of snaketune wrote it. Each file is read when it is needed."""

    folder: Path
    where: Slice | None = None
    """If set, its figures and columns are those of one slice."""

    @classmethod
    def for_model(cls, evaluation: str, model: str) -> "ResultTable":
        return cls(RESULTS / "evals" / evaluation / model)

    @cached_property
    def metrics(self) -> dict[str, dict[str, Any]]:
        """Each metric's value, interval and counts."""
        if not self.where:
            return read_json(self.folder / METRICS)
        (column, value), whole = self.where, read_json(self.folder / METRICS)
        return {metric: figures.get("by", {}).get(column, {}).get(value, {}) for metric, figures in whole.items()}

    @cached_property
    def summary(self) -> dict[str, Any]:
        whole = read_json(self.folder / SUMMARY)
        return whole | whole["by"][self.where[0]][self.where[1]] if self.where else whole

    @property
    def slices(self) -> list[Slice]:
        return [(column, value) for column, values in self.summary.get("by", {}).items() for value in values]

    def sliced(self, where: Slice | None) -> "ResultTable":
        return replace(self, where=where) if where else self

    @property
    def split(self) -> str:
        return self.summary.get("split", "test")

    def lower_is_better(self, metric: str) -> bool:
        return metric in self.summary["lower_is_better"]

    def change(self, metric: str) -> dict[str, Any] | None:
        """Return the paired change from the model's start. None for a model that was not trained here."""
        return self.summary.get("changes", {}).get(metric)

    def trivial(self, metric: str) -> dict[str, Any]:
        """Return what `trivial.best` found for the metric. Empty if no trivial reply was scored."""
        return self.summary.get("trivial", {}).get(metric, {})

    def trivial_value(self, metric: str) -> float | None:
        """Return the best trivial reply's score. The first release stored it for labels alone, in the summary."""
        older = self.summary.get("commonest", {}).get("accuracy") if metric == "label_accuracy" else None
        return self.metrics[metric].get("trivial", older)

    def rows(self) -> dict[RowId, Row]:
        """Read the lines of predictions.jsonl, each with its whole prompt."""
        return by_id(shared_prompts.whole(read_rows(self.folder / PREDICTIONS)))

    def column(self, metric: str) -> Column:
        file, figures = (self.folder / PREDICTIONS).resolve(), self.metrics.get(metric, {})
        state, scale = file.stat(), self.summary.get("scales", {}).get(metric)
        cells = _stored_cells(file, (state.st_ino, state.st_ctime_ns, state.st_size)).get(metric, {})
        if self.where:
            name, value = self.where
            cells = {row: cell for row, cell in cells.items() if cell.slices.get(name) == value}
        column = Column(
            metric,
            cells,
            _finite(figures.get("value")),
            direction=-1 if self.lower_is_better(metric) else 1,
            range=Range(*scale) if scale else unscored.range_of(metric),
        )
        if column.cells or column.reported is None:
            return column
        return replace(column, cells={RowId(""): Cell(column.reported)}, rows_behind=figures.get("n", 0))

    def start_column(self, metric: str) -> Column:
        """Return the column of the model's start. Where its rows' scores were not kept, each has their mean."""
        own, before = self.column(metric), _finite(self.metrics.get(metric, {}).get("baseline"))

        def of_start(cell: Cell) -> Cell:
            assumed = cell.score if cell.score in SHARED_WITH_START or before is None else before
            return cell._replace(score=assumed if cell.start is None else cell.start, cut_off=False)

        return replace(own, cells={row: of_start(cell) for row, cell in own.cells.items()}, reported=before)


def write_rows(entries: Iterable[Row], folder: Path) -> None:
    """Write predictions.jsonl."""
    with (folder / PREDICTIONS).open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(entry, ensure_ascii=False) + "\n" for entry in shared_prompts.shortened(entries))


@lru_cache(maxsize=64)
def _stored_cells(file: Path, _state: tuple[int, ...]) -> dict[str, dict[RowId, Cell]]:
    """Read every metric's cells, once for each state of the file."""
    rows = by_id({field: entry[field] for field in CELL_FIELDS if field in entry} for entry in read_rows(file))
    return {metric: cells_of(rows, metric) for metric in {name for entry in rows.values() for name in entry["scores"]}}


def _finite(figure: Any) -> float | None:
    return figure if isinstance(figure, int | float) and math.isfinite(figure) else None
