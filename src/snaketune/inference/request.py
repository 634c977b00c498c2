"""What a model is asked for: a request, and the parameters by which its tokens are sampled."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from snaketune.data.messages import Message
from snaketune.data.output.spec import OutputSpec
from snaketune.data.records import Row

GREEDY_BELOW = 1e-5
"""A lower temperature would overflow the logits, and could change no choice."""


class SamplingParams(NamedTuple):
    """How each token is chosen, under vLLM's names. The defaults take the likeliest."""

    temperature: float = 0
    top_p: float = 1
    seed: int = 0
    """Of the run. Each request derives its own from it."""
    top_k: int = 0
    min_p: float = 0
    repetition_penalty: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0
    logit_bias: Mapping[int, float] = {}
    stop: Sequence[str] = ()
    """Strings that end a reply, which then leaves them out."""
    logprobs: int | None = None
    """If given, each token comes with its log-probability, and with so many of the likeliest."""

    @property
    def is_greedy(self) -> bool:
        return self.temperature < GREEDY_BELOW

    @property
    def extras(self) -> dict[str, Any]:
        """The parameters that are set, beyond the three that every client takes."""
        usual, given = SamplingParams(self.temperature, self.top_p, self.seed)._asdict(), self._asdict()
        return {name: value for name, value in given.items() if value != usual[name]}


GREEDY = SamplingParams()


class Request(NamedTuple):
    """A request for one reply: a row's last, or the next where it has none."""

    row: Row
    max_tokens: int
    sample: int = 0
    """Tells apart several replies to one prompt."""
    prefix_group: Hashable = None
    """Requests of one group share a long prefix, and so are computed together."""
    prompt: Any = None
    """What the model is given: token ids, or an endpoint's messages and tools. By default it is made from the row."""
    seed: tuple[int, ...] = ()
    """Of this reply's random stream. By default it comes from the key, and so not from a place in a batch."""
    skip_special_tokens: bool = False
    """Leaves stray control tokens out of a local model's content and reasoning."""
    schema: dict[str, Any] | None = None
    """A JSON schema that an endpoint is asked to follow. A server may ignore it, so it is not in the key."""
    server_messages: dict[int, Message] | None = None
    """An endpoint's own earlier replies as it sent them, by their places in the prompt. They are not in the key."""
    output: OutputSpec | None = None
    """What a local model's reply may be, in place of what its client holds all replies to."""
    grammar: Any = None
    """That `output` over the model's tokens. The client makes it."""
    key: str = ""
    """Finds the reply in the cache. The client makes it."""
