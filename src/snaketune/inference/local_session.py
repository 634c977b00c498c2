"""A local model's side of episodes, on the fast generator."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from snaketune.data.records import Row
from snaketune.errors import BadRow
from snaketune.inference.client import Answer, ChatSession, Decoding, Question, Request, unasked
from snaketune.inference.engine import decode_options, dialogues
from snaketune.tokens.store import Tokens

if TYPE_CHECKING:
    from snaketune.inference.local import LocalClient


class LocalSession(ChatSession):
    """Each episode keeps its keys and values between turns, and joins the others whenever it is ready."""

    is_batched = True

    def __init__(self, client: "LocalClient", decoding: Decoding, turns: int, episodes: int) -> None:
        super().__init__(lambda questions: client.ask(questions, decoding))
        self.client, self.decoding, self.size, self.call_mark = (
            client,
            decoding,
            (turns, episodes),
            client.reader.call_mark,
        )
        self.slots: dialogues.Dialogues | None = None
        self.ready: dict[int, Answer] = {}
        self.asked: dict[Any, tuple[Request, Row]] = {}
        self.callback(setattr, self, "slots", None)
        self.callback(setattr, client, "quiet", client.quiet)
        client.quiet = True
        client.cache.refresh()

    def tokens(self, row: Row, is_first: bool) -> list[int]:
        encoder = self.client.encoder
        if is_first:
            return encoder.prompt(row, 0)[0]
        return encoder.for_row(row).next_turn(row["prompt"], row.get("tools"))

    def ask(self, questions: dict[int, Question]) -> None:
        client, lacking = self.client, dict[int, Request]()
        for number, request in zip(questions, client.requests(list(questions.values()), self.decoding), strict=True):
            if isinstance(request, BadRow):
                self.ready[number] = unasked(request)
            elif entry := client.cache.get(request.key, request.limit):
                self.ready[number] = client.answer(request, entry, questions[number].row)
            else:
                lacking[number] = request
        if lacking and not self.slots:
            self._open([dialogues.SlotTurn(n, each.prompt, questions[n].limit) for n, each in lacking.items()])
        if self.slots:
            self.asked |= {number: (request, questions[number].row) for number, request in lacking.items()}
            with torch.no_grad():
                self.slots.ask(
                    [dialogues.SlotTurn(n, each.prompt, each.limit, each.seed) for n, each in lacking.items()]
                )
        else:
            super().ask({number: questions[number] for number in lacking})

    @torch.no_grad()
    def _open(self, first: list[dialogues.SlotTurn]) -> None:
        client, prompts = self.client, [each.prompt for each in first]
        model = client.load([Tokens(np.array(prompt), np.zeros(0)) for prompt in prompts[:2]])
        if dialogues.suit(model, client.share, prompts):
            self.enter_context(decode_options.merging(model, decode_options.ways_of(model, prompts)))
            sampler = client.sampler(self.decoding, [])
            self.slots = dialogues.Dialogues(model, first, client.reader.stops, sampler, *self.size)

    @property
    def busy(self) -> int:
        return len(self.ready) + (self.slots.busy if self.slots else super().busy)

    def listen(self) -> dict[int, Answer]:
        (found, self.ready), client = (self.ready, {}), self.client
        if found or not self.slots:
            return found or super().listen()
        with torch.no_grad():
            replies: dict[Any, list[int]] = self.slots.advance()
        for number, ids in replies.items():
            request, row = self.asked.pop(number)
            entry = client.cache.put(request.key, request.limit, {"ids": ids}, len(ids), ids[-1] in client.reader.stops)
            found[number] = client.answer(request, entry, row)
        return found

    def forget(self, episode: int) -> None:
        if self.slots:
            self.slots.forget(episode)
