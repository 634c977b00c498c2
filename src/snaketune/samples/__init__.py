"""Templated datasets for the demo and the small recipes. They show the pipeline, not a model's skill."""

import importlib
from types import ModuleType

BY_RECIPE = {
    "demo": ["shop"],
    "text-to-sql-small": ["shop", "saved_shop"],
    "sql-agent-small": ["shop"],
    "speculative-actions-small": ["agent"],
    "top-up-small": ["tickets"],
    "oasst-qlora-small": ["rankings"],
    "classify-small": ["inbox"],
    "extract-small": ["orders"],
    "visual-qa-small": ["shapes"],
}


def for_recipe(recipe: str) -> list[ModuleType]:
    """Return the modules that make a recipe's data. Each has a `FOLDER`, and a `write` that fills it."""
    return [importlib.import_module(f"{__name__}.{name}") for name in BY_RECIPE.get(recipe, [])]
