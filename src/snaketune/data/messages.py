"""Messages and replies, and the readers that make them from a row's values."""

from typing import Any, NamedTuple

from snaketune.data.records import Row

Message = dict[str, Any]

MESSAGE_LISTS = ("messages", "prompt", "chosen", "rejected", "completion")


class Reply(NamedTuple):
    """What a model generated, in its parts."""

    content: str
    reasoning: str
    tool_calls: list[dict[str, Any]]
    text: str
    """All of it as it was generated, but for the stop token."""
    stopped: bool

    @property
    def message(self) -> Message:
        extras = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.content} | {key: part for key, part in extras.items() if part}


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight", 1) != 0


def messages_of(row: Row) -> list[Message]:
    return [message for key in MESSAGE_LISTS if isinstance(row.get(key), list) for message in row[key]]
