"""One rollout as its environment sees it: its own copy of the episode, and the answer to each reply."""

from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

from snaketune.data.conversations.reader import read_conversation
from snaketune.data.images import files
from snaketune.data.images.content import as_text, images_in
from snaketune.data.messages import Message
from snaketune.data.records import Row
from snaketune.data.rows import before_last_reply
from snaketune.errors import BadRow, Unscorable, UserError, first_line
from snaketune.rollouts import environments, seed_check, tool_calls
from snaketune.rollouts.environments import Episode
from snaketune.rollouts.plain_values import plain_parts
from snaketune.system.user_code import where

MALFORMED_CALLS, TOOL_ERRORS = "malformed_calls", "tool_errors"
OVERGROWN = "too_long"
MAX_CHARACTERS = 4_000_000
"""Of a transcript, with the results of its tools: about a million tokens."""


class Outcome(NamedTuple):
    """What the environment made of one reply."""

    answer: list[Message] | None
    """None ends the episode."""
    noted: list[tuple[str, str]]
    """What went wrong: its kind, and the words."""
    episode: Episode | None = None
    """Once it is over."""
    score: Any = None
    """Then too: what `score` returned, or the exception to raise if that is asked for."""


class Session:
    """An episode under way: its transcript, its tools, and the environment that answers."""

    def __init__(self, environment: Any, episode: Episode, opening: list[Message], tools: Any) -> None:
        self.environment, self.episode, self.tools = environment, episode, tools or []
        self.messages = [{key: part for key, part in message.items() if key != "weight"} for message in opening]
        self.own_step = environments.step_of(environment)
        given = environments.functions_in(episode.get("tools")) or environments.functions_in(
            getattr(environment, "tools", None)
        )
        self.functions = {function.__name__: function for function in given}
        self.noted: list[tuple[str, str]] = []
        self.characters = sum(len(as_text(message)) for message in self.messages)
        self.shown: list[Message] = []
        episode |= {"tools": self.tools} if self.tools else {}
        self._show()

    @classmethod
    def begin(cls, row: Row, seed: int) -> "Session":
        """Start a rollout of the row's episode. `seed` is the rollout's own, for steps that draw from `random`."""
        origin, opening = row["environment"], before_last_reply(row)
        environment, episode = environments.shared_instance(origin["name"], origin["options"]), deepcopy(row["episode"])
        seeding = origin.get("seeding")
        if "reset" in origin:
            # Always, for an environment that keeps some of an episode on `self`.
            fresh = environments.reset(environment, row["seed"], deepcopy(origin["reset"]))
            if isinstance(environment, environments.Stateful) or environments.functions_in(fresh.get("tools")):
                episode, live = dict(fresh), opening_of(fresh)
                seeding = seeding if live == opening_of(row["episode"]) else seed_check.UNSEEDED
                opening = [each for each in opening[:1] if each["role"] == "system" != live[0]["role"]] + live
        environments.reseed(seed)
        session = cls(environment, episode, opening, row.get("tools"))
        session.noted += [(seeding, "")] if seeding else []
        return session

    def step(self, message: Message, unreadable: bool = False) -> Outcome:
        """Answer the model's message. `unreadable` says that its text begins a call which could not be parsed."""
        self.noted = []
        self.messages.append(message)
        self._show()
        answer = self._answer(deepcopy(message), unreadable)
        self.characters += len(message["content"]) + (size := sum(len(each["content"]) for each in answer or ()))
        if answer and self.characters > MAX_CHARACTERS:
            words = (
                f"an answer of {size:,} characters takes the transcript past {MAX_CHARACTERS:,}, so the episode ends"
            )
            return Outcome(None, [*self.noted, (OVERGROWN, f"{words}. Have the environment return less")])
        for each in answer or ():  # half a character, as in a file's name, cannot be tokenized
            each["content"] = each["content"].encode(errors="replace").decode()
        self.messages += answer or []
        return Outcome(answer, self.noted)

    def close(self) -> Episode:
        """End the episode, and return those of its values that can leave this process."""
        if isinstance(self.environment, environments.Stateful):
            self.environment.close(self.episode)
        self._show()
        return plain_parts(self.episode)

    def score(self, name: str, reply: str) -> Any:
        """Return the environment's score, or the exception to raise if that is ever asked for.

        It is taken in this process, since it may read what the steps left on `self`.
        """
        try:
            found = environments.awaited(self.environment.score(self.episode, reply))
            return {str(k): _number(v) for k, v in found.items()} if isinstance(found, Mapping) else _number(found)
        except (Unscorable, UserError) as error:
            return error
        except Exception as error:
            return UserError(f"{name}: its score {describe_error(error, name)}. Mend it")

    def _show(self) -> None:
        """Give the episode a copy of the transcript, so that a step which keeps that up itself doubles nothing."""
        intact = self.shown if self.shown == self.messages[: len(self.shown)] else []
        self.shown = intact + deepcopy(self.messages[len(intact) :])
        self.episode["messages"] = list(self.shown)

    def _answer(self, message: Message, unreadable: bool) -> list[Message] | None:
        made = message.get("tool_calls", [])
        if unreadable:
            self.noted.append((MALFORMED_CALLS, message["content"]))
            return [tool_calls.UNREADABLE]
        faults = [tool_calls.fault_of(call, self.tools) if self.tools else "" for call in made]
        self.noted += [(MALFORMED_CALLS, fault) for fault in faults if fault]
        if made and all(
            fault or c["function"]["name"] in self.functions for c, fault in zip(made, faults, strict=True)
        ):
            return [tool_calls.result(call, fault or self._run(call)) for call, fault in zip(made, faults, strict=True)]
        if any(faults):
            return [
                tool_calls.result(call, fault or tool_calls.NOT_RUN) for call, fault in zip(made, faults, strict=True)
            ]
        return _messages(environments.awaited(self.own_step(self.episode, message))) if self.own_step else None

    def _run(self, call: dict[str, Any]) -> str:
        function = self.functions[call["function"]["name"]]
        try:
            return tool_calls.run(function, call["function"]["arguments"], self.episode)
        except Exception as error:  # as in TRL, a tool refuses by raising
            words = f"the tool {function.__name__} {describe_error(error, function.__module__)}. The model is told so"
            self.noted.append((TOOL_ERRORS, words))
            return f"Error: {first_line(error)}"


def _number(found: Any) -> Any:
    return float(found) if hasattr(found, "__float__") else found and str(found)


def opening_of(episode: Any) -> list[Message]:
    """Return the messages with which an episode begins."""
    if not isinstance(episode, Mapping) or "prompt" not in episode:
        raise BadRow("reset should return a dict with a `prompt`")
    prompt = episode["prompt"]
    messages = read_conversation([{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt, "prompt")
    if not all(map(files.is_name, images_in(messages))):
        raise BadRow("an environment's episode cannot show an image", "prompt")
    return messages


def describe_error(error: Exception, name: str) -> str:
    """Say what a user's code raised, and where. `name` is that of the environment, or of a tool's module."""
    file = Path(name.rpartition(":")[0] or f"{name.rpartition('snaketune_user_')[2].rpartition('.')[2]}.py")
    return f"raised {type(error).__name__} at {where(error, file)}: {first_line(error).rstrip('.')}"


def _messages(found: Any) -> list[Message] | None:
    if found is None:
        return None
    given = [{"role": "user", "content": found}] if isinstance(found, str) else found
    try:
        messages = read_conversation(list(given) if isinstance(given, tuple) else given, "its answer")
    except BadRow as fault:
        raise BadRow(f"returned {found!r:.40}: {fault}. Return messages, or None to end the episode") from None
    if images_in(messages):
        raise BadRow("returned an image, which an episode cannot show. Return text")
    if not messages or any(message["role"] == "assistant" for message in messages):
        raise BadRow("should return user or tool messages, or None to end the episode")
    return messages
