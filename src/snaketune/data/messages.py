"""The types of a message and of a generated reply."""

from typing import Any, NamedTuple

from snaketune.data.records import Row

Message = dict[str, Any]

MESSAGE_LISTS = ("messages", "prompt", "chosen", "rejected", "completion")


class TokenLogProb(NamedTuple):
    """A generated token's log-probability, from before any temperature, bias or penalty."""

    token: int
    log_prob: float
    likeliest: list[tuple[int, float]]


class Completion(NamedTuple):
    """A reply that a model generated: its parts, its tokens, and how it ended."""

    content: str = ""
    reasoning: str = ""
    tool_calls: list[dict[str, Any]] = []
    text: str = ""
    """All of it as it was generated, but for the stop token."""
    stopped: bool = False
    """The model ended it, and not a limit."""
    ids: list[int] = []
    """An endpoint gives their number only, so there they are zeros."""
    prompt_tokens: int = 0
    fault: str = ""
    """Why it is not a whole reply."""
    detail: str = ""
    logprobs: list[TokenLogProb] = []
    """Of each token but the stop token, if they were requested."""
    server_message: Message | None = None
    """An endpoint's message, as it came."""
    log_prob: float | None = None
    """Of a whole reply under a grammar, among those that the grammar allows."""
    probability: float | None = None
    """That a label is right."""

    @property
    def finish_reason(self) -> str:
        return "length" if not self.stopped else "tool_calls" if self.tool_calls else "stop"

    @property
    def message(self) -> Message:
        extras = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.content} | {key: part for key, part in extras.items() if part}


def is_trained(message: Message) -> bool:
    """Tell whether a message is a reply that counts in the loss."""
    return message["role"] == "assistant" and message.get("weight", 1) != 0


def messages_of(row: Row) -> list[Message]:
    """List every message of a shaped row, those of both sides of a pair included."""
    return [message for key in MESSAGE_LISTS if isinstance(row.get(key), list) for message in row[key]]
