"""Finds the built-in metrics, environments and builders, which the modules of `tasks/` declare in tables."""

import importlib
import pkgutil
from functools import cache
from typing import Any

PACKAGE = "snaketune.tasks"


@cache
def declared(table: str) -> dict[str, Any]:
    """Merge the dicts of that name, such as `METRICS`, of all the package's modules."""
    found = pkgutil.iter_modules(importlib.import_module(PACKAGE).__path__)
    modules = [importlib.import_module(f"{PACKAGE}.{each.name}") for each in found]
    return {name: item for module in modules for name, item in getattr(module, table, {}).items()}
