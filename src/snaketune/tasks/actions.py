"""An agent's next action: the tool that it calls next, or `respond`."""

import json
from collections.abc import Iterable, Iterator

from snaketune.data.builders import Builder
from snaketune.data.messages import Message, is_trained
from snaketune.data.records import Record, Row, each
from snaketune.errors import BadRow, UserError

RESPOND = "respond"


def action_of(message: Message, arguments: bool) -> str:
    calls = [call["function"] for call in message.get("tool_calls", [])]
    if arguments:
        return "\n".join(f"{c['name']} {json.dumps(c['arguments'], ensure_ascii=False)}" for c in calls) or RESPOND
    return "\n".join(call["name"] for call in calls) or RESPOND


def next_action(
    records: Iterable[Record],
    arguments: bool = False,
    max_characters: int | None = None,
    last_messages: int | None = None,
) -> Iterator[Record]:
    """A row for each of the agent's turns: the conversation so far, then the action as the only trained reply.

    `max_characters` cuts each earlier message; `last_messages` keeps that many of them, beside the system message.
    """
    for name, value in (("max_characters", max_characters), ("last_messages", last_messages)):
        if value is not None and (type(value) is not int or value < 1):
            raise UserError(f"options.{name}: should be a whole number above 0, not {value!r}.")
    if not isinstance(arguments, bool):
        raise UserError(f"options.arguments: should be true or false, not {arguments!r}.")

    def rows(row: Row) -> Iterator[Row]:
        if "messages" not in row:
            raise BadRow("next_action needs a conversation", detail="set columns: {messages: COLUMN}")
        context: list[Message] = []
        for message in row["messages"]:
            if is_trained(message) and context:
                opening = context[:1] if context[0]["role"] == "system" else []
                recent = context[len(opening) :][-(last_messages or 0) :]
                action = {"role": "assistant", "content": action_of(message, arguments)}
                yield row | {"messages": [*opening, *recent, action]}
            unweighted = {"weight": 0} if message["role"] == "assistant" else {}
            context.append(message | {"content": message["content"][:max_characters]} | unweighted)

    return each(records, rows)


BUILDERS = {"next_action": Builder(next_action, takes_shaped_rows=True)}
