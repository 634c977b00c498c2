"""The client of a model behind an OpenAI-compatible server."""

import asyncio
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from filelock import FileLock

from snaketune.config.endpoints import Endpoint
from snaketune.data.messages import Completion, Message
from snaketune.data.unread_keys import UnreadKeys
from snaketune.inference.cache import Entry, ReplyCache
from snaketune.inference.client import REJECTED, ChatSession, ModelClient, Store
from snaketune.inference.endpoint import forcing, openai_format, responses, server_identity
from snaketune.inference.endpoint.connection import KnownServer
from snaketune.inference.endpoint.faults import Fault, printable
from snaketune.inference.endpoint.retries import RequestBatch
from snaketune.inference.request import GREEDY, Request, SamplingParams
from snaketune.terminal import count, say


class EndpointClient(ModelClient):
    def __init__(self, name: str, endpoint: Endpoint) -> None:
        self.server, self.cache = (
            KnownServer(name, endpoint),
            ReplyCache(server_identity.identity(endpoint), forcing.since()),
        )
        self.unread, self.named = UnreadKeys(), 0

    def generate(self, requests: Sequence[Request], params: SamplingParams = GREEDY) -> list[Completion]:
        assert not params.extras, "an endpoint takes those from its `options`"
        made = super().generate(requests, params)
        if len(self.unread.counts) > self.named:
            self.named = len(self.unread.counts)
            say(f"warning: the replies of {self.server.name} have fields that are not read: {self.unread.describe()}")
        return made

    def session(self, params: SamplingParams, turns: int, episodes: int) -> ChatSession:
        return _EndpointSession(self, params)

    def lock(self) -> AbstractContextManager[Any]:
        """Let one stage ask at a time, so two never pay for one reply, and `concurrency` holds for the whole run."""
        self.cache.folder.mkdir(parents=True, exist_ok=True)
        return FileLock(self.cache.folder / "lock")

    def encode(self, request: Request) -> Request:
        return request._replace(prompt=openai_format.prompt(request.row))

    def cached(self, request: Request) -> Entry | None:
        """Return the cached reply, if it would be kept today. An earlier snaketune kept broken ones too."""
        if not (entry := super().cached(request)):
            return None
        try:
            stopped = self.server.check(request, entry).stopped
        except Fault:
            return None
        if not stopped and entry["finish"] != "length" and entry["fits"] != request.max_tokens:
            return None  # it was stored as whole, for any limit
        self.server.answered = request
        return entry

    def fetch(self, requests: list[Request], params: SamplingParams, store: Store, cached: int) -> None:
        batch = RequestBatch(self.server, requests, params, store)
        asyncio.run(batch.send())
        used = f"{batch.tokens[0]:,} prompt and {batch.tokens[1]:,} reply tokens"
        say(f"asked {self.server.name} {count(batch.made, 'time')}, for {used}; {cached:,} more were in the cache")

    def parse(self, request: Request, entry: Entry) -> Completion:
        if REJECTED in entry:
            return Completion(fault=REJECTED, detail=entry[REJECTED])
        (found, unread), (read, written) = responses.read(entry), entry["tokens"]
        self.unread.add(map(printable, unread))
        message = responses.valid_unicode(entry["message"])
        return found._replace(ids=[0] * written, prompt_tokens=read, server_message=message)


class _EndpointSession(ChatSession):
    """Gives each of an episode's replies back as the server sent it, since some refuse a turn without its signature."""

    def __init__(self, client: EndpointClient, params: SamplingParams) -> None:
        super().__init__(partial(client.generate, params=params))
        self.sent: dict[int, dict[int, Message]] = {}

    def submit(self, requests: dict[int, Request]) -> None:
        super().submit({n: each._replace(server_messages=dict(self.sent.get(n, {}))) for n, each in requests.items()})

    def step(self) -> dict[int, Completion]:
        places = {number: len(each.row.get("prompt", ())) for number, each in self.waiting.items()}
        made = super().step()
        for number, completion in made.items():
            self.sent.setdefault(number, {})[places[number]] = completion.server_message or {}
        return made

    def release(self, episode: int) -> None:
        self.sent.pop(episode, None)
