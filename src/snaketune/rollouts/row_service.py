"""What a worker process does for the dataset stage: it resets an environment, and turns each episode into a row."""

import json
import signal
from collections.abc import Mapping
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

from snaketune import terminal
from snaketune.data.conversations.reader import read_conversation
from snaketune.data.messages import Message
from snaketune.data.records import Row
from snaketune.data.splits.writer import as_line
from snaketune.data.tools import functions
from snaketune.data.tools.schemas import read_tools
from snaketune.errors import BadRow, UserError, first_line
from snaketune.rollouts import environments, seed_check
from snaketune.rollouts.plain_values import is_plain
from snaketune.rollouts.session import MAX_CHARACTERS, OVERGROWN, Session, opening_of
from snaketune.system.user_code import where

EXPERT_TURNS = 1000


class RowService:
    """Makes rows that keep their whole episode, and name the environment that can play and score it."""

    def __init__(self, name: str, options: dict[str, Any]) -> None:
        # Workers ignore it, and so would the programs that `reset` starts and ends. This stage has nothing to save.
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self.name, self.origin = name, {"name": name, "options": json.dumps(options, sort_keys=True)}
        with terminal.collected() as self.warnings:
            self.environment = environments.make(name, self.origin["options"])
        self.has_step = environments.step_of(self.environment) is not None
        self.tools = functions.schemas(environments.functions_in(getattr(self.environment, "tools", None)))
        if hasattr(self.environment, "step") and not self.has_step:
            self.warnings.append(f"warning: {name}: its `step` does not take (episode, message), so it is not called")

    def load(self) -> tuple[bool, list[str]]:
        """Return whether the environment is `Stateful`, and what the user should be told of it."""
        return isinstance(self.environment, environments.Stateful), self.warnings

    def check_seeds(self, cases: list[seed_check.SeedCase]) -> seed_check.SeedCheck:
        """Label the rows to come if the environment ignores its seed. Any other fault is left for a row to show."""
        if not cases or not (self.has_step or self.tools):
            return seed_check.SeedCheck()
        make = partial(environments.make, self.name, self.origin["options"])
        try:
            found = seed_check.check(self.name, self.environment, make, cases)
        except Exception as error:
            if isinstance(error, UserError) and not isinstance(error, environments.Busy):
                raise
            return seed_check.SeedCheck()
        self.origin |= {"seeding": found.kind} if found.kind else {}
        return found

    def row(self, seed: int, source: Row) -> Row:
        """Make the row of one episode. `source` has the other keywords of `reset`."""
        try:
            row = self._row(seed, source)
        except environments.Busy as error:
            raise UserError(f"{self.name}: {error}.") from None
        except (BadRow, UserError):
            raise
        except Exception as error:
            detail = f"{where(error, Path(self.name.rpartition(':')[0] or self.name))}: {first_line(error)}"
            raise BadRow(f"the environment raised {type(error).__name__}", detail=detail) from None
        # The stage has not imported the user's classes, so a row that holds one goes as it would be stored.
        return row if is_plain(row) else json.loads(as_line(row))

    def _row(self, seed: int, source: Row) -> Row:
        episode = environments.reset(self.environment, seed, deepcopy(source))
        if not isinstance(episode, Mapping) or "prompt" not in episode:
            raise BadRow("reset should return a dict with a `prompt`")
        if self.has_step or self.tools or environments.functions_in(episode.get("tools")):
            return self._with_turns(dict(episode), seed, source)
        expert = {"completion": self.environment.expert(episode)} if hasattr(self.environment, "expert") else {}
        plain = {key: episode[key] for key in ("prompt", "difficulty") if key in episode}
        return plain | expert | {"seed": seed, "episode": dict(episode), "environment": self.origin}

    def _with_turns(self, episode: environments.Episode, seed: int, source: Row) -> Row:
        own, opening = environments.functions_in(episode.get("tools")), opening_of(episode)
        tools = functions.schemas(own) or self.tools + read_tools(episode.get("tools"), "tools")
        kept = deepcopy({key: value for key, value in episode.items() if key != "tools"})
        session = Session(self.environment, episode if own else deepcopy(episode), opening, tools)
        row: Row = {"prompt": opening}
        if hasattr(self.environment, "expert"):
            context = [each | {"weight": 0} if each["role"] == "assistant" else each for each in opening]
            row = {"messages": context + self._by_the_expert(session, seed)[len(opening) :]}
        # The rewards of a TRL class may be costly, or fail before any turn.
        if not isinstance(self.environment, environments.TrlEnvironment):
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
