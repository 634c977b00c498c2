"""A file or folder for each task. Its `BUILDERS`, `ENVIRONMENTS` and `METRICS` are found by name.

These modules are imported whenever a config is checked, so they import nothing heavy at the top.
"""

import importlib
import inspect
import pkgutil
from collections.abc import Callable
from functools import cache
from typing import Any

from snaketune.config import Catalog
from snaketune.config.datasets import Dataset
from snaketune.data.builders import Builder
from snaketune.scoring.metric import Metric


@cache
def _collect(kind: str) -> dict[str, Any]:
    modules = [importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]
    return {name: item for module in modules for name, item in getattr(module, kind, {}).items()}


def builders() -> dict[str, Builder]:
    return _collect("BUILDERS")


def environments() -> dict[str, Callable[..., Any]]:
    return _collect("ENVIRONMENTS")


def group_column(dataset: Dataset) -> str | None:
    """Rows with one value of it are on one side, and are one unit in intervals."""
    builder = builders().get(dataset.builder or "")
    return dataset.split.group_by or (builder.group_by if builder else None)


def metrics() -> dict[str, Metric]:
    return _collect("METRICS")


def catalog() -> Catalog:
    return Catalog(
        builders={name: builder.options for name, builder in builders().items()},
        metrics={name: metric.options for name, metric in metrics().items()},
        environments={name: list(inspect.signature(make).parameters) for name, make in environments().items()},
        rewards=[name for name, metric in metrics().items() if metric.needs == "reply"],
        faults=[name for name, metric in metrics().items() if metric.lower_is_better],
    )
