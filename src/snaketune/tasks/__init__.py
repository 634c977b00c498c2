"""A file or folder for each task. Its `BUILDERS`, `ENVIRONMENTS` and `METRICS` are found by name.

These modules are imported whenever a config is checked, so they import nothing heavy at the top.
"""

import inspect

from snaketune.config import Catalog
from snaketune.config.datasets import Dataset
from snaketune.data.builders import Builder
from snaketune.rollouts.environments import built_in_environments
from snaketune.scoring.metric import built_in_metrics
from snaketune.system import plugins


def builders() -> dict[str, Builder]:
    return plugins.declared("BUILDERS")


def group_column(dataset: Dataset) -> str | None:
    """Return the column whose rows of one value stay on one side, and are one unit in intervals."""
    builder = builders().get(dataset.builder or "")
    return dataset.split.group_by or (builder.group_by if builder else None)


def catalog() -> Catalog:
    """List all that is built in, with its options, for a config to be checked against."""
    metrics, environments = built_in_metrics(), built_in_environments()
    return Catalog(
        builders={name: builder.options for name, builder in builders().items()},
        metrics={name: metric.options for name, metric in metrics.items()},
        environments={name: list(inspect.signature(make).parameters) for name, make in environments.items()},
        rewards=[name for name, metric in metrics.items() if metric.needs == "reply" and not metric.aggregate],
        faults=[name for name, metric in metrics.items() if metric.lower_is_better],
        of_sets=[name for name, metric in metrics.items() if metric.aggregate],
        of_probabilities=[name for name, metric in metrics.items() if metric.needs_probability],
    )
