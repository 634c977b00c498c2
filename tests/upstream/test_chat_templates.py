"""The undocumented parts of transformers and TRL behind rendering and parsing do what their public parts do."""

import pytest
import tiny

from snaketune.config.models import TEMPLATES
from snaketune.upstream import chat_templates

pytestmark = pytest.mark.unit


def test_a_template_renders_as_under_apply_chat_template():
    template = (
        "{% for m in messages %}\n  {{ m | tojson }}{% if m.role == 'assistant' %}{% break %}{% endif %}\n{% endfor %}"
    )
    messages = [{"role": "user", "content": "<é>"}, {"role": "assistant", "content": "a", "reasoning_content": "r"}]
    ours = chat_templates.compile_template(template).render(messages=chat_templates.with_reasoning_aliases(messages))
    assert ours == tiny.tokenizer(template).apply_chat_template(messages, tokenize=False)
    assert list(messages[1]) == ["role", "content", "reasoning_content"]


def test_one_of_trls_response_templates_parses_the_call_that_its_qwen_template_writes():
    reply = '<tool_call>\n{"name": "f", "arguments": {"x": 1}}\n</tool_call><|im_end|>'
    found = []
    for form in chat_templates.trl_response_templates():
        try:
            found += chat_templates.parse_response(reply, form, "", None).get("tool_calls") or []
        except ValueError:
            continue
    assert {"name": "f", "arguments": {"x": 1}} in [call["function"] for call in found]


@pytest.mark.parametrize("name", TEMPLATES.values())
def test_trl_ships_each_template_that_the_config_names(name):
    assert "add_generation_prompt" in chat_templates.trl_chat_template(name)


def test_a_docstring_is_split_into_its_parts():
    text = "Adds.\n\nArgs:\n    x: The first.\n\nReturns:\n    The sum."
    assert chat_templates.parse_docstring(text) == ("Adds.", {"x": "The first."}, "The sum.")
