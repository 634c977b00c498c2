"""What a metric is."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from snaketune.data.records import Row


@dataclass
class Prediction:
    """What a model made of one test row. Only what the evaluation's metrics need is filled in."""

    row: Row
    reference: str | None = None
    """The row's own last reply."""
    reply: str = ""
    stopped: bool = False
    label: str | None = None
    """The likeliest of the test set's distinct replies."""
    loss: float = 0.0
    """The mean over the row's trained tokens."""
    tokens: int = 0


class Unscorable(Exception):
    """No answer could be right for this row. It is counted apart under the name given, and not in `n`."""


@dataclass(frozen=True)
class Metric:
    score: Callable[..., float]
    """Called with a prediction, then those of the evaluation's `options:` that it names."""
    needs: Literal["loss", "reply", "label"] = "reply"
    is_share: bool = True
    """Scores lie from 0 to 1, and higher is better."""

    @property
    def options(self) -> list[str]:
        return list(inspect.signature(self.score).parameters)[1:]
