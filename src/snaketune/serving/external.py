"""Runs another project's server on a model: transformers', vLLM's or llama.cpp's."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock, Timeout

from snaketune.data.output.spec import OutputSpec
from snaketune.errors import UserError
from snaketune.inference.llama_cpp import grammar, programs, projector, server
from snaketune.models.resolved import ResolvedModel
from snaketune.system.files import STATE, discard, read_json, write_json, write_text
from snaketune.terminal import say

SERVED = STATE / "served"
NEARLY_GREEDY = {"do_sample": True, "temperature": 1e-6, "top_k": 0}
"""transformers' server ignores a request's temperature unless the model samples, and takes no default of 0."""


@dataclass(frozen=True)
class Served:
    """A model's folder or a GGUF file, and the name that requests use for it."""

    name: str
    path: Path
    trusts_code: bool = False
    output: OutputSpec | None = None
    sees: bool = False
    """It was trained on images."""


def run(kind: str, command: list[str], scratch: Path) -> None:
    """Run a server until it ends, or until this process is told to."""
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


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Make a folder beside the results, whose weights can then be linked. Delete what killed servers have left."""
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


def lay_out(name: str, model: ResolvedModel, release: Path | None, scratch: Path) -> Served:
    """Put a model or its release into `scratch` under `name`, which is what transformers' server answers to."""
    (folder := scratch / name).mkdir()
    if release:
        for file in release.iterdir():
            (folder / file.name).symlink_to(file.absolute())
    else:
        from snaketune.inference.saved_model import tokenizer_for
        from snaketune.release import weights

        weights.write_for_server(model, tokenizer_for(model, bool(model.spec.data), []), folder)
    output = OutputSpec.read(model.calibration) if model.calibration else None
    return Served(name, folder, model.trusts_code, output, model.reads_images)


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
    sight = projector.beside(served.path)
    if served.path.is_dir():
        from snaketune.release.gguf import files
        from snaketune.tokens.loading import load_tokenizer

        say("converting it to GGUF, with no weight rounded")
        converted, file = scratch / ".converted.gguf", scratch / ".served.gguf"
        files.convert(served.path, converted, served.name)
        tokenizer = load_tokenizer(served.path, served.trusts_code)
        stops = read_json(served.path / "generation_config.json")["eos_token_id"]
        files.quantize(converted, file, files.exact_type(served.path), tokenizer, stops)
        converted.unlink()
        sight = files.convert_projector(served.path, scratch / ".mmproj.gguf", served.name) if served.sees else None
        served = replace(served, path=file)
    options = ["--model", str(served.path), "--alias", served.name, *server.PLAIN, *(sight.options if sight else ())]
    if served.output:
        with server.running(served.path, server.FIRST_CONTEXT) as llama:
            write_text(scratch / grammar.FILE, grammar.gbnf(served.output, llama))
        options += ["--grammar-file", grammar.FILE]
    return [programs.program("llama-server"), *options]


COMMANDS = {"transformers": _transformers, "vllm": _vllm, "llama.cpp": _llama_cpp}
"""For each server, what readies a model for it and returns its command line."""
