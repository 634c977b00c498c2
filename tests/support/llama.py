"""Fixtures for the real llama.cpp and Ollama, and for a tiny model whose tokenizer its converter knows."""

import copy
import json
import os
import shutil
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress

import pytest
import tiny
import torch
from templates import encoder_for
from transformers import AutoTokenizer
from workspaces import wait_for

from snaketune.inference.llama_cpp import install, programs
from snaketune.release import chat_template, request_defaults
from snaketune.release.gguf import files

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
AWKWARD = (
    'Say "hi", it\'s {{ 1 }} {% raw %} {# x #} {{- .System }} """ ``` \\n \\u0041 <think></think> tool_calls\r\n'
    '\ttab é字🙂\x1b\u2028 PARAMETER stop "x"'
)
"""A system message with the syntax of each place that it is written to."""


@pytest.fixture(scope="session")
def llama_cpp(tmp_path_factory):
    """Installed as a user would, in SNAKETUNE_LLAMA_CPP if that is set."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(
            programs.VARIABLE, os.environ.get(programs.VARIABLE) or str(tmp_path_factory.getbasetemp() / "llama")
        )
        if not any(map(programs.find, (*install.INSTALLERS, "llama-server"))):
            pytest.skip("llama.cpp cannot be installed without micromamba or conda")
        install.everything()
        yield programs.home()


def save_base(folder, **changes):
    """In bf16, and wide enough for llama.cpp's blocks of 32 values."""
    ids = {"vocab_size": 49152, "bos_token_id": 1, "tie_word_embeddings": True, "initializer_range": 0.02}
    tiny.model(**ids | changes).to(torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)


@pytest.fixture(scope="session")
def tiny_gguf(llama_cpp, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    save_base(folder / "base", max_position_embeddings=8192)
    files.convert(folder / "base", folder / "whole.gguf", "m")
    files.quantize(folder / "whole.gguf", folder / "m.gguf", "Q8_0", AutoTokenizer.from_pretrained(folder / "base"))
    return folder / "m.gguf"


def shipped_tokenizer(name, system, features=()):
    """One of TRL's templates, as a release has it."""
    tokenizer = copy.copy(encoder_for(name, features).tokenizer)
    tokenizer.chat_template = chat_template.build(tokenizer, request_defaults.RequestDefaults(system))
    return tokenizer


class Ollama:
    def __init__(self, home):
        self.home, self.port = home, free_port()
        own = {"HOME": str(home), "OLLAMA_HOST": f"127.0.0.1:{self.port}", "OLLAMA_MODELS": str(home / "models")}
        self.variables = os.environ | own | {"OLLAMA_NO_CLOUD": "1"}

    def create(self, name, folder):
        """From the folder's Modelfile, on one thread, since tests run side by side."""
        text = (folder / "Modelfile").read_text().replace("FROM ./", f"FROM {folder.absolute()}/", 1)
        (file := self.home / "Modelfile").write_text(f"{text}PARAMETER num_thread 1\n")
        done = subprocess.run(["ollama", "create", name, "--file", file], env=self.variables, capture_output=True)
        assert not done.returncode, done.stderr

    def chat(self, name, messages, tools=None, path="/api/chat", **fields):
        """An error comes back as {"error": ...}."""
        sent = [{"thinking" if k == "reasoning_content" else k: v for k, v in each.items()} for each in messages]
        body = {"model": name, "messages": sent, "tools": tools, "stream": False} | fields
        request = urllib.request.Request(f"http://127.0.0.1:{self.port}{path}", json.dumps(body).encode())
        try:
            with urllib.request.urlopen(request, timeout=900) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            return json.load(error)

    def prompt(self, name, messages, tools=None):
        found = self.chat(name, messages, tools, _debug_render_only=True)
        return found.get("error") or found["_debug_info"]["rendered_template"]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    if not shutil.which("ollama"):
        pytest.skip("ollama is not on the PATH; conda-forge has it")
    client = Ollama(home := tmp_path_factory.mktemp("ollama"))
    with (
        (home / "log").open("w") as log,
        subprocess.Popen(["ollama", "serve"], env=client.variables, stderr=log, stdout=log) as process,
    ):
        try:
            wait_for(lambda: answer(client.port, "/api/version"))
            yield client
        finally:
            process.terminate()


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
