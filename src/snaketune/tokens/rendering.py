"""Runs a chat template."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from snaketune.data.messages import Message
from snaketune.errors import BadRow, UserError, first_line
from snaketune.upstream import chat_templates

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


Render = Callable[[list[Message], Any, bool], str]
"""Takes messages, tools and `add_generation_prompt`. It raises `BadRow` if the template refuses them."""


def renderer(tokenizer: PreTrainedTokenizerBase, template: str, /, **options: Any) -> Render:
    """Return a function that renders as `apply_chat_template` does, with these variables of the template.

    It leaves out the work that transformers repeats for every call, which would double the time of tokenizing.
    """
    from jinja2 import TemplateError

    try:
        compiled = chat_templates.compile_template(template)
    except TemplateError as error:
        raise UserError(f"the chat template is not valid Jinja: {error}. Mend it, or set `template:`.") from None
    variables = tokenizer.special_tokens_map | {"documents": None} | options

    def render(messages: list[Message], tools: Any, add_generation_prompt: bool) -> str:
        if any("reasoning_content" in message for message in messages):
            messages = chat_templates.with_reasoning_aliases(messages)
        try:
            return compiled.render(
                variables, messages=messages, tools=tools, add_generation_prompt=add_generation_prompt
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise BadRow("the chat template refuses the row", detail=first_line(error)) from None

    return render
