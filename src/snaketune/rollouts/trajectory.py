"""The one record of what a model did with a row: a single reply, or a whole episode with turns."""

import unicodedata
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from snaketune.data.messages import Completion, Message
from snaketune.data.records import Row
from snaketune.data.rows import before_last_reply, reference_message

FINISHED, MAX_TURNS, STEP_RAISED, STEP_TIMED_OUT = "finished", "max_turns", "step_raised", "step_timed_out"
FAILED = (STEP_RAISED, STEP_TIMED_OUT)
"""Why an episode ended. It may also have grown `too_long`, or been `rejected` by an endpoint."""
KILLED = "killed"
"""The machine killed the episode's process at every try. That is not the model's fault, so it has no score."""


class Turn(NamedTuple):
    """One reply, after the very tokens that it was drawn from. Only training keeps those."""

    prompt_ids: list[int]
    completion: Completion


@dataclass
class Likelihoods:
    """What an eval reads off a model's log-probabilities for a row. Only what its metrics need is filled in."""

    loss: float = 0.0
    """The mean over the row's trained `tokens`."""
    tokens: int = 0
    label: str | None = None
    """The likeliest of the test set's distinct replies."""
    probability: float | None = None
    """That the model itself gives its label, or else its reply."""
    margin: float | None = None
    """The chosen reply's score less the rejected one's. A language model's score is its log-probability."""
    margin_before: float | None = None
    """The same for the model that it started from."""


@dataclass
class Trajectory:
    """A row and the model's replies to it. The player fills it in, scorers read it, and GRPO trains on its turns."""

    row: Row
    reference: str | None = None
    """The row's own last reply."""
    place: str = ""
    sample: int = 0
    """Tells apart several trajectories of one row, which get different seeds."""
    turns: list[Turn] = field(default_factory=list)
    unasked: Completion | None = None
    """Says why the next prompt could not be put to the model, as when it was too long."""
    likelihoods: Likelihoods = field(default_factory=Likelihoods)

    # The rest is of an episode with turns alone.
    opening: list[Message] = field(default_factory=list)
    """The messages before the model's first reply, as this rollout's `reset` gave them."""
    transcript: list[Message] = field(default_factory=list)
    """Those from that reply on."""
    ended: str = ""
    episode: dict[str, Any] = field(default_factory=dict)
    """As the last step left it. Empty if a step failed."""
    noted: list[tuple[str, str]] = field(default_factory=list)
    """Malformed calls, errors of tools, and a step that failed: each one's kind and words."""
    environment_score: Any = None
    """What the environment's `score` returned, or the exception that it raised."""

    def set_reply(self, completion: Completion, prompt_ids: list[int] | None = None) -> None:
        """Make this its one reply."""
        self.turns = [Turn(prompt_ids or [], completion)]

    def with_reply(self, completion: Completion) -> "Trajectory":
        """Return a trajectory of the same row that has this one reply."""
        return Trajectory(self.row, self.reference, self.place, self.sample, [Turn([], completion)])

    def without_prompt_ids(self) -> "Trajectory":
        """Return a copy that is cheap to send to another process."""
        return replace(self, turns=[Turn([], turn.completion) for turn in self.turns])

    def clear(self) -> None:
        """Forget the replies and the episode, so that it can be played again."""
        self.turns, self.unasked, self.opening, self.transcript = [], None, [], []
        self.ended, self.episode, self.noted, self.environment_score = "", {}, [], None

    @property
    def is_episode(self) -> bool:
        """Whether it was played with an environment, to some end."""
        return bool(self.ended)

    @property
    def was_asked(self) -> bool:
        return bool(self.turns or self.unasked or self.ended)

    @property
    def failed(self) -> bool:
        """Whether its environment raised, hung or was killed."""
        return self.ended in (*FAILED, KILLED)

    @property
    def completion(self) -> Completion:
        """The last reply, with the tokens and the first fault of all its turns."""
        if len(self.turns) <= 1:
            return self.turns[0].completion if self.turns else self.unasked or Completion()
        replies = [turn.completion for turn in self.turns]
        faulty = next((each for each in replies if each.fault), replies[-1])
        return replies[-1]._replace(
            stopped=all(each.stopped for each in replies),
            ids=[token for each in replies for token in each.ids],
            prompt_tokens=replies[0].prompt_tokens,
            fault=faulty.fault,
            detail=faulty.detail,
        )

    @property
    def prompt(self) -> list[Message]:
        """The messages before the model's first reply."""
        return self.opening if self.is_episode else before_last_reply(self.row)

    @property
    def response(self) -> list[Message]:
        """The messages from the model's first reply to its last."""
        if not self.is_episode:
            return [self.completion.message]
        ends = [at + 1 for at, message in enumerate(self.transcript) if message["role"] == "assistant"]
        return self.transcript[: max(ends, default=0)]

    @property
    def row_for_judge(self) -> Row:
        """The row as a judge reads it: all of an episode that came before the last reply is its prompt."""
        if not self.is_episode or not self.turns:
            return self.row
        before, own = [*self.opening, *self.response[:-1]], reference_message(self.row)
        shape = {"messages": [*before, own]} if own else {"prompt": before}
        return shape | {key: self.row[key] for key in ("tools",) if key in self.row}

    @property
    def reply(self) -> str:
        """The content of the last reply, apart from its reasoning and its calls."""
        return self.completion.content

    @property
    def reply_with_calls(self) -> str:
        """The last reply for a reader that takes text only. Calls are text only as the model wrote them."""
        last = self.completion
        return last.text if last.tool_calls else last.content

    @property
    def answer(self) -> str:
        """The reply, less any reasoning in tags that the model's template does not know."""
        return without_reasoning(self.reply)

    @property
    def says_nothing(self) -> bool:
        """Whether the last reply has no call, and no content but reasoning, spaces and punctuation such as `...`.

        Where the reference is punctuation too, such as `[]`, that is an answer.
        """
        if self.completion.tool_calls:
            return False
        if not self.answer or self.answer.startswith("<think>"):
            return True
        reference = without_reasoning(self.reference or "")
        return _is_punctuation(self.answer) and not (reference and _is_punctuation(reference))


def without_reasoning(text: str) -> str:
    """Return what follows the last `</think>`, or else the whole text, stripped."""
    return text.rpartition("</think>")[2].strip()


def _is_punctuation(text: str) -> bool:
    return all(unicodedata.category(character)[0] in "PZC" for character in text)
