"""Runs a chat template, and the small conversations by which its habits are found out."""

from collections.abc import Callable
from typing import Any

from snaketune.data.messages import Message
from snaketune.errors import BadRow, UserError, first_line

Render = Callable[[list[Message], Any, bool], str]

ASKED, SAID, THOUGHT = "probe-question", "probe-reply", "probe-thought"
QUESTION: Message = {"role": "user", "content": ASKED}
REPLY: Message = {"role": "assistant", "content": SAID}
RESULT: Message = {"role": "tool", "content": "probe-result", "name": "probe_call", "tool_call_id": "probe0001"}


def calling(*calls: tuple[str, dict[str, Any]]) -> Message:
    made = [
        {"id": f"probe{number:04}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for number, (name, arguments) in enumerate(calls, 1)
    ]
    return {"role": "assistant", "content": "", "tool_calls": made}


def schema(name: str, parameters: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "description": "d", "parameters": parameters}}


CALL = calling(("probe_call", {"x": 1}))
TOOLS = [schema("probe_schema", {"type": "object", "properties": {}})]


def renderer(tokenizer: Any, template: str, /, **options: Any) -> Render:
    """`apply_chat_template` without its work for every call, which would double the time of tokenizing."""
    from jinja2 import TemplateError
    from transformers.utils import chat_template_utils as templating

    try:
        compiled = templating._compile_jinja_template(template)
    except TemplateError as error:
        raise UserError(f"the chat template is not valid Jinja: {error}. Mend it, or set `template:`.") from None
    variables = tokenizer.special_tokens_map | {"documents": None} | options

    def render(messages: list[Message], tools: Any, ask: bool) -> str:
        if any("reasoning_content" in message for message in messages):
            messages = templating._alias_reasoning_fields([dict(message) for message in messages])
        try:
            return compiled.render(variables, messages=messages, tools=tools, add_generation_prompt=ask)
        except Exception as error:  # a template is a program, and can raise anything
            raise BadRow("the chat template refuses the row", detail=first_line(error)) from None

    return render


def tried(render: Render, messages: list[Message], tools: Any = None, ask: bool = False) -> str:
    """Nothing, if the template refuses."""
    try:
        return render(messages, tools, ask)
    except BadRow:
        return ""


def after_question(render: Render, *messages: Message, ask: bool = False) -> str:
    """What follows the question when these messages do."""
    tools = TOOLS if any("tool_calls" in message for message in messages) else None
    return tried(render, [QUESTION, *messages], tools, ask).partition(ASKED)[2]
