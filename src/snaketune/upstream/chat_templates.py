"""What transformers and TRL use to render and parse chats, and do not document."""

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jinja2 import Template

Message = dict[str, Any]


def compile_template(template: str) -> "Template":
    """Compile a chat template in the Jinja environment of `apply_chat_template`, with its filters and sandbox."""
    from transformers.utils import chat_template_utils

    return chat_template_utils._compile_jinja_template(template)


def with_reasoning_aliases(messages: list[Message]) -> list[Message]:
    """Return the messages with `reasoning_content` under each name that templates read, as transformers gives it."""
    from transformers.utils import chat_template_utils

    return chat_template_utils._alias_reasoning_fields([dict(message) for message in messages])


def parse_response(text: str, response_template: dict[str, Any], prompt: str, tools: Any) -> Message:
    """Parse a reply as `tokenizer.parse_response` does, by a response template that no tokenizer has yet."""
    from transformers.utils import chat_parsing

    return chat_parsing.parse_response(text, response_template, prefix=prompt, tools=tools)


def parse_docstring(docstring: str) -> tuple[str | None, dict[str, str], str | None]:
    """Split a Google-style docstring as `get_json_schema` does: its description, its arguments' and its result's."""
    from transformers.utils import chat_template_utils

    return chat_template_utils.parse_google_format_docstring(docstring)


def trl_chat_template(name: str) -> str:
    """Read one of the chat templates that TRL ships, without importing TRL."""
    trl = importlib.util.find_spec("trl")
    assert trl and trl.origin
    return (Path(trl.origin).parent / "chat_templates" / f"{name}.jinja").read_text("utf-8")


def trl_response_templates() -> list[dict[str, Any]]:
    """List the response templates that TRL has for the model families that it knows."""
    from trl import chat_template_utils

    found = vars(chat_template_utils).values()
    return [each for each in found if isinstance(each, dict) and isinstance(each.get("fields"), dict)]
