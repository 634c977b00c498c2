"""Environments, and the rows that their episodes become."""

import json
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, Protocol

from snaketune import tasks
from snaketune.config.datasets import Dataset
from snaketune.config.references import user_function
from snaketune.data.builders import load_function, where
from snaketune.data.records import Record, Row
from snaketune.errors import BadRow, UserError, first_line, nearest
from snaketune.tasks.metric import Prediction, without_reasoning


class Environment(Protocol):
    """It is made with the dataset's `options:`. One that also has `expert(episode) -> str` gives rows for SFT."""

    def reset(self, seed: int) -> dict[str, Any]:
        """An episode: its `prompt`, as text or messages, and whatever else scoring needs, as plain JSON values."""

    def score(self, episode: dict[str, Any], reply: str) -> float | dict[str, float]:
        """One number, or named parts."""


@cache
def _made(name: str, options: str) -> Any:
    function = user_function(name)
    make = load_function(*function) if function else tasks.environments()[name]
    try:
        environment = make(**json.loads(options))
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{name}: {type(error).__name__}: {first_line(error)}. Check it, and `options:`.") from error
    if lacking := next((part for part in ("reset", "score") if not hasattr(environment, part)), None):
        raise UserError(f"{name}: has no `{lacking}`. An environment has reset(seed) and score(episode, reply).")
    return environment


def records(dataset: Dataset, seed: int) -> dict[str, Iterable[Record]]:
    """Each side's episodes. A row keeps its whole episode, and the environment that can score it."""
    name, count = str(dataset.environment), dataset.episodes
    environment = _made(name, json.dumps(dataset.options, sort_keys=True))

    def row_of(seed: int) -> Row:
        try:
            episode = environment.reset(seed=seed)
            if not isinstance(episode, Mapping) or "prompt" not in episode:
                raise BadRow("reset should return a dict with a `prompt`")
            expert = {"completion": environment.expert(episode)} if hasattr(environment, "expert") else {}
        except (BadRow, UserError):
            raise
        except Exception as error:
            detail = f"{where(error, Path(name.rpartition(':')[0] or name))}: {first_line(error)}"
            raise BadRow(f"the environment raised {type(error).__name__}", detail=detail) from None
        origin = {"name": name, "options": json.dumps(dataset.options, sort_keys=True)}
        plain = {key: episode[key] for key in ("prompt", "difficulty") if key in episode}
        return plain | expert | {"seed": seed, "episode": dict(episode), "environment": origin}

    def side(first: int, episodes: int) -> Iterator[Record]:
        for each in range(first, first + episodes):
            try:
                yield Record(f"{name}:seed {each}", row_of(each))
            except BadRow as fault:
                yield Record(f"{name}:seed {each}", {}, fault)

    first = seed if count.seed is None else count.seed
    found: dict[str, Iterable[Record]] = {"train": side(first, count.train)}
    found["test"] = side(first + count.train, count.held_out)
    if count.validation:
        found["validation"] = side(first + count.train + count.held_out, count.validation)
    return found


def score(prediction: Prediction, part: str) -> Any:
    """With no `part`, the environment's one number, or the mean of its parts."""
    origin, reply = prediction.row["environment"], without_reasoning(prediction.said)
    found = _made(origin["name"], origin["options"]).score(prediction.row["episode"], reply)
    parts = found if isinstance(found, Mapping) else {}
    if part and part not in parts:
        raise UserError(f"{origin['name']}: its score has no part '{part}'. {nearest(part, parts)}")
    return parts[part] if part else sum(parts.values()) / len(parts) if parts else found
