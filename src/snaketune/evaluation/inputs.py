"""What one evaluation is given."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from snaketune.config.datasets import Dataset
from snaketune.config.evals import Eval
from snaketune.data.records import Row
from snaketune.data.rows import VALIDATION
from snaketune.data.splits.drawn_validation import Draw
from snaketune.evaluation.slices import Slice
from snaketune.models.resolved import ResolvedModel


@dataclass(frozen=True)
class Choosing:
    """How `best` scores a model where the eval's dataset has no validation rows."""

    draw: Draw
    dataset: Dataset
    """The one that is drawn from, which may be another than the eval's."""
    metrics: list[str]
    """Those that choose. The eval's others need not apply to the drawn rows."""


@dataclass(frozen=True)
class Evaluation:
    """All that one run of an eval is given: one model, its rows, and what it is compared with."""

    name: str
    spec: Eval
    seed: int
    model: ResolvedModel
    judges: dict[str, ResolvedModel]
    """The reward models among its metrics."""
    dataset: Dataset | None
    """None for benchmarks."""
    rows: Path
    baseline: Path | None
    """The scores of the model's start. None if that start is what is being scored."""
    chooses: bool = False
    """A release takes its best model, so validation rows are scored too."""
    labels: list[Path] = field(default_factory=list)
    """The datasets whose training labels the model chooses among, beside those of its rows."""
    choosing: Choosing | None = None
    alone: bool = False
    """The model is scored with no baseline and no trivial replies, as for a choice."""
    client: Callable[[ResolvedModel, bool, list[str]], Any] | None = None
    """Makes what stands in for the model's own weights, such as its GGUF file."""
    as_sent: Callable[[Row], Row] = dict
    """Changes a row on its way to a local model. Metrics and predictions.jsonl get the row as it is."""
    gated_slices: list[Slice] = field(default_factory=list)
    """Those that gates name. They change no score, and are here so that a wrong one shows before training."""
    is_for_choice: bool = False
    """These rows only choose among models, so they need no classical score."""

    def for_choice(self, **settings: Any) -> "Evaluation":
        """Return the same on validation rows and without slices, with these further settings of the eval."""
        spec = self.spec.model_copy(update={"split": VALIDATION, "by": [], **settings})
        return replace(self, spec=spec, gated_slices=[], is_for_choice=True)

    @property
    def is_of_start(self) -> bool:
        return self.baseline is None and not self.alone
