"""Loads tools that are plain Python functions, and makes their schemas."""

import inspect
import typing
from collections.abc import Callable, Iterable
from typing import Any

from snaketune.errors import UserError, first_line
from snaketune.system.user_code import load_function, user_function
from snaketune.upstream import chat_templates

Function = Callable[..., Any]

EPISODE = "episode"
"""A parameter of this name gets the rollout's episode, and the model does not see it."""


def load(names: Iterable[str]) -> list[Function]:
    """Load functions that are named as `my_code.py:function`. Those of one file share its module."""
    first: dict[Any, Any] = {}
    found = []
    for file, name in filter(None, map(user_function, names)):
        known = getattr(first.get(file), "__globals__", {}).get(name)
        found.append(known if callable(known) else load_function(file, name))
        first.setdefault(file, inspect.unwrap(found[-1]))
    return found


def schemas(functions: Iterable[Function]) -> list[dict[str, Any]]:
    """Return the functions' schemas, and refuse two of one name."""
    found = list(map(schema, functions))
    names = [each["function"]["name"] for each in found]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise UserError(f"two tools are called '{twice}'. Rename one.")
    return found


def schema(function: Function) -> dict[str, Any]:
    """Make a function's schema as transformers and TRL do. They insist on descriptions; here a name will do."""
    from transformers.utils import get_json_schema

    name, signature = getattr(function, "__name__", ""), inspect.signature(function)
    if not name.isidentifier():
        raise UserError(f"the tool {function!r:.60} has no name. Write it with `def`.")
    shown = {
        key: each
        for key, each in signature.parameters.items()
        if key != EPISODE and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    }
    about, described, returned = chat_templates.parse_docstring(inspect.getdoc(function) or "")
    lines = [about or name, "", "Args:", *(f"    {key}: {described.get(key) or key}" for key in shown)]

    def stand_in() -> None: ...

    stand_in.__name__ = name
    stand_in.__doc__ = "\n".join(
        [*lines[: None if shown else 1], *(["", "Returns:", f"    {returned}"] * bool(returned))]
    )
    stand_in.__signature__ = signature.replace(parameters=list(shown.values()))  # type: ignore[attr-defined]
    try:
        hints = typing.get_type_hints(function)
        stand_in.__annotations__ = {key: hint for key, hint in hints.items() if key in shown or key == "return"}
        return get_json_schema(stand_in)
    except Exception as error:
        fix = "Give each parameter a type such as str, int, float, bool or list[str]"
        raise UserError(f"the tool {name} has no schema: {first_line(error).rstrip('.')}. {fix}.") from None
