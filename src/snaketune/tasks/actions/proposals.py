"""The `next_action` builder. An action is the tool that the agent calls next, or `respond`."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from snaketune.data import splits
from snaketune.data.messages import Message, is_trained
from snaketune.data.records import Record, Row, each
from snaketune.errors import BadRow, UserError

RESPOND = "respond"
CONVERSATION = "conversation_id"


def action_of(message: Message, arguments: bool) -> str:
    """Return a line for each of the message's calls, or `respond` if it has none."""
    calls = [call["function"] for call in message.get("tool_calls", [])]
    if arguments:
        return "\n".join(f"{c['name']} {json.dumps(c['arguments'], ensure_ascii=False)}" for c in calls) or RESPOND
    return "\n".join(call["name"] for call in calls) or RESPOND


def turns(row: Row, arguments: bool) -> list[tuple[int, str]]:
    """Return the position and the action of each of the agent's turns."""
    if "messages" not in row:
        raise BadRow("the builder needs a conversation", detail="set columns: {messages: COLUMN}")
    return [
        (at, action_of(message, arguments)) for at, message in enumerate(row["messages"]) if at and is_trained(message)
    ]


def as_context(message: Message, max_characters: int | None) -> Message:
    """Cut a message short, and keep it from being trained."""
    unweighted = {"weight": 0} if message["role"] == "assistant" else {}
    return message | {"content": message["content"][:max_characters]} | unweighted


def identified(messages: list[Message], row: Row) -> Row:
    """Name a conversation, unless its row does.

    It is then split by what its user and tools said, so that mending an action does not move it.
    """
    if CONVERSATION in row:
        return {CONVERSATION: row[CONVERSATION]}
    heard = [message["content"] for message in messages if message["role"] in ("user", "tool")]
    name, drawn_by = (f"{splits.digest(each):016x}" for each in (messages, heard or messages))
    return {CONVERSATION: name, splits.DRAWN_BY: drawn_by}


def check_options(arguments: Any, **counts: Any) -> None:
    for name, value in counts.items():
        if value is not None and (type(value) is not int or value < 1):
            raise UserError(f"options.{name}: should be a whole number above 0, not {value!r}.")
    if not isinstance(arguments, bool):
        raise UserError(f"options.arguments: should be true or false, not {arguments!r}.")


def next_action(
    records: Iterable[Record],
    arguments: bool = False,
    max_characters: int | None = None,
    last_messages: int | None = None,
) -> Iterator[Record]:
    """Make a row of each of the agent's turns: the conversation so far, then the action as the only trained reply.

    `max_characters` cuts each earlier message; `last_messages` keeps that many of them, beside the system message.
    """
    check_options(arguments, max_characters=max_characters, last_messages=last_messages)

    def rows(row: Row) -> Iterator[Row]:
        actions = turns(row, arguments)
        context = [as_context(message, max_characters) for message in row["messages"]]
        others = identified(row["messages"], row) | row
        opening = context[:1] if context[0]["role"] == "system" else []
        for at, action in actions:
            recent = context[len(opening) : at][-(last_messages or 0) :]
            yield others | {"messages": [*opening, *recent, {"role": "assistant", "content": action}]}

    return each(records, rows)
