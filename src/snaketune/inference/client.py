"""What is asked of a model and what comes back, whichever kind of model it is."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from typing import Any, NamedTuple

from snaketune.data.messages import Message, Reply
from snaketune.data.records import Row
from snaketune.errors import BadRow
from snaketune.inference.cache import Entry, ReplyCache
from snaketune.system import hashes
from snaketune.tokens.encoding import TOO_LONG

CUT_OFF, EMPTY, REFUSED, REJECTED = "cut_off", "empty", "refused", "rejected"
"""The model `refused` to answer; its server `rejected` the request."""
UNASKED = ("too_long", "skipped", REJECTED)
UNKEPT = "unkept"
"""Marks an entry that serves this once, and does not go into the cache."""
NO_REPLY = Reply("", "", [], "", False)


class Decoding(NamedTuple):
    temperature: float = 0
    top_p: float = 1
    seed: int = 0


GREEDY = Decoding()


class Question(NamedTuple):
    row: Row
    """It is asked for its last reply, or where it has none for one."""
    limit: int
    sample: int = 0
    family: Hashable = None
    """Questions of one family share a long prefix."""
    prompt: list[int] | None = None
    """Its tokens, where the caller has made them."""
    schema: dict[str, Any] | None = None
    """A JSON schema that an endpoint is asked to follow. A server may ignore it, so it is not in the reply's key."""
    sent: dict[int, Message] | None = None
    """An endpoint's own earlier replies as it sent them, by their places in the prompt. They are not in the key."""


class Answer(NamedTuple):
    reply: Reply
    ids: list[int]
    """An endpoint gives their number only, so there they are zeros."""
    prompt_tokens: int
    fault: str = ""
    """Why the reply is not a whole one."""
    detail: str = ""
    sent: Message | None = None
    """An endpoint's message, as it came."""


class Request(NamedTuple):
    key: str
    prompt: Any
    """Tokens, or messages and tools."""
    limit: int
    family: Hashable
    schema: dict[str, Any] | None = None
    sent: dict[int, Message] | None = None

    @property
    def seed(self) -> int:
        """From the prompt, the settings and the sample's number, and not from a place in a batch."""
        return int(self.key[:16], 16)


Keep = Callable[[Request, Entry, int | None, bool], None]
"""Takes a reply, its length and whether it ended, at once."""


class ModelClient:
    cache: ReplyCache
    quiet = False
    """The caller asks in parts, and shows the progress of the whole."""
    cached = 0
    """The questions so far that cost nothing."""

    def ask(self, questions: Sequence[Question], decoding: Decoding = GREEDY) -> list[Answer]:
        """An answer for each, in order. Equal questions are asked once, and none that was ever answered."""
        requests, found = list(self.requests(questions, decoding)), dict[tuple[str, int], Entry]()

        def keep(request: Request, entry: Entry, tokens: int | None, stopped: bool) -> None:
            if self.cache.since and not stopped:  # or the reply that the user forced away could return
                self.cache.drop(request.key)
            if UNKEPT not in entry:
                entry = self.cache.put(request.key, request.limit, entry, tokens, stopped)
            found[request.key, request.limit] = entry

        lacking = self._lacking(requests, found)
        self.cached += sum(isinstance(each, Request) and (each.key, each.limit) in found for each in requests)
        if lacking:
            with self.turn():
                if lacking := self._lacking(requests, found):
                    self.fetch(lacking, decoding, keep, len(found))
        return [
            unasked(request)
            if isinstance(request, BadRow)
            else self.answer(request, found[request.key, request.limit], question.row)
            for question, request in zip(questions, requests, strict=True)
        ]

    def answer(self, request: Request, entry: Entry, row: Row) -> Answer:
        found = self.read(request, entry, row)
        empty = not found.reply.content.strip() and not found.reply.tool_calls
        return found._replace(fault=found.fault or (CUT_OFF if not found.reply.stopped else EMPTY if empty else ""))

    def talk(self, decoding: Decoding, turns: int, episodes: int) -> "ChatSession":
        """For so many episodes at once, of so many turns at most."""
        return ChatSession(lambda questions: self.ask(questions, decoding))

    def unanswered(self, questions: Sequence[Question], decoding: Decoding = GREEDY) -> set[tuple[str, int]]:
        """The calls that `ask` would make. It makes none."""
        return {(each.key, each.limit) for each in self._lacking(list(self.requests(questions, decoding)), {})}

    def requests(self, questions: Sequence[Question], decoding: Decoding) -> Iterator[Request | BadRow]:
        for question in questions:
            try:
                prompt, limit = self.prompt_of(question)
            except BadRow as fault:
                yield fault
                continue
            drawn = [*map(float, decoding), question.sample] if decoding.temperature else []
            key = hashes.of_value([prompt, drawn])
            yield Request(key, prompt, limit, question.family, question.schema, question.sent)

    def _lacking(self, requests: list[Request | BadRow], found: dict[tuple[str, int], Entry]) -> list[Request]:
        """Adds to `found`."""
        self.cache.refresh()
        distinct = {(each.key, each.limit): each for each in requests if isinstance(each, Request)}
        found |= {key: entry for key, each in distinct.items() if key not in found and (entry := self.stored(each))}
        return [request for key, request in distinct.items() if key not in found]

    def stored(self, request: Request) -> Entry | None:
        return self.cache.get(request.key, request.limit)

    def turn(self) -> AbstractContextManager[Any]:
        """Held while replies are fetched."""
        return nullcontext()

    def prompt_of(self, question: Question) -> tuple[Any, int]:
        """What the model is given, and the longest reply that then fits."""
        raise NotImplementedError

    def fetch(self, requests: list[Request], decoding: Decoding, keep: Keep, cached: int) -> None:
        raise NotImplementedError

    def read(self, request: Request, entry: Entry, row: Row) -> Answer:
        raise NotImplementedError


def unasked(fault: BadRow) -> Answer:
    return Answer(NO_REPLY, [], 0, "too_long" if fault.cause == TOO_LONG else "skipped", str(fault))


class ChatSession(ExitStack):
    """The model's side of episodes that are under way, each by its number. This one answers all that wait at once."""

    call_mark = "<tool_call>"
    is_batched = False
    """Replies are computed together, so their rounding depends on which of them share a batch."""

    def __init__(self, answer: Callable[[list[Question]], list[Answer]]) -> None:
        super().__init__()
        self.answer, self.waiting = answer, dict[int, Question]()

    def tokens(self, row: Row, is_first: bool) -> list[int] | None:
        """Of the row's prompt, if the model's are known."""
        return None

    def ask(self, questions: dict[int, Question]) -> None:
        self.waiting |= questions

    @property
    def busy(self) -> int:
        """The replies that `listen` would work on."""
        return len(self.waiting)

    def listen(self) -> dict[int, Answer]:
        """Works for a while, and returns the replies that are whole."""
        waiting, self.waiting = self.waiting, {}
        return dict(zip(waiting, self.answer(list(waiting.values())), strict=True)) if waiting else {}

    def forget(self, episode: int) -> None:
        """It is over."""
