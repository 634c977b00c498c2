"""Reads rows that are whole requests to a provider, with its own names for the conversation, system and tools."""

from collections.abc import Collection
from typing import Any

from snaketune.data.conversations.parts import text_in
from snaketune.data.conversations.reader import is_conversation, read_conversation
from snaketune.data.records import Row, fold
from snaketune.data.tools.schemas import read_tools
from snaketune.data.tracked_keys import TrackedKeys, plain
from snaketune.data.unread_keys import settle
from snaketune.errors import BadRow

OWN_NAMES = ("contents", "systeminstruction", "toolconfig", "input")
BESIDE_INPUT = {"prompt", "instruction", "query", "completion", "output", "response", "chosen", "preferred_output"}


def with_usual_columns(row: Row, named: Collection[str] = ()) -> Row:
    """Read Gemini's, Bedrock's and Responses' columns into `messages`, `system` and `tools`.

    Each is known by its value as well as its name, since other data has a `contents` or an `input` too. The columns
    that the user has `named` stay as they are.
    """
    if "contents" in row and "completions" not in named and row.keys().isdisjoint({"chosen", "rejected"}):
        row = _with_pair(row)
    for column in [name for name in row if plain(name) in OWN_NAMES and fold(name) not in map(fold, named)]:
        others = {fold(name) for name, value in row.items() if value is not None}
        if (found := _read(column, row[column], others)) and found[0] not in others:
            row = {name: value for name, value in row.items() if name != column} | {found[0]: found[1]}
    return row


def _with_pair(row: Row) -> Row:
    """Read the `completions` of Vertex's preference rows into `chosen` and `rejected`."""
    given = row.get("completions")
    if not (isinstance(given, list) and given and isinstance(given[0], dict) and "completion" in given[0]):
        return row
    scores, replies = [], []
    for index, each in enumerate(given):
        keys = TrackedKeys(each, f"completions[{index}]")
        scores.append(keys.take("score", default=0))  # protobuf's JSON leaves out a zero
        reply = keys.take("completion")
        replies.append(
            read_conversation({"role": "model"} | reply if isinstance(reply, dict) else reply, keys.at("completion"))
        )
        settle(keys)
    if scores not in ([0, 1], [1, 0]):
        raise BadRow("should be two replies, with the scores 1 and 0", "completions")
    pair = {"chosen": replies[scores.index(1)], "rejected": replies[scores.index(0)]}
    return {name: value for name, value in row.items() if name != "completions"} | pair


def _read(column: str, value: Any, columns: set[str]) -> tuple[str, Any] | None:
    name = plain(column)
    if name == "systeminstruction" and (isinstance(value, dict | list) or columns & {"contents", "messages"}):
        return "system", text_in(value, column)
    if name == "toolconfig" and isinstance(value, dict) and "tools" in value:
        config = TrackedKeys(value, column, ("toolChoice",))
        tools = read_tools(config.take("tools"), config.at("tools"))
        settle(config)
        return "tools", tools
    is_alone = name == "contents" or (name == "input" and isinstance(value, list) and not columns & BESIDE_INPUT)
    if is_alone and not columns & {"messages", "prompt"} and is_conversation(value):
        messages = read_conversation(value, column)
        return "messages" if any(each["role"] == "assistant" for each in messages) else "prompt", messages
    return None
