"""The client of a model that runs here. It tokenizes each row by the chat template, and parses the tokens that come."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from snaketune.data.messages import Completion
from snaketune.data.records import Row
from snaketune.errors import BadRow
from snaketune.inference import unbatched
from snaketune.inference.cache import Entry, NoCache, ReplyCache
from snaketune.inference.client import ChatSession, ModelClient, Store, unasked
from snaketune.inference.decision import Decision
from snaketune.inference.engine import decode_options, dialogues
from snaketune.inference.engine.sampling import sampler_for
from snaketune.inference.grammar import Grammars
from snaketune.inference.request import Request, SamplingParams
from snaketune.inference.token_model import TokenModel
from snaketune.inference.torch_model import TorchModel
from snaketune.tokens import image_ids
from snaketune.tokens.replies import ReplyParser

PIECES = 4096
"""Tokenized turns that are remembered."""
MALFORMED = "malformed"
"""The reply spells out a control token, so it could not be trained on."""


class LocalClient(ModelClient):
    """A `TokenModel` behind its chat template."""

    def __init__(
        self,
        model: TokenModel,
        reader: ReplyParser,
        context: int,
        cache: ReplyCache | None = None,
        quiet: bool = False,
        decision: Decision | None = None,
    ) -> None:
        """`context` bounds a prompt and its reply together. Without a `cache` nothing is written to disk."""
        self.decision, self.grammars = decision, Grammars(reader)
        self.model, self.reader, self.context = model, reader, context
        self.encoder, self.tokenizer = reader.encoder, reader.encoder.tokenizer
        self.cache, self.quiet = cache or NoCache(), quiet

    def encode(self, request: Request) -> Request:
        if len(self.encoder.pieces.prompts) > PIECES:
            self.encoder.pieces.load((), ())
        prompt = request.prompt or self.encoder.prompt(request.row, 1)[0]
        if output := request.output or (self.decision and self.decision.output):
            grammar, limit = self.grammars.for_row(output, request.row), request.max_tokens
            request = request._replace(grammar=grammar, max_tokens=min(limit, grammar.longest or limit))
        return request._replace(prompt=prompt, max_tokens=max(1, min(request.max_tokens, self.context - len(prompt))))

    def key_of(self, prompt: list[int]) -> Any:
        images = self.encoder.images if image_ids.has_any(prompt) else None
        return [image_ids.for_key(prompt), images.key] if images else prompt

    def fetch(self, requests: list[Request], params: SamplingParams, store: Store, cached: int) -> None:
        def store_if_ended(number: int, made: Completion, ended: bool) -> None:
            if ended:
                store(requests[number], _entry(made.ids, made.log_prob), len(made.ids), made.stopped)

        self.model.generate(requests, params, self.reader.stops, store_if_ended, self.quiet)

    def parse(self, request: Request, entry: Entry) -> Completion:
        found = self.reader.read(request.prompt, entry["ids"], request.row, not request.skip_special_tokens)
        stray = found.stopped and self.encoder.control.search(found.content + found.reasoning)
        found = found._replace(fault=MALFORMED if stray else "", log_prob=entry.get("log_prob"))
        if request.grammar:  # what the template writes round the content is no part of a label
            found = found._replace(content=found.content.strip())
        return self.decision.applied(found) if self.decision and not request.output else found

    def session(self, params: SamplingParams, turns: int, episodes: int) -> ChatSession:
        return LocalSession(self, params, turns, episodes)

    def stream(
        self,
        request: Request,
        params: SamplingParams,
        on_text: Callable[[str, str], None] | None = None,
        check: Callable[[], None] = lambda: None,
    ) -> Completion:
        """Generate one reply, past the cache, and give `on_text` its reasoning and content so far after each token.

        `check` is called as often, and may raise to abandon the reply.
        """
        if isinstance(prepared := self.prepare(request, params), BadRow):
            return unasked(prepared)
        if self.decision and self.decision.abstain_below and not request.output:
            on_text = None  # a label cannot be taken back

        def on_tokens(_: int, made: Completion, ended: bool) -> None:
            check()
            if params.stop and not made.stopped:
                text = self.tokenizer.decode(made.ids)
                if places := [text.index(stop) for stop in params.stop if stop in text]:
                    raise _StopString(made, text[: min(places)])
            if on_text and not made.stopped:
                on_text(*self._settled(prepared, made.ids, params.stop))

        try:
            (made,) = self.model.generate([prepared], params, self.reader.stops, on_tokens)
            entry = _entry(made.ids, made.log_prob)
        except _StopString as stop:
            made, entry = stop.made, {"ids": [*self.encoder.pieces.reply(stop.before), self.reader.stops[0]]}
        return self.completion(prepared, entry)._replace(ids=made.ids, logprobs=made.logprobs)

    def _settled(self, request: Request, ids: list[int], stop: Sequence[str]) -> tuple[str, str]:
        """Return the reasoning and content so far, less what may yet become a mark or one of the `stop` strings."""
        reasoning, content = self.reader.so_far(request.prompt, ids, request.row)
        if (
            content and not request.row.get("tools") and not request.grammar
        ):  # a reply that cannot have calls keeps its first spaces
            whole = self.reader.read(request.prompt, ids).content
            content = whole[: len(whole) - len(whole.lstrip())] + content
        held = max(map(len, stop), default=1) - 1
        if content:
            return reasoning, content[: max(0, len(content) - held)]
        return reasoning[: max(0, len(reasoning) - held)].rstrip(), ""


def _entry(ids: list[int], log_prob: float | None) -> Entry:
    return {"ids": ids} | ({} if log_prob is None else {"log_prob": log_prob})


class _StopString(Exception):
    """Ends a reply whose text has reached one of its `stop` strings."""

    def __init__(self, made: Completion, before: str) -> None:
        self.made, self.before = made, before


class LocalSession(ChatSession):
    """Keeps each episode's KV cache between turns, if the model allows. An episode joins the batch when it is ready."""

    is_batched = True

    def __init__(self, client: LocalClient, params: SamplingParams, turns: int, episodes: int) -> None:
        super().__init__(partial(client.generate, params=params))
        self.client, self.params, self.turns, self.episodes = client, params, turns, episodes
        self.call_mark = client.reader.call_mark
        self.slots: dialogues.Dialogues | None = None
        self.ready: dict[int, Completion] = {}
        self.running: dict[Any, Request] = {}
        self.callback(setattr, self, "slots", None)
        self.callback(setattr, client, "quiet", client.quiet)
        client.quiet = True
        client.cache.refresh()

    def prompt_ids(self, row: Row, is_first: bool) -> list[int]:
        encoder = self.client.encoder
        if is_first:
            return encoder.prompt(row, 0)[0]
        return encoder.for_row(row).next_turn(row["prompt"], row.get("tools"))

    @torch.no_grad()
    def submit(self, requests: dict[int, Request]) -> None:
        client, missing = self.client, dict[int, Request]()
        for number, request in requests.items():
            if isinstance(prepared := client.prepare(request, self.params), BadRow):
                self.ready[number] = unasked(prepared)
            elif entry := client.cached(prepared):
                self.ready[number] = client.completion(prepared, entry)
            else:
                missing[number] = prepared
        pictured = {number for number, each in missing.items() if image_ids.has_any(each.prompt)}
        super().submit({number: requests[number] for number in pictured})  # each of their turns is prefilled whole
        missing = {number: each for number, each in missing.items() if number not in pictured}
        if missing and not self.slots:
            self._open({n: each._replace(max_tokens=requests[n].max_tokens) for n, each in missing.items()})
        if self.slots:
            self.running |= missing
            self.slots.ask(_slot_turns(missing))
        else:
            super().submit({number: requests[number] for number in missing})

    def _open(self, first: dict[int, Request]) -> None:
        """Make slots for episodes that begin like the `first`, if the model can keep a KV cache between turns."""
        model, prompts = self.client.model, [each.prompt for each in first.values()]
        if not isinstance(model, TorchModel) or unbatched.is_needed(self.params) or self.client.decision:
            return
        model.load_for(list(first.values()))
        if dialogues.supported(runner := model.runner, prompts):
            kept = self.enter_context(
                decode_options.weights(runner, decode_options.choose(runner, prompts), model.kept)
            )
            sampler, stops = sampler_for(self.params, []), self.client.reader.stops
            self.slots = dialogues.Dialogues(
                runner, _slot_turns(first), stops, sampler, self.turns, self.episodes, kept
            )

    @property
    def busy(self) -> int:
        return len(self.ready) + (self.slots.busy if self.slots else 0) + super().busy

    @torch.no_grad()
    def step(self) -> dict[int, Completion]:
        (found, self.ready), client = (self.ready, {}), self.client
        if found or self.waiting or not self.slots:
            return found or super().step()
        replies: dict[Any, list[int]] = self.slots.advance()
        for number, ids in replies.items():
            request, stopped = self.running.pop(number), ids[-1] in client.reader.stops
            entry = client.cache.put(request.key, request.max_tokens, {"ids": ids}, len(ids), stopped)
            found[number] = client.completion(request, entry)
        return found

    def release(self, episode: int) -> None:
        if self.slots:
            self.slots.forget(episode)


def _slot_turns(requests: dict[int, Request]) -> list[dialogues.SlotTurn]:
    return [dialogues.SlotTurn(number, each.prompt, each.max_tokens, *each.seed) for number, each in requests.items()]
