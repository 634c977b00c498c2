"""What one evaluation is given."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from snaketune.config.datasets import Dataset
from snaketune.config.evals import Eval
from snaketune.data.drawn import Draw
from snaketune.stages.lineage import Lineage


@dataclass(frozen=True)
class Evaluation:
    name: str
    spec: Eval
    seed: int
    model: Lineage
    judges: dict[str, Lineage]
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
    draw: Draw | None = None
    """Where the validation rows come from, if the dataset has none."""
    alone: bool = False
    """The model is scored with no baseline and no trivial replies, as for a choice."""
    door: Callable[[Lineage, bool, list[str]], Any] | None = None
    """Makes what stands in for the model's own weights, such as its GGUF file."""

    @property
    def is_of_start(self) -> bool:
        return self.baseline is None and not self.alone
