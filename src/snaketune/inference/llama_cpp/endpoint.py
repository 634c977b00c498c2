"""A GGUF file as an endpoint: llama.cpp makes the prompts, by the file's own template and tokenizer."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from snaketune.config.endpoints import Endpoint
from snaketune.data.output.spec import OutputSpec
from snaketune.inference.cache import ReplyCache
from snaketune.inference.endpoint.client import EndpointClient
from snaketune.inference.llama_cpp import grammar, programs, projector, server
from snaketune.system import hashes

KEY_VARIABLE = "SNAKETUNE_LLAMA_KEY"
PLAIN_SAMPLING = {"top_k": 0, "top_p": 1, "min_p": 0, "repeat_penalty": 1}
"""Turns off the defaults of llama.cpp and of the file, which evaluation does not have."""


@contextmanager
def gguf_endpoint(file: Path, output: OutputSpec | None = None) -> Iterator[EndpointClient]:
    """Start a server for the file, and yield its client. Replies are cached by the file's bytes."""
    options = PLAIN_SAMPLING | (grammar.fields(output) if output else {})
    sight = projector.beside(file)
    with server.running(file, context=0, projector=sight) as llama:  # 0 is the model's own
        os.environ[KEY_VARIABLE] = llama.key
        os.environ["no_proxy"] = f"{server.HOST},{os.environ.get('no_proxy', os.environ.get('NO_PROXY', ''))}"
        settings = {"key_variable": KEY_VARIABLE, "concurrency": 1, "timeout": 3600, "options": options}
        endpoint = Endpoint.model_validate({"url": f"{llama.url}/v1", "model": file.stem} | settings)
        client = EndpointClient(file.stem, endpoint)
        seen_by = [hashes.of_file(sight.file), sight.sizing] if sight else []
        asked_with = json.dumps(options) if output else options
        client.cache = ReplyCache([hashes.of_file(file), programs.BUILD, asked_with, *seen_by])
        yield client
