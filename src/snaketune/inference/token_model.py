"""The interface over token ids: a model that continues prompts and scores sequences. It has no cache and no parser."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from snaketune.data.messages import Completion
from snaketune.inference.request import Request, SamplingParams
from snaketune.tokens.store import Tokens

OnTokens = Callable[[int, Completion, bool], None]
"""Gets a request's number, its completion so far, and whether that has ended. It may raise, to abort them all."""
Advance = Callable[[int], None]


class TokenModel(Protocol):
    is_reward_model: bool

    @property
    def device(self) -> str:
        """Where it runs, for the log."""

    @property
    def parameters(self) -> int:
        """Their number, or 0 if it is not known."""

    def load(self, sample: Sequence[Tokens] = ()) -> None:
        """Get ready now, and not at the first use. Fast paths are tried on the `sample`."""

    def generate(
        self,
        requests: Sequence[Request],
        params: SamplingParams,
        stops: Sequence[int],
        on_tokens: OnTokens = lambda *_: None,
        quiet: bool = True,
    ) -> list[Completion]:
        """Continue each request's `prompt` from its `seed`, up to one of the `stops` or to its `max_tokens`.

        It keeps to the request's `grammar`. The completions have `ids`, `stopped` and log-probabilities, and no text.
        """

    def log_probs(self, sequences: Sequence[Tokens], advance: Advance = lambda _: None) -> np.ndarray:
        """Return, for each sequence, the summed log-probability of its trained tokens."""
