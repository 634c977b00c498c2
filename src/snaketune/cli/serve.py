"""Serve a model, a release or a GGUF file to OpenAI's clients, with the prompt and decoding that were evaluated."""

import argparse
import importlib.util
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout

from snaketune import installation, workflow
from snaketune.errors import UserError
from snaketune.evaluation import gates
from snaketune.inference.llama_cpp import programs, server
from snaketune.kinds import releases
from snaketune.models.resolved import ResolvedModel
from snaketune.system.files import STATE, discard, read_json, write_json
from snaketune.terminal import say
from snaketune.workspace import current, current_model

SERVED = STATE / "served"
OWN = "snaketune"
NEEDED = ("fastapi", "uvicorn")
"""By our server, and by transformers'."""
NEARLY_GREEDY = {"do_sample": True, "temperature": 1e-6, "top_k": 0}
"""transformers' server ignores a request's temperature unless the model samples, and takes no default of 0."""


@dataclass(frozen=True)
class Served:
    name: str
    path: Path
    trusts_code: bool = False


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a model of the config, releases/NAME, or FILE.gguf")
    parser.add_argument("--port", type=int, default=8000, metavar="N", help="default: 8000")
    parser.add_argument("--host", default=server.HOST, help="default: 127.0.0.1, which only this machine reaches")
    parser.add_argument("--server", choices=[OWN, *SERVERS], help=f"default: {OWN}; for a GGUF file, llama.cpp")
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
            _start(kind, options, extra)
    finally:
        signal.signal(signal.SIGTERM, before)
    return 0


def _serve(options: argparse.Namespace) -> None:
    name, model, release = _find(options)
    from snaketune.inference import saved_model
    from snaketune.serving import app, chat_model

    weights = saved_model.weights_for(model, bool(model.spec.data))
    if release:
        weights = replace(weights, folder=release, adapter=None, quantized=False)
    loaded = chat_model.ChatModel(name, model, weights)
    if loaded.defaults.varies:
        say("its training rows have different system messages, so send one with each request")
    _announce(OWN, options, name)
    app.ApiServer(loaded, options.host, options.port).run()


def _announce(kind: str, options: argparse.Namespace, name: str) -> None:
    host = f"[{options.host}]" if ":" in options.host else options.host
    say(f"starting {kind} at http://{host}:{options.port}/v1, with the model '{name}'. Ctrl-C ends it.")
    if options.host not in (server.HOST, "localhost", "::1"):
        say("warning: whoever reaches this address can use the model")


def _start(kind: str, options: argparse.Namespace, extra: list[str]) -> None:
    """Run another project's server until it ends."""
    with _scratch() as scratch:
        served = _file(Path(options.model)) if options.model.endswith(".gguf") else _folder(options, scratch)
        command = [*SERVERS[kind](served, scratch), "--host", options.host, "--port", str(options.port), *extra]
        _announce(kind, options, served.name)
        variables = server.environment() | {"USE_HUB_KERNELS": "NO", "VLLM_NO_USAGE_STATS": "1"}
        process = subprocess.Popen(command, cwd=scratch, env=variables, preexec_fn=server.ending_with_us())
        try:
            status = process.wait()
        except KeyboardInterrupt:  # a terminal sends it to the server too, which is then already ending
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
            raise
        finally:
            process.terminate()
            try:
                process.wait(30)
            except subprocess.TimeoutExpired:
                process.kill()
    if status not in (0, -signal.SIGINT, -signal.SIGTERM):
        raise UserError(f"{kind}'s server ended with status {status}. Its own words are above.")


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
    """Before minutes go into the weights."""
    if not 0 < port < 2**16:
        raise UserError(f"--port {port}: give a number from 1 to 65535.")
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        cause = (error.strerror or "").partition(" (")[0]
        raise UserError(f"cannot listen on {host}, port {port}: {cause}. Give another --port or --host.") from None


@contextmanager
def _scratch() -> Iterator[Path]:
    """Beside the results, whose weights can then be linked. What a killed server left is deleted by the next."""
    home = SERVED.absolute() if STATE.is_dir() else Path(tempfile.mkdtemp())
    for earlier in home.glob("*"):
        try:
            with FileLock(earlier / ".lock", timeout=0):
                discard(earlier)
        except Timeout:
            continue
    home.mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(dir=home))
    try:
        with FileLock(folder / ".lock"):
            yield folder
    finally:
        shutil.rmtree(folder if home == SERVED.absolute() else home, ignore_errors=True)


def _file(file: Path) -> Served:
    if not file.is_file():
        raise UserError(f"{file}: there is no such file. Check its name.")
    return Served(file.stem, file.absolute())


def _find(options: argparse.Namespace) -> tuple[str, ResolvedModel, Path | None]:
    """Return the name that requests use, the model, and its release's folder if that was asked for."""
    plan, name = workflow.plan(options.configfile, lenient=True), options.model.rstrip("/").removeprefix("results/")
    if not name.startswith("releases/"):
        return name, _writing(current_model(plan, name)), None
    folder, stage = current(plan, name), plan.stages[name]
    if failed := plan.verdicts[name].withheld:
        raise UserError(f"{name} is withheld ({failed[0]}). To try its model, name that.")
    release = plan.config.releases[stage.name]
    if release.adapter:
        raise UserError(f"{name} is an adapter alone. Name its model, which is served with the adapter.")
    return stage.name, _writing(ResolvedModel.from_config(plan.config, gates.chosen(release))), folder


def _folder(options: argparse.Namespace, scratch: Path) -> Served:
    """It lies in `scratch` under its own name, which is the one that transformers' server answers to."""
    name, model, release = _find(options)
    (folder := scratch / name).mkdir()
    if release and (lack := releases.lacks_prompt(name)):
        raise UserError(f"{lack}, or leave out `--server`.")
    if release:
        for file in release.iterdir():
            (folder / file.name).symlink_to(file.absolute())
    else:
        from snaketune.inference.saved_model import tokenizer_for
        from snaketune.release import weights

        weights.write_for_server(model, tokenizer_for(model, bool(model.spec.data), []), folder)
    return Served(name, folder, model.trusts_code)


def _writing(model: ResolvedModel) -> ResolvedModel:
    if model.is_reward_model:
        raise UserError(f"'{model.name}' is a reward model, which scores replies and writes none. Name another.")
    return model


def _transformers(served: Served, _: Path) -> list[str]:
    from snaketune.models import hardware

    file = served.path / "generation_config.json"
    write_json(file, read_json(file) | NEARLY_GREEDY)  # in the place of the link, if it is one
    options = ["--trust-remote-code"] * served.trusts_code
    options += ["--dtype", str(hardware.for_evaluation().dtype).removeprefix("torch.")]
    # With -P a model's folder cannot pass for a package of the same name.
    return [sys.executable, "-P", "-m", "transformers.cli.transformers", "serve", served.name, *options]


def _vllm(served: Served, _: Path) -> list[str]:
    """vLLM reads neither `do_sample` nor `response_template`, and has a parser for each way of writing calls."""
    options = ["--served-model-name", served.name, *["--trust-remote-code"] * served.trusts_code]
    options += ["--override-generation-config", '{"temperature": 0}']
    fields = read_json(served.path / "tokenizer_config.json").get("response_template", {}).get("fields", {})
    calls = fields.get("tool_calls", {})
    if calls.get("content") == "json" and "<tool_call>" in calls.get("open_pattern", calls.get("open", "")):
        options += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    elif calls:
        say("vLLM parses calls only with --options='--enable-auto-tool-choice --tool-call-parser NAME'")
    return [os.path.realpath(shutil.which("vllm") or "vllm"), "serve", str(served.path), *options]


def _llama_cpp(served: Served, scratch: Path) -> list[str]:
    if served.path.is_dir():
        from snaketune.release.gguf import files
        from snaketune.tokens.templates import load_tokenizer

        say("converting it to GGUF, with no weight rounded")
        converted, file = scratch / ".converted.gguf", scratch / ".served.gguf"
        files.convert(served.path, converted, served.name)
        tokenizer = load_tokenizer(served.path, served.trusts_code)
        stops = read_json(served.path / "generation_config.json")["eos_token_id"]
        files.quantize(converted, file, files.exact_type(served.path), tokenizer, stops)
        converted.unlink()
        served = replace(served, path=file)
    return [programs.program("llama-server"), "--model", str(served.path), "--alias", served.name, *server.PLAIN]


SERVERS = {"transformers": _transformers, "vllm": _vllm, "llama.cpp": _llama_cpp}
