"""A release of the config, with the model that it takes."""

from dataclasses import dataclass

from snaketune.build.graph import Stage
from snaketune.config.datasets import Dataset
from snaketune.config.releases import Release
from snaketune.models.resolved import ResolvedModel


@dataclass(frozen=True)
class ResolvedRelease:
    name: str
    spec: Release
    model: ResolvedModel
    datasets: dict[str, Dataset]
    """Those that the model and its ancestors trained on."""
    evaluated: list[Stage]
    """The model's evals."""
