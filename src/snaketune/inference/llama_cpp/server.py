"""Runs and calls a llama-server for one GGUF file, on a free port of this machine alone."""

import ctypes
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from snaketune.data.messages import Message
from snaketune.errors import UserError
from snaketune.inference.llama_cpp import programs
from snaketune.inference.llama_cpp.projector import Projector

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

HOST = "127.0.0.1"
PLAIN = ("--jinja", "--no-webui", "--offline")
"""The file's own template, and nothing from the network."""
LOADING_SECONDS = 900
FIRST_CONTEXT = 1024
FORCE = 1000.0
"""A bias that no logit outweighs."""

Prompt = list[int] | dict[str, Any]
"""Tokens, or a text with the bytes of its images."""


class UndecodableReply(UserError):
    """The server drops a reply whose bytes are not UTF-8."""


@dataclass(frozen=True)
class LlamaServer:
    """The address and the key of a llama-server that is running."""

    url: str
    """With `/v1`, an OpenAI-compatible endpoint."""
    key: str = field(repr=False)

    def call(self, path: str, body: dict[str, Any] | None = None, seconds: float | None = None) -> Any:
        """POST the body, or without one GET, and return the JSON that comes back."""
        headers = {"Authorization": f"Bearer {self.key}", "Content-Type": "application/json"}
        request = urllib.request.Request(self.url + path, json.dumps(body).encode() if body else None, headers)
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=seconds) as answer:
                return json.load(answer)
        except urllib.error.HTTPError as error:
            words = error.read().decode(errors="replace")[:300]
            kind = UndecodableReply if "Failed to parse input" in words else UserError
            raise kind(f"llama-server refuses {path}: {words}") from None
        except OSError as error:
            raise UserError(f"llama-server does not answer ({error}). It may have run out of memory.") from None

    def prompt(self, messages: list[Message], tools: Any = None, **fields: Any) -> list[int]:
        """Return the tokens that it makes of a chat request, by its own Jinja and tokenizer."""
        text = self.rendered({"messages": messages} | ({"tools": tools} if tools else {}) | fields)
        return self.call("/tokenize", {"content": text, "add_special": True, "parse_special": True})["tokens"]

    def rendered(self, request: dict[str, Any]) -> str:
        """Return the text that it makes of a chat request, with its `media_marker` for each image."""
        return self.call("/apply-template", request)["prompt"]

    def greedy(self, prompt: Prompt, limit: int) -> list[int]:
        """Generate the likeliest reply, with the stop token if it came. It may raise `UndecodableReply`."""
        return self._complete(prompt, limit)["tokens"]

    def held(self, prompt: Prompt, limit: int, grammar: dict[str, Any], stop: int) -> tuple[list[int], float]:
        """Do what `greedy` does under a grammar's fields, and add the reply's log-probability, which is unmasked."""
        answer = self._complete(prompt, limit, n_probs=1, **grammar)
        # It ends a reply at any token that it takes for an end, such as `<reponame>`, and shows no client which.
        ids = [*answer["tokens"][:-1], stop] if answer["stop_type"] == "eos" else answer["tokens"]
        return ids, sum(each["logprob"] for each in answer.get("completion_probabilities", ()))

    def log_probs(self, prompt: Sequence[int], ids: Sequence[int]) -> list[float]:
        """Return the log-probability of each of `ids`, after the prompt and those before it.

        The server scores only what it samples, so each is forced in turn. It reports the probability from before the
        bias, and keeps the tokens that it has read, so a request costs one token's pass.
        """
        return [self.log_prob([*prompt, *ids[:place]], token) for place, token in enumerate(ids)]

    def log_prob(self, prompt: Prompt, token: int) -> float:
        def forcing(forced: int, best: int) -> Any:
            return self._complete(prompt, 1, logit_bias=[[forced, FORCE]], n_probs=best).get("completion_probabilities")

        with suppress(UndecodableReply):
            if scored := forcing(token, 1):
                return scored[0]["logprob"]
        # It fails, or reports nothing, for a part of a character. That is looked for among a whole one's rivals.
        letter = self.call("/tokenize", {"content": "a"})["tokens"][-1]
        rivals = (each for best in (256, 2**22) for each in forcing(letter, best)[0]["top_logprobs"])
        return next(each["logprob"] for each in rivals if each["id"] == token)

    def _complete(self, prompt: Prompt, limit: int, **more: Any) -> Any:
        greedy = {"samplers": ["top_k"], "top_k": 1, "return_tokens": True, "cache_prompt": True}
        return self.call("/completion", {"prompt": prompt, "n_predict": limit} | greedy | more)


def require_same_tokens(
    server: LlamaServer,
    tokenizer: "PreTrainedTokenizerBase",
    messages: list[Message],
    tools: Any,
    ours: list[int],
    **fields: Any,
) -> None:
    """Fail unless the server reads a request as the tokens `ours`, which training made. `fields` are its others."""
    if (theirs := server.prompt(messages, tools, **fields)) != ours:
        at = next(n for n, (one, other) in enumerate(zip([*theirs, -1], [*ours, -2], strict=False)) if one != other)
        got, right = (tokenizer.convert_ids_to_tokens(ids[at : at + 4]) for ids in (theirs, ours))
        raise UserError(
            f"llama.cpp reads a prompt as other tokens than training did: from token {at}, {got} for {right}."
        )


def environment() -> dict[str, str]:
    """Return our environment, less what would set the server's options behind the command line."""
    return {name: value for name, value in os.environ.items() if not name.startswith(("LLAMA_ARG_", "LLAMA_API_KEY"))}


def ending_with_us() -> Callable[[], Any] | None:
    """Return a `preexec_fn` that on Linux stops the child when the thread that started it ends, by `kill -9` too."""
    return partial(ctypes.CDLL(None).prctl, 1, signal.SIGTERM) if sys.platform == "linux" else None


@contextmanager
def running(file: Path, context: int, slots: int = 1, projector: Projector | None = None) -> Iterator[LlamaServer]:
    """Run a server for `slots` requests at a time, each of `context` tokens. Its key keeps other users out."""
    with socket.socket() as free:
        free.bind((HOST, 0))
        port = free.getsockname()[1]
    server = LlamaServer(f"http://{HOST}:{port}", secrets.token_hex(16))
    options = ["--model", file, "--host", HOST, "--port", port, "--ctx-size", context * slots, "--parallel", slots]
    options += ["--threads", threads] if (threads := os.environ.get("OMP_NUM_THREADS")) else []
    options += projector.options if projector else []
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            [programs.program("llama-server"), *PLAIN, *map(str, options)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=environment() | {"LLAMA_API_KEY": server.key},
            preexec_fn=ending_with_us(),
        )
        try:
            if not _comes_up(server, process):
                log.seek(0)
                cause = (
                    programs.last_words(log.read()) if process.poll() else f"not ready after {LOADING_SECONDS} seconds"
                )
                raise UserError(f"llama-server cannot load {file.name}: {cause}.")
            yield server
        finally:
            process.kill()
            process.wait()


class GrowingServer(ExitStack):
    """A server that starts again with a larger context when it must, since nothing bounds an episode beforehand."""

    def __init__(self, file: Path, limit: int, projector: Projector | None = None) -> None:
        """`limit` is the model's whole context, which could take more memory than its weights."""
        super().__init__()
        self.file, self.limit, self.projector, self.context = file, limit, projector, 0

    def fitting(self, tokens: int) -> LlamaServer:
        """Return a server that has room for a prompt and a reply of so many tokens together."""
        if self.context < min(self.limit, tokens + 1):
            self.close()
            self.context = min(self.limit, max(FIRST_CONTEXT, 2 * tokens))
            self.server = self.enter_context(running(self.file, self.context, projector=self.projector))
        return self.server


def _comes_up(server: LlamaServer, process: subprocess.Popen[bytes]) -> bool:
    deadline = time.monotonic() + LOADING_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(UserError):
            return bool(server.call("/props", seconds=5))
        time.sleep(0.05)
    return False
