"""Try a model by hand, with the template that it was trained on. /new starts afresh, and Ctrl-D ends."""

import argparse
import json
import secrets
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from snaketune import workflow
from snaketune.cli.show import harmless
from snaketune.config.models import Model
from snaketune.data.defaults import load_tools
from snaketune.data.messages import Completion, Message
from snaketune.data.records import Row
from snaketune.data.rows import before_last_reply, read_rows
from snaketune.data.template_kwargs import COLUMN
from snaketune.errors import BadRow, UserError
from snaketune.inference.request import Request, SamplingParams
from snaketune.release.prompt import defaults_of, training_rows
from snaketune.system.files import RESULTS
from snaketune.workspace import current_model

if TYPE_CHECKING:
    from snaketune.inference.local import LocalClient


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a model of the config")
    parser.add_argument("--system", metavar="TEXT", help="default: the one that all its training rows have, if any")
    parser.add_argument("--tools", metavar="FILE", help="JSON schemas; default: those that all its training rows have")
    parser.add_argument("--temperature", type=float, default=0, help="default: 0, which is greedy, as in evaluation")
    parser.add_argument("--max-new-tokens", type=int, default=512, metavar="N", help="default: 512")
    parser.add_argument("--configfile", type=Path, action="append", default=[], help="in place of config/config.yaml")


def main(options: argparse.Namespace) -> None:
    plan, name = workflow.plan(options.configfile), options.model
    resolved = current_model(plan, name)
    if resolved.is_reward_model:
        raise UserError(f"'{name}' is a reward model, which scores replies and writes none. Name another.")
    if not options.temperature >= 0 or options.max_new_tokens < 1:
        raise UserError("give --temperature 0 or more, and --max-new-tokens 1 or more.")
    opening, tools = setting(resolved.spec, options)
    variables = defaults_of(training_rows(resolved)).variables

    from snaketune.inference import saved_model
    from snaketune.inference.torch_model import TorchModel

    weights = saved_model.weights_for(resolved, bool(resolved.spec.data))
    client = saved_model.uncached_client(resolved, ["tools"] if tools else [], weights, TorchModel(weights))
    client.model.load()
    messages = list(opening)
    while (line := _read()) is not None:
        if line.strip() == "/new":
            messages = list(opening)
        elif line.strip():
            asked = [*messages, _typed(line, messages)]
            if _unanswered(asked):
                messages = asked
                continue
            row = {"prompt": asked, "tools": tools, COLUMN: variables}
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


def setting(model: Model, options: argparse.Namespace) -> tuple[list[Message], Any]:
    """The opening messages and the tools: as the options give them, or else as in every training row."""
    system = _shared(model.data, _system_of) if options.system is None else options.system
    if system and options.system is None:
        print("(with the system message of its training rows; --system '' leaves it out)", file=sys.stderr)
    if (file := getattr(options, "tools", None)) is not None:
        tools = load_tools("--tools", file) if file else None
    elif tools := _shared(model.data, lambda row: row.get("tools")):
        print("(with the tools of its training rows; --tools '' leaves them out)", file=sys.stderr)
    return [{"role": "system", "content": system}] if system else [], tools


def _shared(datasets: Iterable[str], part: Callable[[Row], Any]) -> Any:
    """What every training row has as that part, if they all have the same."""
    shared = None
    for row in (row for name in datasets for row in read_rows(RESULTS / "datasets" / name / "train.jsonl")):
        if not (found := part(row)) or shared not in (None, found):
            return None
        shared = found
    return shared


def _system_of(row: Row) -> str | None:
    return next((turn["content"] for turn in before_last_reply(row)[:1] if turn["role"] == "system"), None)


def _unanswered(messages: list[Message]) -> list[str]:
    """The tools that the last reply called, and whose results have yet to be typed."""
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
    if not reply.stopped:
        print(f"(no stop token within {len(reply.ids):,} tokens)", file=sys.stderr)
    return reply
