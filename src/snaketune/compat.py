"""The two doors through which calls written against a release reach `released.py`."""

from collections.abc import Callable
from functools import partial, wraps
from importlib import import_module
from typing import Any, ParamSpec, TypeVar

from snaketune.config import Config

P = ParamSpec("P")
T = TypeVar("T")


def or_by_name(function: Callable[P, T]) -> Callable[P, T]:
    """In place of its own settings, the function also takes the whole config and a name in it."""

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> T:
        if "config" in keywords or any(isinstance(each, Config) for each in arguments[:2]):
            return import_module("snaketune.released").call(function, arguments, keywords)
        return function(*arguments, **keywords)

    return call


def keep_names(module: dict[str, Any]) -> None:
    """The module's names that have moved still lead to their functions."""
    module["__getattr__"] = partial(_moved, module["__name__"])


def _moved(module: str, name: str) -> Any:
    moved = {} if name.startswith("_") else import_module("snaketune.released").MOVED
    if (found := moved.get(f"{module.removeprefix('snaketune.')}.{name}")) is None:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return found
