"""Try a model by hand, with the template that it was trained on. /new starts afresh, and Ctrl-D ends.

/image PATH adds an image to the next message.
"""

import argparse
import json
import secrets
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from snaketune import workflow
from snaketune.cli import model_argument, prompt_options
from snaketune.cli.show import harmless
from snaketune.data.images import files
from snaketune.data.images.content import FEATURE, image_part, images_of, text_part
from snaketune.data.messages import Completion, Message
from snaketune.data.records import Row
from snaketune.data.template_kwargs import COLUMN
from snaketune.errors import BadRow, UserError
from snaketune.inference.request import Request, SamplingParams

if TYPE_CHECKING:
    from snaketune.inference.local import LocalClient


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a model of the config, or releases/NAME")
    prompt_options.add_arguments(parser, "what all its training rows have")
    parser.add_argument("--configfile", type=Path, action="append", default=[], help="in place of config/config.yaml")


def main(options: argparse.Namespace) -> None:
    named = model_argument.local_model(workflow.plan(options.configfile), options.model)
    if not options.temperature >= 0 or options.max_new_tokens < 1:
        raise UserError("give --temperature 0 or more, and --max-new-tokens 1 or more.")
    system, tools, variables = prompt_options.resolve(named.model, options)
    opening = [{"role": "system", "content": system}] if system else []

    from snaketune.inference import saved_model
    from snaketune.inference.torch_model import TorchModel

    weights = named.weights()
    (on := TorchModel(weights)).load()

    @cache
    def client_for(sees: bool) -> "LocalClient":
        return saved_model.uncached_client(named.model, ["tools"] * bool(tools) + [FEATURE] * sees, weights, on)

    client_for(False)
    try:
        _converse(client_for, opening, {"tools": tools, COLUMN: variables}, options)
    finally:
        files.release()


def _converse(
    client_for: Callable[[bool], "LocalClient"], opening: list[Message], beside: Row, options: argparse.Namespace
) -> None:
    messages, images = list(opening), list[str]()
    while (line := _read()) is not None:
        if line.strip() == "/new":
            messages, images = list(opening), []
        elif line.split()[:1] == ["/image"]:
            images += _image(line.strip().removeprefix("/image").strip().strip("'\""))
        elif line.strip() or images:
            asked = [*messages, _typed(line, messages)]
            if images and asked[-1]["role"] == "user":
                asked[-1]["content"] = [*map(image_part, images), *[text_part(line)] * bool(line)]
                images = []
            if _unanswered(asked):
                messages = asked
                continue
            row = {"prompt": asked} | beside
            client = client_for(bool(images_of(row)))
            try:
                prompt, cut = client.encoder.prompt(row, min(options.max_new_tokens, client.context // 2))
            except BadRow as fault:
                print(f"error: {fault}", file=sys.stderr)
                continue
            if cut:
                print("(the oldest turns no longer fit, and are left out)", file=sys.stderr)
            request = Request(row, options.max_new_tokens, prompt=prompt, skip_special_tokens=True)
            messages = [*asked, _reply(client, request, options.temperature).message]
            if calls := _unanswered(messages):
                print(f"(type the result of {', then of '.join(map(harmless, calls))})", file=sys.stderr)


def _image(path: str) -> list[str]:
    """Read an image, and return its name; or say why it cannot be read."""
    try:
        return [files.hold(Path(path).expanduser().read_bytes())]
    except (OSError, BadRow) as error:
        print(f"error: {harmless(path)}: {getattr(error, 'strerror', error)}", file=sys.stderr)
        return []


def _unanswered(messages: list[Message]) -> list[str]:
    """List the tools that the last reply called, and whose results have yet to be typed."""
    for results, message in enumerate(reversed(messages)):
        if message["role"] != "tool":
            return [call["function"]["name"] for call in message.get("tool_calls", [])[results:]]
    return []


def _typed(line: str, messages: list[Message]) -> Message:
    calls = _unanswered(messages)
    return {"role": "tool", "name": calls[0], "content": line} if calls else {"role": "user", "content": line}


def _read() -> str | None:
    try:
        return input("> " if sys.stdin.isatty() else "")
    except EOFError:
        return None


class _Printer:
    """Prints a reply as it grows: its reasoning to stderr, its content and calls to stdout."""

    def __init__(self) -> None:
        self.reasoning = self.content = ""

    def show(self, reasoning: str, content: str) -> None:
        content = content.lstrip()
        if not self.content and reasoning != self.reasoning and reasoning.startswith(self.reasoning):
            new = reasoning.removeprefix(self.reasoning)
            print(harmless(new if self.reasoning else f"(reasoning) {new}"), end="", file=sys.stderr, flush=True)
            self.reasoning = reasoning
        if content != self.content and content.startswith(self.content):
            if self.reasoning and not self.content:
                print(file=sys.stderr, flush=True)
            print(harmless(content.removeprefix(self.content)), end="", flush=True)
            self.content = content

    def end(self, reply: Completion) -> None:
        content = reply.content.strip()
        if not content.startswith(self.content):
            print()
            self.content = ""
        self.show(reply.reasoning, content)
        if self.reasoning and not self.content:
            print(file=sys.stderr, flush=True)
        if self.content or not reply.tool_calls:
            print(flush=True)
        for call in reply.tool_calls:
            print(harmless(f"(call) {json.dumps(call['function'], ensure_ascii=False)}"), flush=True)


def _reply(client: "LocalClient", request: Request, temperature: float) -> Completion:
    printer, params = _Printer(), SamplingParams(temperature, seed=secrets.randbits(48))
    printer.end(reply := client.stream(request, params, printer.show))
    if reply.probability is not None:
        print(f"({'it abstains; ' * (not reply.content)}probability {reply.probability:.3f})", file=sys.stderr)
    if not reply.stopped:
        print(f"(no stop token within {len(reply.ids):,} tokens)", file=sys.stderr)
    return reply
