"""What a metric is."""

import inspect
import math
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from snaketune.data.messages import Completion, Message
from snaketune.data.records import Row
from snaketune.data.rows import reference_message

NOT_APPLICABLE = "not_applicable"
"""The cause for a row that a metric is not about, which needs no warning."""
NOT_FINITE = "not_finite"
"""The cause for NaN or an infinity. It stops training, and leaves an evaluation's metric without a value."""
TIMED_OUT, TOO_LARGE = "timed_out", "too_large"
"""The causes for a reply whose checking passed a limit on time, or on memory."""
FINISHED, MAX_TURNS, STEP_RAISED, STEP_TIMED_OUT = "finished", "max_turns", "step_raised", "step_timed_out"
FAILED = (STEP_RAISED, STEP_TIMED_OUT)
"""Why an episode ended. It may also have grown `too_long`, or been `rejected` by an endpoint."""
KILLED = "killed"
"""The machine killed the episode's process at every try. That is not the model's fault, so it has no score."""


@dataclass
class Played:
    """An episode with turns, as it went."""

    messages: list[Message]
    opening: int
    """How many of them came before the model's first reply."""
    episode: dict[str, Any]
    """As the last step left it. Empty if a step failed."""
    ended: str = ""
    noted: list[tuple[str, str]] = field(default_factory=list)
    """Malformed calls, errors of tools, and a step that failed: each one's kind and words."""
    score: Any = None
    """The environment's, or the exception that it raised."""

    @property
    def failed(self) -> bool:
        return self.ended in (*FAILED, KILLED)

    @property
    def transcript(self) -> list[Message]:
        return self.messages[self.opening :]

    @property
    def turns(self) -> int:
        return sum(message["role"] == "assistant" for message in self.transcript)

    @property
    def up_to_last_reply(self) -> list[Message]:
        replies = [at + 1 for at, message in enumerate(self.messages) if message["role"] == "assistant"]
        return self.messages[: max([self.opening, *replies])]


@dataclass
class Prediction:
    """What a model made of one test row. Only what the evaluation's metrics need is filled in."""

    row: Row
    reference: str | None = None
    """The row's own last reply."""
    reply: str = ""
    """The content of the model's reply, apart from its reasoning and its calls."""
    stopped: bool = False
    label: str | None = None
    """The likeliest of the test set's distinct replies."""
    loss: float = 0.0
    """The mean over the row's trained tokens."""
    tokens: int = 0
    ids: list[int] = field(default_factory=list)
    """The reply's tokens."""
    margin: float | None = None
    """The chosen reply's score less the rejected one's. A language model's score is its log-probability."""
    margin_before: float | None = None
    """The same for the model that it started from."""
    place: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    text: str = ""
    """The whole reply as it was generated, but for its stop token."""
    played: Played | None = None
    """Of an episode with turns. The reply is then its last, and `ids` are those of all its replies."""
    probability: float | None = None
    """That the model itself gives its label, or else its reply."""

    def take(self, completion: Completion) -> None:
        self.reply, self.reasoning, self.tool_calls, self.text, self.stopped, self.ids = completion[:6]

    @property
    def message(self) -> Message:
        return Completion(self.reply, self.reasoning, self.tool_calls, self.text, self.stopped).message

    @property
    def context(self) -> Row:
        """The row as a judge reads it: all of an episode that came before the last reply is its prompt."""
        if not self.played or not self.played.turns:
            return self.row
        before, own = self.played.up_to_last_reply[:-1], reference_message(self.row)
        shape = {"messages": [*before, own]} if own else {"prompt": before}
        return shape | {key: self.row[key] for key in ("tools",) if key in self.row}

    @property
    def said(self) -> str:
        """For a reader that takes text only. Calls are text only as the model wrote them."""
        return self.text if self.tool_calls else self.reply

    @property
    def answer(self) -> str:
        """The content, less any reasoning in tags that the model's template does not know."""
        return without_reasoning(self.reply)

    @property
    def says_nothing(self) -> bool:
        """Whether it has no call, and no content but reasoning, spaces and punctuation such as `...` or `{}`.

        Where the reference is punctuation too, such as `[]`, that is an answer.
        """
        if self.tool_calls:
            return False
        if not self.answer or self.answer.startswith("<think>"):
            return True
        reference = without_reasoning(self.reference or "")
        return _is_punctuation(self.answer) and not (reference and _is_punctuation(reference))


def _is_punctuation(text: str) -> bool:
    return all(unicodedata.category(character)[0] in "PZC" for character in text)


def finite(score: float) -> float | str:
    return float(score) if math.isfinite(score) else NOT_FINITE


def without_reasoning(text: str) -> str:
    return text.rpartition("</think>")[2].strip()


class Unscorable(Exception):
    """The row has no score. It is counted under the cause given."""


@dataclass(frozen=True)
class Metric:
    score: Callable[..., float]
    """Called with a prediction, then those of the evaluation's `options:` that it names."""
    needs: Literal["loss", "reply", "label", "margin"] = "reply"
    is_share: bool = True
    """Scores lie from 0 to 1."""
    lower_is_better: bool = False
    about: Callable[[Row], bool] | None = None
    """Whether it is about a row's last reply. An eval then looks at every such turn of a conversation, and no other."""
    trivially_met: bool = False
    """A fixed reply can get its best value whatever the rows are, so a gate does not ask a model to beat that."""
    version: int = 1
    """Raise it when verdicts were wrong: stored scores are made again, and models that it rewarded get a notice."""
    reward_version: int = 1
    """Raise it when only what it paid as a reward was wrong: models get the notice, and stored scores stay."""
    prepare: Callable[[], object] | None = None
    """Called once before the first row and outside its `timeout`, to import a large library."""

    def reward(self, prediction: Prediction, weight: float, **options: Any) -> float:
        """Return its score as a reward of that weight, under which a reply that says nothing gets the worst."""
        score = self.score(prediction, **options)
        if not prediction.says_nothing:
            return score
        if weight < 0 and not self.is_share:
            raise Unscorable("said_nothing")  # no count is the worst, so it ties with the worst of its group
        return float(weight < 0)

    @property
    def options(self) -> list[str]:
        return list(inspect.signature(self.score).parameters)[1:]
