"""A GGUF file behind the client for replies. It reads the tokens that training made, as the model itself does."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from snaketune.errors import UserError
from snaketune.inference.cache import ReplyCache
from snaketune.inference.client import Decoding, Keep, Request
from snaketune.inference.llama_cpp import programs
from snaketune.inference.llama_cpp.server import Growing
from snaketune.inference.local import LocalClient
from snaketune.models.resolved import ResolvedModel
from snaketune.system import hashes
from snaketune.terminal import Progress, say
from snaketune.tokens.store import Tokens


class LlamaCppClient(LocalClient):
    def __init__(self, file: Path, servers: Growing, model: ResolvedModel, trained: bool, features: list[str]) -> None:
        super().__init__(model, trained, features)
        self.servers, self.model = servers, self
        self.cache = ReplyCache([hashes.of_file(file, ours=True), programs.BUILD, self.reader.stops])

    place, parameters = "llama.cpp", 0

    def summed_log_probs(self, sequences: Sequence[Tokens], advance: Callable[[int], None]) -> np.ndarray:
        found = []
        for ids, trained in ((each.ids.tolist(), each.trained) for each in sequences):
            server = self.servers.fitting(len(ids))
            found.append(sum(server.log_probs(ids[:at], ids[at : at + 1])[0] for at in np.flatnonzero(trained)))
            advance(1)
        return np.array(found)

    def fetch(self, requests: list[Request], decoding: Decoding, keep: Keep, cached: int) -> None:
        """In the order of their tokens, since the server keeps the prefix that a prompt shares with the last."""
        progress, stops = Progress("replies", len(requests)), self.reader.stops
        server = self.servers.fitting(max((len(each.prompt) + each.limit for each in requests), default=0))
        for request in sorted(requests, key=lambda each: each.prompt):
            try:
                ids = server.greedy(request.prompt, request.limit)
            except UserError as error:
                if "Failed to parse input" not in str(error):
                    raise
                say("warning: llama.cpp drops a reply whose bytes are no text, which counts as empty and cut off")
                ids = []
            ids = ids[: next((at + 1 for at, token in enumerate(ids) if token in stops), None)]
            keep(request, {"ids": ids}, len(ids), bool(ids) and ids[-1] in stops)
            progress.advance()
