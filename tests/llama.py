"""Fixtures for the real llama.cpp, and for a tiny model whose tokenizer its converter knows."""

import json
import os
import socket
import sys
import urllib.request
from contextlib import contextmanager, suppress

import pytest
import tiny
import torch
from transformers import AutoTokenizer
from workspaces import wait_for

from snaketune.gguf import install, tools

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="session")
def llama_cpp(tmp_path_factory):
    """Installed as a user would, in SNAKETUNE_LLAMA_CPP if that is set."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(tools.VARIABLE, os.environ.get(tools.VARIABLE) or str(tmp_path_factory.getbasetemp() / "llama"))
        if not any(map(tools.find, (*install.INSTALLERS, "llama-server"))):
            pytest.skip("llama.cpp cannot be installed without micromamba or conda")
        install.everything()
        yield tools.home()


def save_base(folder, **changes):
    """In bf16, and wide enough for llama.cpp's blocks of 32 values."""
    ids = {"vocab_size": 49152, "bos_token_id": 1, "tie_word_embeddings": True, "initializer_range": 0.02}
    tiny.model(**ids | changes).to(torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


def answer(port, path, body=None):
    """None while nothing listens."""
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", body and json.dumps(body).encode())
    with suppress(OSError), urllib.request.urlopen(request, timeout=120) as response:
        return json.load(response)


@contextmanager
def serving(workspace, *arguments):
    """`snaketune serve`, and the real client."""
    import openai

    port = free_port()
    process = workspace.start(sys.executable, "-m", "snaketune", "serve", *arguments, "--port", str(port))
    try:
        wait_for(lambda: process.poll() is not None or answer(port, "/health"), 300)
        assert process.poll() is None, process.stdout.read()
        yield openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0), process
    finally:
        process.terminate()
        said = process.communicate(timeout=60)[0]
        print(said)
    assert "Traceback" not in said
    assert not answer(port, "/health")
