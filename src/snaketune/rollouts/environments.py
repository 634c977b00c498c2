"""Makes an environment by its name, and adapts TRL's classes and plain functions to the form of our own.

That form is `reset(seed)` and `score(episode, reply)`, and optionally `step`, `tools` and `expert`.
"""

import asyncio
import inspect
import json
import random
import sys
from collections.abc import Callable, Mapping
from functools import cache, cached_property
from typing import Any

from snaketune.data.rows import FUNCTIONS
from snaketune.data.tools import functions
from snaketune.errors import UserError, first_line
from snaketune.rollouts import trl_instances
from snaketune.rollouts.plain_values import plain_parts
from snaketune.system import hashes, plugins
from snaketune.system.user_code import load_function, user_function

Episode = dict[str, Any]

ONE_TURN = "whether one reply ends it"
"""Among what `Stateful.reveal` returns."""


class Busy(UserError):
    """The environment has no room for one more episode now."""


class Stateful:
    """An environment that holds its episode's state itself, so a rollout plays what `reset` returns, not the row."""

    def close(self, episode: Episode) -> None:
        """End the episode, and leave in it what scoring needs."""

    def reveal(self, episode: Episode) -> dict[str, Any]:
        """Use up a new episode to show, by name, whatever tells it from another beside its opening."""
        return {}


class FunctionTools:
    """The environment of a dataset whose `tools` are Python functions."""

    def __init__(self, names: list[str]) -> None:
        self.tools = functions.load(names)


class TrlEnvironment(Stateful):
    """A class for TRL's `environment_factory`: its public methods are the tools, and `get_reward` is its score."""

    def __init__(self, name: str, instance: Any) -> None:
        self.name, self.instance = name, instance
        public = (key for key, _ in inspect.getmembers(type(instance), inspect.isroutine) if key[0] != "_")
        routines = (key for key in public if not isinstance(getattr(type(instance), key), cached_property))
        methods = (getattr(instance, key) for key in routines if key not in ("reset", "get_reward"))
        self.tools = list(filter(inspect.ismethod, methods))
        self.has_reward = inspect.getattr_static(instance, "get_reward", None) is not None

    def reset(self, seed: int, /, **row: Any) -> Episode:
        seen = _call(self.instance.reset, {"seed": seed} | row)
        if isinstance(seen, Mapping) or not self.tools:
            raise _lacks(self.name, "score")
        if not isinstance(seen, str | None):
            raise UserError(f"{self.name}: reset returned {seen!r:.40}. Return text, or None.")
        prompt = row.get("prompt") or ""
        if seen and isinstance(prompt, list):
            prompt = [*prompt[:-1], prompt[-1] | {"content": prompt[-1]["content"] + seen}]
        elif seen:
            prompt += seen
        state = canonical(plain_parts(getattr(self.instance, "__dict__", {})))
        return {"prompt": prompt, "began": hashes.of_value(state)}

    def close(self, episode: Episode) -> None:
        if self.has_reward:
            reward = self.instance.get_reward
            episode["reward"] = _call(reward, {}) if callable(reward) else reward
        episode |= trl_instances.capture(self.instance)

    def reveal(self, episode: Episode) -> dict[str, Any]:
        return attributes(self.instance)

    def score(self, episode: Episode, reply: str) -> Any:
        if not self.has_reward:
            raise UserError(f"{self.name} has no `get_reward`. Add one, or name a reward that reads `environments`")
        return episode["reward"]


def attributes(instance: Any) -> dict[str, Any]:
    """Return an instance's plain attributes, under the names that a message gives them."""
    return {f"`self.{key}`": part for key, part in plain_parts(getattr(instance, "__dict__", {})).items()}


def canonical(value: Any) -> str:
    """Return a plain value as text that is the same for equal ones."""
    return json.dumps(value, default=_as_json, skipkeys=True)


def _as_json(part: Any) -> Any:
    return sorted(map(repr, part)) if isinstance(part, set | frozenset) else repr(part)


def _lacks(name: str, part: str) -> UserError:
    return UserError(f"{name}: has no `{part}`. An environment has reset(seed) and score(episode, reply).")


def built_in_environments() -> dict[str, Callable[..., Any]]:
    return plugins.declared("ENVIRONMENTS")


@cache
def factory(name: str) -> Callable[..., Any]:
    """Return the class or function that makes the environment of this name. A user's file is imported once."""
    if function := user_function(name):
        return load_function(*function)
    return FunctionTools if name == FUNCTIONS else built_in_environments()[name]


@cache
def shared_instance(name: str, options: str) -> Any:
    """Return this process's one instance of an environment."""
    return make(name, options)


def make(name: str, options: str) -> Any:
    """Make a new instance of an environment, from its options as JSON."""
    try:
        environment = factory(name)(**json.loads(options))
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{name}: {type(error).__name__}: {first_line(error)}. Check it, and `options:`.") from error
    if name == FUNCTIONS:
        return environment
    if not hasattr(environment, "reset"):
        raise _lacks(name, "reset")
    is_property = isinstance(inspect.getattr_static(environment, "score", None), property | cached_property)
    return (
        environment
        if not is_property and callable(getattr(environment, "score", None))
        else TrlEnvironment(name, environment)
    )


def reset(environment: Any, seed: int, row: dict[str, Any]) -> Any:
    """Begin an episode. For an environment with turns, `random` is seeded first."""
    if step_of(environment) or functions_in(getattr(environment, "tools", None)):
        reseed(seed)
    if isinstance(environment, TrlEnvironment):
        return environment.reset(seed, **row)
    return _call(environment.reset, {"seed": seed} | row) if row else environment.reset(seed=seed)


def step_of(environment: Any) -> Callable[..., Any] | None:
    """Return the environment's `step`, if it has one that takes an episode and a message."""
    try:
        inspect.signature(environment.step).bind({}, {})
    except (AttributeError, TypeError):
        return None
    return environment.step


def functions_in(tools: Any) -> list[functions.Function]:
    """Return those of the tools that are functions, and not schemas."""
    return list(filter(callable, tools)) if isinstance(tools, list | tuple) else []


def _call(function: Callable[..., Any], offered: dict[str, Any]) -> Any:
    """Call a function with those of the keywords that it takes."""
    taken = inspect.signature(function).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in taken.values()):
        offered = {key: value for key, value in offered.items() if key in taken}
    return awaited(function(**offered))


def awaited(found: Any) -> Any:
    """Return what a user's function returned, after running it to its end if the function is async."""
    return _loop().run_until_complete(found) if inspect.isawaitable(found) else found


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """Return the process's one event loop, since a client that `reset` opens is bound to it."""
    return asyncio.new_event_loop()


def reseed(seed: int) -> None:
    """Seed Python's `random`, and NumPy's if it is imported."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)
