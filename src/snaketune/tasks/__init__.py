"""A file or folder for each task. Its `BUILDERS` and `METRICS` are found by name, so adding one is adding a file.

These modules are imported whenever a config is checked, so they import nothing heavy at the top.
"""

import importlib
import pkgutil
from functools import cache
from typing import Any

from snaketune.config import Catalog
from snaketune.data.builders import Builder
from snaketune.tasks.metric import Metric


@cache
def _collect(kind: str) -> dict[str, Any]:
    modules = [importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)]
    return {name: item for module in modules for name, item in getattr(module, kind, {}).items()}


def builders() -> dict[str, Builder]:
    return _collect("BUILDERS")


def metrics() -> dict[str, Metric]:
    return _collect("METRICS")


def catalog() -> Catalog:
    return Catalog(
        builders={name: builder.options for name, builder in builders().items()},
        metrics={name: metric.options for name, metric in metrics().items()},
    )
