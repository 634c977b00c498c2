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
from snaketune.data.messages import Message, Reply
from snaketune.data.records import Row
from snaketune.data.rows import before_last_reply, read_rows
from snaketune.data.template_kwargs import COLUMN
from snaketune.errors import BadRow, UserError
from snaketune.release.prompt import defaults_of, training_rows
from snaketune.system.files import RESULTS
from snaketune.workspace import current_model

if TYPE_CHECKING:
    from snaketune.tokens.replies import Reader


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
    trained = bool(resolved.spec.data)
    opening, tools = setting(resolved.spec, options)
    variables = defaults_of(training_rows(resolved)).variables

    from snaketune.compute import suitability
    from snaketune.inference import frozen_model
    from snaketune.inference.local import tokenizer_for
    from snaketune.models import hardware, loading
    from snaketune.tokens import added
    from snaketune.tokens.encoding import Encoder
    from snaketune.tokens.prepare import context_length
    from snaketune.tokens.replies import Reader
    from snaketune.tokens.store import Tokens

    weights = (loading.trained_weights if trained else loading.starting_weights)(resolved)
    tokenizer = tokenizer_for(resolved, trained, ["tools"] if tools else [])
    encoder = Encoder(tokenizer, context_length(weights.folder) or 2**31, reserved=added.reserved_by(weights.folder))
    model, reader = frozen_model.load(weights, hardware.for_evaluation()), Reader(encoder, loading.stops_of(weights))
    messages, share = list(opening), None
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
                prompt, cut = encoder.prompt(row, min(options.max_new_tokens, encoder.max_length // 2))
            except BadRow as fault:
                print(f"error: {fault}", file=sys.stderr)
                continue
            if cut:
                print("(the oldest turns no longer fit, and are left out)", file=sys.stderr)
            if share is None:
                share = suitability.shares_prefixes(model, [Tokens.joined(prompt, [])])
            messages = [*asked, _reply(model, reader, prompt, row, share, options).message]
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
        if not self.content and reasoning != self.reasoning and reasoning.startswith(self.reasoning):
            new = reasoning.removeprefix(self.reasoning)
            print(harmless(new if self.reasoning else f"(reasoning) {new}"), end="", file=sys.stderr, flush=True)
            self.reasoning = reasoning
        if content != self.content and content.startswith(self.content):
            if self.reasoning and not self.content:
                print(file=sys.stderr, flush=True)
            print(harmless(content.removeprefix(self.content)), end="", flush=True)
            self.content = content

    def end(self, reply: Reply) -> None:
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


def _reply(
    model: Any, reader: "Reader", prompt: list[int], row: Row, share: bool, options: argparse.Namespace
) -> Reply:
    from snaketune.inference import engine
    from snaketune.inference.engine import sampling

    printer, heard = _Printer(), list[int]()

    def hear(_: int, new: list[int]) -> None:
        heard.extend(new)
        printer.show(*reader.so_far(prompt, heard, row))

    limit = min(options.max_new_tokens, reader.encoder.max_length - len(prompt))
    seed = [[secrets.randbits(64)]]
    sampler = sampling.Sampler(sampling.Settings(options.temperature), seed) if options.temperature else None
    (made,) = engine.generate(model, [prompt], [limit], reader.stops, share, sampler=sampler, heard=hear)
    printer.end(reply := reader.read(prompt, made, row, controls=False))
    if not reply.stopped:
        print(f"(no stop token within {limit:,} tokens)", file=sys.stderr)
    return reply
