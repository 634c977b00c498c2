"""Checks a model's tool calls, and runs those whose tools are functions. What is wrong goes back as a message."""

import inspect
import json
from typing import Any

from snaketune.data.messages import Message
from snaketune.data.tools.functions import EPISODE, Function
from snaketune.data.tools.validation import schema_violation
from snaketune.rollouts.environments import Episode, awaited

UNREADABLE: Message = {"role": "user", "content": "Error: that tool call is malformed. Write it again."}
NOT_RUN = "Error: not run, since another call of this reply is malformed."


def fault_of(call: dict[str, Any], tools: list[dict[str, Any]]) -> str:
    """Return what to tell the model of a call that does not fit its tool's schema, and else nothing."""
    return f"Error: {breach}" if (breach := schema_violation(call, tools)) else ""


def run(function: Function, arguments: dict[str, Any], episode: Episode) -> str:
    """Call a tool, and return its result as text."""
    own = {EPISODE: episode} if EPISODE in inspect.signature(function).parameters else {}
    found = awaited(function(**arguments | own))
    return json.dumps(found, ensure_ascii=False, default=str) if isinstance(found, dict | list) else str(found)


def result(call: dict[str, Any], text: str) -> Message:
    """Make the tool message that answers a call."""
    return {"role": "tool", "content": text, "name": call["function"]["name"]}
