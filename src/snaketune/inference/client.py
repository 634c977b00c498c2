"""The interface over messages: requests in, parsed completions out, through the cache of replies."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

from snaketune.data.messages import Completion
from snaketune.data.records import Row
from snaketune.errors import BadRow
from snaketune.inference.cache import Entry, ReplyCache
from snaketune.inference.request import GREEDY, Request, SamplingParams
from snaketune.system import hashes
from snaketune.tokens.encoding import TOO_LONG

CUT_OFF, EMPTY, REFUSED, REJECTED = "cut_off", "empty", "refused", "rejected"
"""The model `refused` to answer; its server `rejected` the request."""
UNASKED = ("too_long", "skipped", REJECTED)
"""The faults of a request that never reached the model."""
UNCACHED = "uncached"
"""Marks an entry that serves this once, and does not go into the cache."""

Store = Callable[[Request, Entry, int | None, bool], None]
"""Takes a reply as soon as it comes, with its length and whether it ended."""
Found = dict[tuple[str, int], Entry]
"""Replies by their requests' keys and limits."""


class ModelClient(ABC):
    """A model that writes replies, here or behind a server."""

    cache: ReplyCache
    quiet = False
    """The caller sends its requests in parts, and shows the progress of the whole."""
    cache_hits = 0

    def generate(self, requests: Sequence[Request], params: SamplingParams = GREEDY) -> list[Completion]:
        """Return a completion for each request, in order. Equal requests cost one reply, and cached ones none."""
        assert not params.stop and params.logprobs is None, "the cache holds neither; use `stream`"
        prepared, found = [self.prepare(each, params) for each in requests], Found()
        valid = [each for each in prepared if isinstance(each, Request)]

        def store(request: Request, entry: Entry, tokens: int | None, stopped: bool) -> None:
            if self.cache.since and not stopped:  # or the reply that the user forced away could return
                self.cache.drop(request.key)
            if UNCACHED not in entry:
                entry = self.cache.put(request.key, request.max_tokens, entry, tokens, stopped)
            found[request.key, request.max_tokens] = entry

        missing = self._look_up(valid, found)
        self.cache_hits += sum((each.key, each.max_tokens) in found for each in valid)
        if missing:
            with self.lock():
                if missing := self._look_up(missing, found):  # whoever held the lock may have paid for them
                    self.fetch(missing, params, store, len(found))
        return [
            self.completion(each, found[each.key, each.max_tokens]) if isinstance(each, Request) else unasked(each)
            for each in prepared
        ]

    def session(self, params: SamplingParams, turns: int, episodes: int) -> "ChatSession":
        """Open a session for so many episodes at once, of so many turns at most."""
        return ChatSession(partial(self.generate, params=params))

    def uncached(self, requests: Sequence[Request], params: SamplingParams = GREEDY) -> set[tuple[str, int]]:
        """Return the keys and limits of the replies that `generate` would have to fetch. It fetches none."""
        prepared = (self.prepare(each, params) for each in requests)
        missing = self._look_up((each for each in prepared if isinstance(each, Request)), {})
        return {(each.key, each.max_tokens) for each in missing}

    def prepare(self, request: Request, params: SamplingParams) -> Request | BadRow:
        """Return the request with its prompt, key and seed; or why its row gives no prompt."""
        try:
            request = self.encode(request)
        except BadRow as fault:
            return fault
        drawn = [float(params.temperature), float(params.top_p), float(params.seed), request.sample, *request.seed]
        parts = [
            self.key_of(request.prompt),
            drawn if params.temperature else [],
            *([request.grammar.key] if request.grammar else []),
        ]
        key = hashes.of_value([*parts, extras] if (extras := params.extras) else parts)
        return request._replace(key=key, seed=request.seed or (int(key[:16], 16),))

    def key_of(self, prompt: Any) -> Any:
        """Return what stands for a prompt in a cache's key."""
        return prompt

    def completion(self, request: Request, entry: Entry) -> Completion:
        """Parse a stored reply, and name its fault if it is not whole."""
        found = self.parse(request, entry)
        empty = not found.content.strip() and not found.tool_calls
        return found._replace(fault=found.fault or (CUT_OFF if not found.stopped else EMPTY if empty else ""))

    def _look_up(self, requests: Iterable[Request], found: Found) -> list[Request]:
        """Add the cached replies to `found`, and return one of each request that has none."""
        self.cache.refresh()
        distinct = {(each.key, each.max_tokens): each for each in requests}
        found |= {key: entry for key, each in distinct.items() if (entry := self.cached(each))}
        return [request for key, request in distinct.items() if key not in found]

    def cached(self, request: Request) -> Entry | None:
        return self.cache.get(request.key, request.max_tokens)

    def lock(self) -> AbstractContextManager[Any]:
        """Return what is held while replies are fetched."""
        return nullcontext()

    @abstractmethod
    def encode(self, request: Request) -> Request:
        """Return the request with its prompt, and with `max_tokens` lowered to what then fits."""

    @abstractmethod
    def fetch(self, requests: list[Request], params: SamplingParams, store: Store, cached: int) -> None:
        """Get each reply from the model, and `store` it. `cached` counts the others, for the log."""

    @abstractmethod
    def parse(self, request: Request, entry: Entry) -> Completion:
        """Take a stored reply apart."""


def unasked(fault: BadRow) -> Completion:
    """Return the empty completion of a row that gives no prompt."""
    return Completion(fault="too_long" if fault.cause == TOO_LONG else "skipped", detail=str(fault))


class ChatSession(ExitStack):
    """The model's side of episodes that are under way, each by its number. This one answers all that wait at once."""

    call_mark = "<tool_call>"
    is_batched = False
    """Replies are computed together, so their rounding depends on which of them share a batch."""

    def __init__(self, generate: Callable[[list[Request]], list[Completion]]) -> None:
        super().__init__()
        self.generate, self.waiting = generate, dict[int, Request]()

    def prompt_ids(self, row: Row, is_first: bool) -> list[int] | None:
        """Tokenize a turn's prompt, if the model's tokens are known."""
        return None

    def submit(self, requests: dict[int, Request]) -> None:
        """Queue the next turn of each of these episodes."""
        self.waiting |= requests

    @property
    def busy(self) -> int:
        """The number of replies that `step` would work on."""
        return len(self.waiting)

    def step(self) -> dict[int, Completion]:
        """Work for a while, and return the replies that have ended."""
        waiting, self.waiting = self.waiting, {}
        return dict(zip(waiting, self.generate(list(waiting.values())), strict=True)) if waiting else {}

    def release(self, episode: int) -> None:
        """Free what is held for an episode that is over."""
