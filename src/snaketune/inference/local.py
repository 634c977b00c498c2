"""A model that runs here, on the fast generator. It is loaded when the first reply is lacking."""

from pathlib import Path
from typing import Any

import numpy as np

from snaketune.compute import suitability
from snaketune.data.records import Row
from snaketune.hub import pins
from snaketune.inference import engine, frozen_model
from snaketune.inference.cache import Entry, Forgetful, ReplyCache
from snaketune.inference.client import Answer, ChatSession, Decoding, Keep, ModelClient, Question, Request
from snaketune.inference.engine import sampling
from snaketune.inference.local_session import LocalSession
from snaketune.models import hardware, loading
from snaketune.models.resolved import ResolvedModel
from snaketune.system import hashes
from snaketune.terminal import Progress
from snaketune.tokens import added, templates
from snaketune.tokens.encoding import Encoder
from snaketune.tokens.prepare import context_length
from snaketune.tokens.replies import Reader
from snaketune.tokens.store import Tokens

DECIDING = ("*.safetensors", "*.bin", "*.py", "config.json", "adapter_config.json")
PIECES = 4096
"""Tokenized turns that are remembered."""
MALFORMED = "malformed"
"""The reply spells out a control token, so it could not be trained on."""


class LocalClient(ModelClient):
    def __init__(
        self, model: ResolvedModel, trained: bool, features: list[str], weights: loading.Weights | None = None
    ) -> None:
        """Without `trained`, it is the model's start. `weights`, such as a release's, take the place of its own."""
        self.weights = weights = weights or (loading.trained_weights if trained else loading.starting_weights)(model)
        self.context = context_length(weights.folder) or 2**31
        self.tokenizer, limit = tokenizer_for(model, trained, features), model.spec.setting("max_length")
        self.encoder = Encoder(
            self.tokenizer, limit or self.context, model.spec.train_on, added.reserved_by(weights.folder)
        )
        self.reader = Reader(self.encoder, loading.stops_of(weights))
        files = [_contents(folder) for folder in (weights.folder, weights.adapter) if folder]
        identity, device = [files, weights.quantized, self.reader.stops], hardware.for_evaluation()
        self.cache = ReplyCache([*identity, device.device.type, str(device.dtype)])
        self.cache.take_over(identity)
        self.model: Any = None
        self.share = False

    def load(self, sample: list[Tokens]) -> Any:
        """Shared prefixes are tried on the sample."""
        if self.model is None:
            self.model = frozen_model.load(self.weights, hardware.for_evaluation())
            self.share = suitability.shares_prefixes(self.model, sample)
        return self.model

    @property
    def place(self) -> str:
        return str(hardware.for_evaluation())

    @property
    def parameters(self) -> int:
        return frozen_model.size(self.model)

    def prompt_of(self, question: Question) -> tuple[list[int], int]:
        if len(self.encoder.pieces.prompts) > PIECES:
            self.encoder.pieces.load((), ())
        prompt = question.prompt or self.encoder.prompt(question.row, 1)[0]
        return prompt, max(1, min(question.limit, self.context - len(prompt)))

    def fetch(self, requests: list[Request], decoding: Decoding, keep: Keep, cached: int) -> None:
        prompts, limits = [each.prompt for each in requests], [each.limit for each in requests]
        model = self.load([Tokens(np.array(prompt), np.zeros(0)) for prompt in prompts[:2]])
        progress = None if self.quiet else Progress("replies", sum(map(len, prompts)) + sum(limits), as_share=True)
        sampler = self.sampler(decoding, [(each.seed,) for each in requests])
        replies, stops = [list[int]() for _ in requests], self.reader.stops

        def heard(row: int, new: list[int]) -> None:
            (ids := replies[row]).extend(new)
            if new and (ids[-1] in stops or len(ids) >= limits[row]):
                keep(requests[row], {"ids": ids}, len(ids), ids[-1] in stops)

        families, advance = [each.family for each in requests], progress.advance if progress else lambda _: None
        engine.generate(model, prompts, limits, stops, self.share, advance, sampler, heard, families)

    def sampler(self, decoding: Decoding, seeds: list[tuple[int]]) -> sampling.Sampler | None:
        settings = sampling.Settings(decoding.temperature, top_p=decoding.top_p)
        return sampling.Sampler(settings, seeds) if decoding.temperature else None

    def talk(self, decoding: Decoding, turns: int, episodes: int) -> ChatSession:
        return LocalSession(self, decoding, turns, episodes)

    def read(self, request: Request, entry: Entry, row: Row) -> Answer:
        reply = self.reader.read(request.prompt, entry["ids"], row)
        stray = reply.stopped and self.encoder.control.search(reply.content + reply.reasoning)
        return Answer(reply, entry["ids"], len(request.prompt), MALFORMED if stray else "")


class TrainingClient(LocalClient):
    """A model in training, whose weights no cache knows."""

    quiet = True

    def __init__(self, model: Any, share: bool, reader: Reader, context: int, settings: Any = None) -> None:
        """`settings` are GRPO's, for sampling."""
        self.model, self.share, self.context, self.settings = model, share, context, settings
        self.reader, self.encoder, self.cache = reader, reader.encoder, Forgetful()

    def sampler(self, decoding: Decoding, seeds: list[tuple[int]]) -> sampling.Sampler | None:
        return sampling.Sampler(self.settings, seeds) if decoding.temperature else None


def _contents(folder: Path) -> dict[str, str]:
    """The Hub's cache names each file by its hash."""
    files = {file.name: file.resolve() for pattern in DECIDING for file in folder.glob(pattern)}
    return {name: file.name if file.parent.name == "blobs" else hashes.of_file(file) for name, file in files.items()}


def tokenizer_for(model: ResolvedModel, trained: bool, features: list[str]) -> Any:
    """A model's own saved template. Its start is given the one that the model chose, so both read the same prompts."""
    spec, saved = model.spec, model if trained else model.parent
    tokenizer = templates.load_tokenizer(
        saved.folder if saved else pins.tokenizer_folder(model.base), model.trusts_code
    )
    if not trained:  # it has no embedding for a token that is really new, and reads that as its letters
        known = {token.content for token in tokenizer.added_tokens_decoder.values()}
        added.add(tokenizer, model.name, [token for token in spec.new_tokens if token in known], ())
    if not trained and (not spec.parent or spec.template or spec.template_options):
        reasons = "reasoning" in features
        tokenizer.chat_template = templates.choose(tokenizer, spec.template, spec.template_options, reasons, [])
    tokenizer.chat_template = templates.covering(tokenizer, tokenizer.chat_template, features, [])
    return tokenizer
