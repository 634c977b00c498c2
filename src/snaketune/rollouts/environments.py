"""Makes an environment by its name, and gives those of another form the form of our own."""

import asyncio
import inspect
import json
import random
import sys
from collections.abc import Callable, Mapping
from functools import cache, cached_property
from typing import Any

from snaketune import tasks
from snaketune.data.rows import FUNCTIONS
from snaketune.data.tools import functions
from snaketune.errors import UserError, first_line
from snaketune.rollouts import end_states
from snaketune.rollouts.plain_values import plain_parts
from snaketune.system import hashes
from snaketune.system.user_code import load_function, user_function

Episode = dict[str, Any]

ONE_TURN = "whether one reply ends it"
"""Among what `Stateful.reveal` returns."""


class Busy(Exception):
    """The environment has no room for one more episode now."""


class Stateful:
    """An episode's state is all its own, so a rollout plays what `reset` returns then, and not what the row holds."""

    def close(self, episode: Episode) -> None:
        """After the last step. It leaves in the episode what scoring needs."""

    def reveal(self, episode: Episode) -> dict[str, Any]:
        """Use up a new episode to show, by name, whatever tells it from another beside its opening."""
        return {}


class Functions:
    def __init__(self, names: list[str]) -> None:
        self.tools = functions.load(names)


class OfTrl(Stateful):
    """A class for TRL's `environment_factory`: its public methods are the tools, and `get_reward` is its score."""

    def __init__(self, name: str, instance: Any) -> None:
        self.name, self.instance = name, instance
        public = (key for key, _ in inspect.getmembers(type(instance), inspect.isroutine) if key[0] != "_")
        routines = (key for key in public if not isinstance(getattr(type(instance), key), cached_property))
        methods = (getattr(instance, key) for key in routines if key not in ("reset", "get_reward"))
        self.tools = list(filter(inspect.ismethod, methods))
        self.has_reward = inspect.getattr_static(instance, "get_reward", None) is not None

    def reset(self, seed: int, /, **row: Any) -> Episode:
        seen = call(self.instance.reset, {"seed": seed} | row)
        if isinstance(seen, Mapping) or not self.tools:
            raise lacks(self.name, "score")
        if not isinstance(seen, str | None):
            raise UserError(f"{self.name}: reset returned {seen!r:.40}. Return text, or None.")
        prompt = row.get("prompt") or ""
        if seen and isinstance(prompt, list):
            prompt = [*prompt[:-1], prompt[-1] | {"content": prompt[-1]["content"] + seen}]
        elif seen:
            prompt += seen
        state = spelt(plain_parts(getattr(self.instance, "__dict__", {})))
        return {"prompt": prompt, "began": hashes.of_value(state)}

    def close(self, episode: Episode) -> None:
        if self.has_reward:
            reward = self.instance.get_reward
            episode["reward"] = call(reward, {}) if callable(reward) else reward
        episode |= end_states.capture(self.instance)

    def reveal(self, episode: Episode) -> dict[str, Any]:
        return attributes(self.instance)

    def score(self, episode: Episode, reply: str) -> Any:
        if not self.has_reward:
            raise UserError(f"{self.name} has no `get_reward`. Add one, or name a reward that reads `environments`")
        return episode["reward"]


def attributes(instance: Any) -> dict[str, Any]:
    return {f"`self.{key}`": part for key, part in plain_parts(getattr(instance, "__dict__", {})).items()}


def spelt(value: Any) -> str:
    """Return a plain value as text that is the same for equal ones."""
    return json.dumps(value, default=_as_json, skipkeys=True)


def _as_json(part: Any) -> Any:
    return sorted(map(repr, part)) if isinstance(part, set | frozenset) else repr(part)


def lacks(name: str, part: str) -> UserError:
    return UserError(f"{name}: has no `{part}`. An environment has reset(seed) and score(episode, reply).")


@cache
def maker(name: str) -> Callable[..., Any]:
    function = user_function(name)
    return load_function(*function) if function else Functions if name == FUNCTIONS else tasks.environments()[name]


@cache
def made(name: str, options: str) -> Any:
    """Return this process's one instance."""
    return make(name, options)


def make(name: str, options: str) -> Any:
    try:
        environment = maker(name)(**json.loads(options))
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{name}: {type(error).__name__}: {first_line(error)}. Check it, and `options:`.") from error
    if name == FUNCTIONS:
        return environment
    if not hasattr(environment, "reset"):
        raise lacks(name, "reset")
    is_property = isinstance(inspect.getattr_static(environment, "score", None), property | cached_property)
    return (
        environment if not is_property and callable(getattr(environment, "score", None)) else OfTrl(name, environment)
    )


def forget() -> None:
    """The user's file may have changed since an earlier stage of this process."""
    maker.cache_clear()
    made.cache_clear()


def reset(environment: Any, seed: int, row: dict[str, Any]) -> Any:
    if step_of(environment) or functions_in(getattr(environment, "tools", None)):
        reseed(seed)
    if isinstance(environment, OfTrl):
        return environment.reset(seed, **row)
    return call(environment.reset, {"seed": seed} | row) if row else environment.reset(seed=seed)


def step_of(environment: Any) -> Callable[..., Any] | None:
    try:
        inspect.signature(environment.step).bind({}, {})
    except (AttributeError, TypeError):
        return None
    return environment.step


def functions_in(tools: Any) -> list[functions.Function]:
    return list(filter(callable, tools)) if isinstance(tools, list | tuple) else []


def call(function: Callable[..., Any], offered: dict[str, Any]) -> Any:
    """With those of the keywords that it takes."""
    taken = inspect.signature(function).parameters
    if not any(each.kind is each.VAR_KEYWORD for each in taken.values()):
        offered = {key: value for key, value in offered.items() if key in taken}
    return awaited(function(**offered))


def awaited(found: Any) -> Any:
    return _loop().run_until_complete(found) if inspect.isawaitable(found) else found


@cache
def _loop() -> asyncio.AbstractEventLoop:
    """One for a process, since a client that `reset` opens is bound to it."""
    return asyncio.new_event_loop()


def reseed(seed: int) -> None:
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)
