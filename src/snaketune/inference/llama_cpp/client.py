"""A GGUF file behind the interface over tokens. It reads the tokens that training made, as the model itself does.

llama.cpp takes no tokens beside images, and scales and marks images in its own way. So a prompt that has some goes as
the text that llama.cpp makes of the chat request, and the score is of what a client would get.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from snaketune.data.images import files, pixels
from snaketune.data.images.content import images_in
from snaketune.data.messages import Completion
from snaketune.data.records import Row
from snaketune.data.rows import before_last_reply
from snaketune.inference import saved_model
from snaketune.inference.cache import ReplyCache
from snaketune.inference.decision import Decision
from snaketune.inference.endpoint import openai_format
from snaketune.inference.llama_cpp import grammar, programs
from snaketune.inference.llama_cpp.server import GrowingServer, LlamaServer, Prompt, UndecodableReply
from snaketune.inference.local import LocalClient
from snaketune.inference.request import GREEDY, Request, SamplingParams
from snaketune.inference.token_model import Advance, OnTokens
from snaketune.models.resolved import ResolvedModel
from snaketune.system import hashes
from snaketune.terminal import Progress, say
from snaketune.tokens import image_ids
from snaketune.tokens.encoding import Encoder
from snaketune.tokens.store import Tokens


def gguf_client(
    file: Path, servers: GrowingServer, model: ResolvedModel, trained: bool, features: list[str]
) -> LocalClient:
    """Make the client that evals use for `model`, with its GGUF file in the place of its weights."""
    weights = saved_model.weights_for(model, trained)
    reader = saved_model.reader_for(model, trained, features, weights, model.spec.setting("max_length"))
    seen_by = [hashes.of_file(each.file, ours=True) for each in filter(None, [servers.projector])]
    cache = ReplyCache([hashes.of_file(file, ours=True), programs.BUILD, reader.stops, *seen_by])
    decision = Decision.read(model.calibration) if trained else None
    decision = decision and replace(decision, abstain_below=None)  # llama.cpp ships without it
    on = GgufModel(servers, reader.encoder)
    return LocalClient(on, reader, saved_model.context_for(weights), cache, decision=decision)


class GgufModel:
    """A `TokenModel` that llama.cpp's server runs. It decodes greedily."""

    device, parameters, is_reward_model = "llama.cpp", 0, False

    def __init__(self, servers: GrowingServer, encoder: Encoder) -> None:
        self.servers, self.encoder = servers, encoder

    def load(self, sample: Sequence[Tokens] = ()) -> None:
        """Do nothing: a server starts when the context that it needs is known."""

    def generate(
        self,
        requests: Sequence[Request],
        params: SamplingParams,
        stops: Sequence[int],
        on_tokens: OnTokens = lambda *_: None,
        quiet: bool = True,
    ) -> list[Completion]:
        """Generate in the order of the prompts' tokens, since the server keeps the prefix shared with the last."""
        assert params == GREEDY
        progress, made = None if quiet else Progress("replies", len(requests)), dict[int, Completion]()
        server = self.servers.fitting(max((len(each.prompt) + each.max_tokens for each in requests), default=0))
        for number, request in sorted(enumerate(requests), key=lambda each: each[1].prompt):
            prompt = _as_requested(server, request.row) if image_ids.has_any(request.prompt) else request.prompt
            try:
                if request.grammar:
                    ids, log_prob = server.held(
                        prompt, request.max_tokens, grammar.fields(request.grammar.spec), stops[0]
                    )
                else:
                    ids, log_prob = server.greedy(prompt, request.max_tokens), None
            except UndecodableReply:
                say("warning: llama.cpp drops a reply whose bytes are no text, which counts as empty and cut off")
                ids, log_prob = [], None
            ids = ids[: next((at + 1 for at, token in enumerate(ids) if token in stops), None)]
            made[number] = Completion(ids=ids, stopped=bool(ids) and ids[-1] in stops, log_prob=log_prob)
            on_tokens(number, made[number], True)
            if progress:
                progress.advance()
        return [made[number] for number in range(len(requests))]

    def log_probs(self, sequences: Sequence[Tokens], advance: Advance = lambda _: None) -> np.ndarray:
        found = []
        for ids, trained in ((each.ids.tolist(), each.trained) for each in sequences):
            server = self.servers.fitting(len(ids))
            places = np.flatnonzero(trained)
            found.append(sum(server.log_prob(self._before(server, ids[:at]), ids[at]) for at in places))
            advance(1)
        return np.array(found)

    def _before(self, server: LlamaServer, ids: list[int]) -> Prompt:
        """Spell the tokens before one that is scored. The server adds the BOS token to a text."""
        if not image_ids.has_any(ids) or not self.encoder.images:
            return ids
        added = server.call("/tokenize", {"content": "", "add_special": True})["tokens"]
        text = self.encoder.images.as_text(ids[len(added) :], server.call("/props")["media_marker"])
        return _with_images(text, image_ids.names_in(ids))


def _as_requested(server: LlamaServer, row: Row) -> Prompt:
    request = openai_format.prompt(row)
    text = server.rendered(request | {"messages": openai_format.with_image_data(request["messages"])})
    return _with_images(text, images_in(before_last_reply(row)))


def _with_images(text: str, names: list[str]) -> Prompt:
    data = [pixels.as_data_uri(files.read(name)).partition(",")[2] for name in names]
    return {"prompt_string": text, "multimodal_data": data}
