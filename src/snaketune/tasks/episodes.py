"""Environments, and the rows that their episodes become."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from copy import deepcopy
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

from snaketune.config.datasets import Dataset
from snaketune.data import splits
from snaketune.data.builders import Builder
from snaketune.data.columns import NAMES, OTHER_PROMPTS
from snaketune.data.conversations.reader import read_conversation
from snaketune.data.messages import Message
from snaketune.data.records import Record, Row, each, fold
from snaketune.data.tools import functions
from snaketune.data.tools.schemas import read_tools
from snaketune.errors import BadRow, UserError, first_line, nearest
from snaketune.rollouts import environments, seeds
from snaketune.rollouts.session import MAX_CHARACTERS, OVERGROWN, Session, opening_of
from snaketune.scoring.metric import Prediction, without_reasoning
from snaketune.system.user_code import where
from snaketune.terminal import say

EXPERT_TURNS = 1000
FEW_PROMPTS = 20
"""A source that only repeats so few rows is TRL's way to give a number of episodes."""
TAKEN = {"seed", "episode", "environment", *OTHER_PROMPTS, *(name for names in NAMES.values() for name in names)}
"""A source's column with one of these names gets `source_` in front."""


class Environment(Protocol):
    """It is made with the dataset's `options:`. One that also has `expert(episode)` gives rows for SFT.

    One with turns has `step(episode, message)`, which returns the messages that answer the model's, or None to end;
    or a list of functions as `tools`; or both.
    """

    def reset(self, seed: int) -> dict[str, Any]:
        """An episode: its `prompt`, as text or messages, and whatever else scoring needs, as plain JSON values."""

    def score(self, episode: dict[str, Any], reply: str) -> float | dict[str, float]:
        """One number, or named parts."""


class _Rows:
    """A row keeps its whole episode, and the environment that can play and score it."""

    def __init__(self, dataset: Dataset) -> None:
        environments.forget()
        self.name = str(dataset.environment)
        self.origin = {"name": self.name, "options": json.dumps(dataset.options, sort_keys=True)}
        self.environment = environments.made(self.name, self.origin["options"])
        self.steps = environments.step_of(self.environment) is not None
        self.tools = functions.schemas(environments.functions_in(getattr(self.environment, "tools", None)))
        if hasattr(self.environment, "step") and not self.steps:
            say(f"warning: {self.name}: its `step` does not take (episode, message), so it is not called")

    def try_seeds(self, cases: list[seeds.Case]) -> None:
        """Label the rows to come if the environment ignores its seed. Any other fault is left for a row to show."""
        if not cases or not (self.steps or self.tools):
            return
        make = partial(environments.make, self.name, self.origin["options"])
        try:
            found = seeds.check(self.name, self.environment, make, cases)
        except UserError:
            raise
        except Exception:
            return
        if found.kind:
            self.origin["seeding"] = found.kind
            say(f"warning: {self.name}: {found.evidence}: {seeds.CAUTIONS[found.kind]}. {seeds.FIX}")

    def of(self, seed: int, source: Row) -> Row:
        try:
            episode = environments.reset(self.environment, seed, deepcopy(source))
            if not isinstance(episode, Mapping) or "prompt" not in episode:
                raise BadRow("reset should return a dict with a `prompt`")
            if self.steps or self.tools or environments.functions_in(episode.get("tools")):
                return self._with_turns(dict(episode), seed, source)
            expert = {"completion": self.environment.expert(episode)} if hasattr(self.environment, "expert") else {}
        except (BadRow, UserError):
            raise
        except environments.Busy as error:
            raise UserError(f"{self.name}: {error}.") from None
        except Exception as error:
            detail = f"{where(error, Path(self.name.rpartition(':')[0] or self.name))}: {first_line(error)}"
            raise BadRow(f"the environment raised {type(error).__name__}", detail=detail) from None
        plain = {key: episode[key] for key in ("prompt", "difficulty") if key in episode}
        return plain | expert | {"seed": seed, "episode": dict(episode), "environment": self.origin}

    def _with_turns(self, episode: environments.Episode, seed: int, source: Row) -> Row:
        own, opening = environments.functions_in(episode.get("tools")), opening_of(episode)
        tools = functions.schemas(own) or self.tools + read_tools(episode.get("tools"), "tools")
        kept = deepcopy({key: value for key, value in episode.items() if key != "tools"})
        session, row = (
            Session(self.environment, episode if own else deepcopy(episode), opening, tools),
            dict[str, Any](),
        )
        if hasattr(self.environment, "expert"):
            context = [each | {"weight": 0} if each["role"] == "assistant" else each for each in opening]
            row["messages"] = context + self._by_the_expert(session, seed)[len(opening) :]
        else:
            row["prompt"] = opening
        if not isinstance(self.environment, environments.OfTrl):  # whose rewards may be costly, or fail before any turn
            session.close()
        row |= {key: part for key, part in (("tools", tools), ("difficulty", kept.get("difficulty"))) if part}
        return row | {"seed": seed, "episode": kept, "environment": self.origin | {"turns": True, "reset": source}}

    def _by_the_expert(self, session: Session, seed: int) -> list[Message]:
        environments.reseed(seed)
        for _ in range(EXPERT_TURNS):
            said = environments.awaited(self.environment.expert(session.episode))
            given = {"role": "assistant"} | (dict(said) if isinstance(said, Mapping) else {"content": said})
            outcome = session.step(read_conversation([given], "the expert's reply")[0])
            if OVERGROWN in dict(outcome.noted):
                raise BadRow(f"the expert's transcript is longer than {MAX_CHARACTERS:,} characters")
            if outcome.answer is None:
                return session.messages
        raise UserError(f"{self.name}: its expert's episode has not ended after {EXPERT_TURNS:,} turns. Mend it.")


def records(dataset: Dataset, seed: int) -> dict[str, Iterable[Record]]:
    """Each side's episodes."""
    rows, count = _Rows(dataset), dataset.episodes

    def side(first: int, episodes: int) -> Iterator[Record]:
        for number in range(first, first + episodes):
            try:
                yield Record(f"{rows.name}:seed {number}", rows.of(number, {}))
            except BadRow as fault:
                yield Record(f"{rows.name}:seed {number}", {}, fault)

    first = seed if count.seed is None else count.seed
    total = count.train + count.held_out + count.validation
    rows.try_seeds([(first + number, {}) for number in range(min(total, seeds.OTHERS))])
    found: dict[str, Iterable[Record]] = {"train": side(first, count.train)}
    found["test"] = side(first + count.train, count.held_out)
    if count.validation:
        found["validation"] = side(first + count.train + count.held_out, count.validation)
    return found


def builder(dataset: Dataset) -> Builder:
    """Make an episode of each row of the source, whose columns are the keywords of `reset`.

    A row that repeats an earlier one has a seed of its own, if that gives another episode or if the source does
    nothing but repeat a few prompts. Otherwise it is a duplicate.
    """
    rows, copies, first_episodes = _Rows(dataset), Counter[int](), dict[int, int]()

    def convert(counts_episodes: bool, source: Row) -> list[Row]:
        columns = {f"source_{key}" if fold(key) in TAKEN else key: value for key, value in source.items()}
        copy = copies[identity := splits.digest(source)]
        copies[identity] += 1
        row = rows.of(_seed_of(source, copy), source)
        episode = splits.digest(row["episode"] | {"seed": None})
        if copy and counts_episodes:
            row["episode"]["repeat"] = copy
        elif first_episodes.setdefault(identity, episode) == episode and copy:
            row = rows.of(_seed_of(source, 0), source)
        return [columns | row]

    def build(records: Iterable[Record], /, **_: Any) -> Iterator[Record]:
        ahead, seen, cases = list[Record](), Counter[int](), list[seeds.Case]()
        for record in (records := iter(records)):
            ahead.append(record)
            if not record.fault and len(cases) < seeds.OTHERS:
                cases.append((_seed_of(record.row, seen[splits.digest(record.row)]), record.row))
            seen[splits.digest(record.row)] += 1
            if len(seen) > FEW_PROMPTS:
                break
        few = len(seen) <= min(FEW_PROMPTS, len(ahead) / 2) and isinstance(rows.environment, environments.Stateful)
        if not copies:
            rows.try_seeds(cases)
        return each(chain(ahead, records), partial(convert, few))

    return Builder(build, reads_ahead=True)


def _seed_of(source: Row, copy: int) -> int:
    return splits.digest([source, copy] if copy else source) % 2**31


def score(prediction: Prediction, part: str) -> Any:
    """With no `part`, the environment's one number, or the mean of its parts."""
    origin, reply = prediction.row["environment"], prediction.said
    if prediction.played is None:
        environment = environments.made(origin["name"], origin["options"])
        reply = reply.strip() if getattr(environment, "scores_all_content", False) else without_reasoning(reply)
        found = environment.score(prediction.row["episode"], reply)
    elif isinstance(found := prediction.played.score, Exception):
        raise found
    parts = found if isinstance(found, Mapping) else {}
    if part and part not in parts:
        raise UserError(f"{origin['name']}: its score has no part '{part}'. {nearest(part, parts)}")
    return parts[part] if part else sum(parts.values()) / len(parts) if parts else found
