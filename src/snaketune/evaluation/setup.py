"""What one evaluation is given."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snaketune.config.datasets import Dataset
from snaketune.config.evals import Eval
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
    """A release takes its best model, so the validation rows are scored too, if there are any."""
    door: Callable[[Lineage, bool, list[str]], Any] | None = None
    """Makes what stands in for the model's own weights, such as its GGUF file."""
