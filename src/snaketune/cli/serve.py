"""Serve a model, a release or a GGUF file to OpenAI's clients, with the prompt and decoding that were evaluated."""

import argparse
import importlib.util
import shlex
import shutil
import signal
import socket
import sys
from pathlib import Path

from snaketune import installation, workflow
from snaketune.build.migrations import older_results
from snaketune.cli import model_argument
from snaketune.errors import UserError
from snaketune.inference.llama_cpp import programs, server
from snaketune.serving import external
from snaketune.terminal import say

OWN = "snaketune"
NEEDED = ("fastapi", "uvicorn")
"""By our server, and by transformers'."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a model of the config, releases/NAME, or FILE.gguf")
    parser.add_argument("--port", type=int, default=8000, metavar="N", help="default: 8000")
    parser.add_argument("--host", default=server.HOST, help="default: 127.0.0.1, which only this machine reaches")
    parser.add_argument(
        "--server", choices=[OWN, *external.COMMANDS], help=f"default: {OWN}; for a GGUF file, llama.cpp"
    )
    parser.add_argument(
        "--options", default="", metavar="TEXT", help="another server's own, as in --options='--compile'"
    )
    parser.add_argument("--configfile", type=Path, action="append", default=[], help="in place of config/config.yaml")


def main(options: argparse.Namespace) -> int:
    is_gguf = options.model.endswith(".gguf")
    kind = options.server or ("llama.cpp" if is_gguf else OWN)
    if is_gguf and kind != "llama.cpp":
        raise UserError(f"--server {kind}: a GGUF file is served by llama.cpp. Leave the option out.")
    try:
        extra = shlex.split(options.options)
    except ValueError as error:
        raise UserError(f"--options: {error}. Write them as for a shell.") from None
    if extra and kind == OWN:
        raise UserError("--options: the default server has none. For transformers' own, add `--server transformers`.")
    _require_server(kind, converts=not is_gguf)
    _require_port(options.host, options.port)
    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        if kind == OWN:
            _serve(options)
        else:
            _serve_externally(kind, options, extra)
    finally:
        signal.signal(signal.SIGTERM, before)
    return 0


def _serve(options: argparse.Namespace) -> None:
    named = _find(options)
    from snaketune.serving import app, chat_model

    loaded = chat_model.ChatModel(named.name, named.model, named.weights())
    if loaded.defaults.varies:
        say("its training rows have different system messages, so send one with each request")
    _announce(OWN, options, named.name)
    app.ApiServer(loaded, options.host, options.port).run()


def _announce(kind: str, options: argparse.Namespace, name: str) -> None:
    host = f"[{options.host}]" if ":" in options.host else options.host
    say(f"starting {kind} at http://{host}:{options.port}/v1, with the model '{name}'. Ctrl-C ends it.")
    if options.host not in (server.HOST, "localhost", "::1"):
        say("warning: whoever reaches this address can use the model")


def _serve_externally(kind: str, options: argparse.Namespace, extra: list[str]) -> None:
    with external.scratch_folder() as scratch:
        if options.model.endswith(".gguf"):
            file = model_argument.gguf_file(options.model)
            served = external.Served(file.stem, file.absolute(), output=model_argument.output_for(file))
        else:
            named = _find(options)
            if named.release and (lack := older_results.lacks_prompt(named.name)):
                raise UserError(f"{lack}, or leave out `--server`.")
            served = external.lay_out(named.name, named.model, named.release, scratch)
        command = external.COMMANDS[kind](served, scratch)
        if served.output and kind != "llama.cpp":
            say(f"warning: {kind} does not hold replies to the model's `output`, as its evals did. Leave out --server")
        _announce(kind, options, served.name)
        external.run(kind, [*command, "--host", options.host, "--port", str(options.port), *extra], scratch)


def _require_server(kind: str, converts: bool) -> None:
    if kind in (OWN, "transformers") and (missing := [name for name in NEEDED if not importlib.util.find_spec(name)]):
        raise UserError(f"the server needs {', '.join(missing)}. Run `{installation.pip_command('serve')}`.")
    if kind == "vllm" and not shutil.which("vllm"):
        raise UserError(
            "--server vllm: `vllm` is not on the PATH. Install it, in an environment of its own if need be."
        )
    if kind == "llama.cpp":
        programs.program("llama-server")
        if converts:
            programs.require()


def _require_port(host: str, port: int) -> None:
    """Try the address now, before minutes go into the weights."""
    if not 0 < port < 2**16:
        raise UserError(f"--port {port}: give a number from 1 to 65535.")
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        cause = (error.strerror or "").partition(" (")[0]
        raise UserError(f"cannot listen on {host}, port {port}: {cause}. Give another --port or --host.") from None


def _find(options: argparse.Namespace) -> model_argument.NamedModel:
    named = model_argument.local_model(workflow.plan(options.configfile, lenient=True), options.model)
    if named.is_adapter:
        raise UserError(f"releases/{named.name} is an adapter alone. Name its model, which is served with the adapter.")
    return named
