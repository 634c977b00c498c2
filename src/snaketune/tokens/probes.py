"""Small conversations that are rendered to find out what a chat template does with each kind of message."""

from typing import Any

from snaketune.data.messages import Message
from snaketune.data.tools.calls import make_call
from snaketune.errors import BadRow
from snaketune.tokens.rendering import Render

ASKED, SAID, THOUGHT = "probe-question", "probe-reply", "probe-thought"
QUESTION: Message = {"role": "user", "content": ASKED}
REPLY: Message = {"role": "assistant", "content": SAID}
RESULT: Message = {"role": "tool", "content": "probe-result", "name": "probe_call", "tool_call_id": "probe0001"}


def calling(*calls: tuple[str, dict[str, Any]]) -> Message:
    """Return a reply that makes these calls, each a name and its arguments."""
    made = [make_call(name, arguments, f"probe{number:04}") for number, (name, arguments) in enumerate(calls, 1)]
    return {"role": "assistant", "content": "", "tool_calls": made}


def schema(name: str, parameters: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "description": "d", "parameters": parameters}}


CALL = calling(("probe_call", {"x": 1}))
TOOLS = [schema("probe_schema", {"type": "object", "properties": {}})]


def tried(render: Render, messages: list[Message], tools: Any = None, ask: bool = False) -> str:
    """Render the messages, or return the empty text if the template refuses them."""
    try:
        return render(messages, tools, ask)
    except BadRow:
        return ""


def after_question(render: Render, *messages: Message, ask: bool = False) -> str:
    """Render the question and these messages, and return what follows the question."""
    tools = TOOLS if any("tool_calls" in message for message in messages) else None
    return tried(render, [QUESTION, *messages], tools, ask).partition(ASKED)[2]
