"""What a metric is."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from snaketune.data.messages import Message, Reply
from snaketune.data.records import Row

NOT_APPLICABLE = "not_applicable"
"""The cause for a row that a metric is not about, which needs no warning."""
NOT_FINITE = "not_finite"
"""The cause for NaN or an infinity. It stops training, and leaves an evaluation's metric without a value."""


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

    def take(self, ids: list[int], reply: Reply) -> None:
        self.ids = ids
        self.reply, self.reasoning, self.tool_calls, self.text, self.stopped = reply

    @property
    def message(self) -> Message:
        return Reply(self.reply, self.reasoning, self.tool_calls, self.text, self.stopped).message

    @property
    def said(self) -> str:
        """For a reader that takes text only. Calls are text only as the model wrote them."""
        return self.text if self.tool_calls else self.reply

    @property
    def answer(self) -> str:
        """The content, less any reasoning in tags that the model's template does not know."""
        return without_reasoning(self.reply)


def finite(score: float) -> float | str:
    return float(score) if math.isfinite(score) else NOT_FINITE


def without_reasoning(text: str) -> str:
    return text.rpartition("</think>")[2].strip()


class Unscorable(Exception):
    """No answer could be right for this row. It is counted apart under the name given, and not in `n`."""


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

    @property
    def options(self) -> list[str]:
        return list(inspect.signature(self.score).parameters)[1:]
