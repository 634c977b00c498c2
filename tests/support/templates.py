"""The chat templates that TRL ships, and conversations to try them on."""

import re
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

import tiny

from snaketune.tokens import templates
from snaketune.tokens.encoding import Encoder

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
CONTROL = re.compile(
    r"<[|｜][\w▁\"]+[|｜]?>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?(?:INST|THINK|TOOL_[A-Z]+|ARGS)\]|</assistant>"
)
PUT_TOGETHER = ["<|user|>", "<|assistant|>", "<|system|>"]
PROPERTIES = {"item": "integer", "place": "string", "code": "string", "sizes": "array"}
PARAMETERS = {key: {"type": kind, "description": "Which."} for key, kind in PROPERTIES.items()}
SCHEMA = {"description": "Counts an item.", "parameters": {"type": "object", "properties": PARAMETERS}}
TOOLS = [{"type": "function", "function": {"name": name} | SCHEMA} for name in ("stock", "price")]


def user(text):
    return {"role": "user", "content": text}


def reply(text, thought=None, *calls):
    made = [{"type": "function", "function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    extras = {"reasoning_content": thought, "tool_calls": made}
    return {"role": "assistant", "content": text} | {key: value for key, value in extras.items() if value}


def result(text, name="stock"):
    return {"role": "tool", "name": name, "content": text}


STOCK = ("stock", {"item": 2, "place": "north shed", "code": "75001", "sizes": [1, 2]})
PROSE = 'Yes, stock(item=2) gave {"left": 7}.'
CASES = {
    "plain chat": [user("Where is it?"), reply("Shelf 7")],
    "several turns": [
        user("Where?"),
        reply("Shelf 7"),
        user("Sure?"),
        reply("Yes.\n\nIt is café."),
        user("Bye"),
        reply("Ok"),
    ],
    "reasoning": [
        user("Wheels?"),
        reply("Four", "Two times two."),
        user("And 3?"),
        reply("Six"),
        user("4?"),
        reply("Eight", "Twice 4."),
    ],
    "tool calls": [
        user("Is 2 in?"),
        reply("", None, STOCK),
        result("seven left"),
        reply("Yes, seven."),
        user("Thanks"),
        reply("Welcome"),
    ],
    "reasoning before a call": [
        user("Is 2 in?"),
        reply("", "Look it up.", STOCK),
        result("seven left"),
        reply("Yes.", "Some are."),
    ],
    "two calls": [
        user("Both?"),
        reply("", None, STOCK, ("stock", {"item": 3})),
        result("seven left"),
        result("none left"),
        reply("One."),
    ],
    "words beside a call": [user("Is 2 in?"), reply("Looking.", None, STOCK), result("seven left"), reply(PROSE)],
    "a system message": [{"role": "system", "content": "Be brief."}, user("Where?"), reply("Shelf 7")],
}


@lru_cache(maxsize=4)
def encoder_for(name, features=()):
    tokenizer, text = tiny.tokenizer(None, eos="<|endoftext|>"), (FOLDER / f"{name}.jinja").read_text()
    tokenizer.add_tokens(sorted({*CONTROL.findall(text), *PUT_TOGETHER}), special_tokens=True)
    tokenizer.chat_template = text
    chosen = templates.choose(tokenizer, None, {}, "reasoning" in features, [])
    tokenizer.chat_template = templates.covering(tokenizer, chosen, features, [])
    return Encoder(tokenizer, 100_000)


def trained(encoder, row):
    """The ids before each run of trained tokens, and its own."""
    encoded = next(encoder.encode([row]))
    if encoded.fault:
        raise encoded.fault
    runs = ((ids, found) for ids, marks in encoded.sequences for found in re.finditer(b"\1+", marks))
    return [(ids[: found.start()], ids[found.start() : found.end()]) for ids, found in runs]


def texts(name, messages, features=(), tools=None):
    encoder = encoder_for(name, features)
    return [
        tuple(map(encoder.tokenizer.decode, run)) for run in trained(encoder, {"messages": messages, "tools": tools})
    ]
