"""Carries a TRL environment's instance, as its episode left it, to the process in which a reward reads it."""

import inspect
import sys
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cache, cached_property
from pathlib import Path
from types import MethodType, SimpleNamespace
from typing import Any

from snaketune.errors import UserError, first_line
from snaketune.rollouts.plain_values import is_plain

DEPTH = 8


def capture(instance: Any) -> dict[str, Any]:
    """Return an instance's attributes and properties as `state`, why each other one is `left_out`, and its `class`."""
    kind, state, left_out = type(instance), {}, {}
    declared = {name: inspect.getattr_static(kind, name) for name in dir(kind) if not name.startswith("__")}
    computed = [name for name, each in declared.items() if isinstance(each, property | cached_property)]
    values = [
        name for name, each in declared.items() if not inspect.isroutine(each) or inspect.ismemberdescriptor(each)
    ]
    for name in dict.fromkeys([*computed, *getattr(instance, "__dict__", ()), *values]):
        try:
            value = _as_record(getattr(instance, name))
        except Exception as error:  # it matters only if a reward reads it
            left_out[name] = f"raised {type(error).__name__}: {first_line(error).rstrip('.')}. Mend it"
            continue
        if is_plain(value):
            state[name] = value
        else:
            fix = "Read it in `get_reward` or in a property, which run beside the instance"
            left_out[name] = f"holds an object ({type(value).__name__}) that cannot leave its process. {fix}"
    return {"state": state, "left_out": left_out, "class": [_file_of(kind), kind.__qualname__]}


class Ended:
    """A stand-in for the instance. Where the reward's module has its class, `isinstance` and its methods work too."""

    def __init__(self, episode: dict[str, Any]) -> None:
        vars(self).update(episode["state"])
        self.__left_out, self.__kind = episode.get("left_out", {}), _class_at(*episode.get("class", ("", "")))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.__kind or Ended

    def __getattr__(self, name: str) -> Any:
        if name in self.__left_out:
            raise UserError(f"the environment's `{name}` {self.__left_out[name]}")
        found = inspect.getattr_static(self.__kind or Ended, name)
        return MethodType(found, self) if inspect.isfunction(found) else getattr(self.__kind, name)


def _as_record(value: Any, depth: int = 0) -> Any:
    """Turn dataclasses and pydantic models, such as OpenEnv's observations, into namespaces."""
    if depth > DEPTH or is_plain(value):
        return value
    if type(value) in (list, tuple):
        return type(value)(_as_record(each, depth + 1) for each in value)
    if type(value) is dict:
        return {key: _as_record(each, depth + 1) for key, each in value.items()}
    if hasattr(value, "__dict__") and (is_dataclass(value) or hasattr(type(value), "model_fields")):
        return SimpleNamespace(**{key: _as_record(each, depth + 1) for key, each in vars(value).items()})
    return value


def _file_of(kind: type) -> str:
    with suppress(TypeError, OSError):
        return str(Path(inspect.getfile(kind)).resolve())
    return ""


@cache
def _class_at(file: str, name: str) -> type | None:
    for module in reversed(list(sys.modules.values())):
        if inspect.isclass(found := getattr(module, "__dict__", {}).get(name)) and _file_of(found) == file:
            return found
    return None
