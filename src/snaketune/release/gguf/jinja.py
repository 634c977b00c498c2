"""Respells a chat template for llama.cpp, whose Jinja has no `dict()` and no `map` of a filter.

The preambles themselves cannot change: their bytes are in the keys of users' models.
"""

import re
from collections.abc import Sequence

OPTIONAL = ("tool_calls", "reasoning_content", "name", "tool_call_id")
TOOLS = r"tools | map('tojson') | join('\n')"
LISTING = (
    r"{%- set listed = namespace(tools='') -%}{%- for tool in tools or [] -%}"
    r"{%- set listed.tools = listed.tools + ('' if loop.first else '\n') + tool | tojson -%}{%- endfor -%}"
)
COPIES = (
    ("message", "content", "as_text.content"),
    ("message", "content", "as_sent.content"),
    ("message", "content", "parts"),
    ("message", "name", "named.waiting[0].function.name"),
    ("messages[1]", "content", r"messages[0].content + '\n\n' + messages[1].content"),
)
"""Each `dict(MESSAGE, KEY=VALUE)` of the preambles."""
THINKING = re.compile(r"(?<=\{%- set enable_thinking = )enable_thinking \| default\((true|false)\)")
UNDATED = (
    "{%- if date_string is defined and date_string == strftime_now('%d %b %Y') -%}"
    "{%- set date_string = no_date_string -%}{%- endif -%}"
)
TAKES_PARTS = "{%- set first_part = messages[0].content and messages[0].content[0] -%}"
"""Unless llama.cpp sees a template index the content, it joins parts of text itself, and not as training does."""


def respelt(template: str) -> str:
    """Respell our preambles, and undo the two variables that llama.cpp sets where a request does not.

    It turns `enable_thinking` on, which a template cannot tell from a request for that, and gives today's date.
    """
    if (default := THINKING.search(template)) and default[1] == "false":
        template = THINKING.sub("false", template, count=1)
    if "as_sent.content" in template:
        template = TAKES_PARTS + template
    if "date_string" in template:
        template = UNDATED + template
    for message, key, value in COPIES:
        fields = {"role": f"{message}.role", "content": f"{message}.content", key: value}
        copy = _literal(fields, message, [each for each in OPTIONAL if each != key])
        template = template.replace(f"dict({message}, {key}={value})", copy)
    plain = _literal({"role": "message.role", "content": "as_text.content"}, "thought", ["reasoning_content"])
    template = template.replace("dict(thought, role=message.role, content=as_text.content)", plain)
    ours = "as_text.opening" in template and TOOLS in template
    return LISTING + template.replace(TOOLS, "listed.tools", 1) if ours else template


def _literal(fields: dict[str, str], source: str, optional: Sequence[str]) -> str:
    """A key that the source lacks must stay out, since templates ask whether it is there."""
    if not optional:
        return "{" + ", ".join(f"'{key}': {value}" for key, value in fields.items()) + "}"
    key, *rest = optional
    having, lacking = (_literal(each, source, rest) for each in (fields | {key: f"{source}.{key}"}, fields))
    return f"({having} if '{key}' in {source} else {lacking})"
