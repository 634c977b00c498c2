"""A release's chat template: the model's own, behind a preamble that gives a bare request the prompt of training."""

import json
import re
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from snaketune.models.saving import PROCESSORS_TEMPLATE
from snaketune.release.request_defaults import RequestDefaults
from snaketune.system.files import read_json, write_json, write_text
from snaketune.tokens import templates

FILE = "chat_template.jinja"
ESCAPES = str.maketrans({"\\": "\\\\", "'": "\\'", "\n": "\\n", "\r": "\\r", "\t": "\\t"})
"""All that both Jinja2 and llama.cpp's Jinja read."""


def write(folder: Path, tokenizer: PreTrainedTokenizerBase, defaults: RequestDefaults) -> None:
    """Put the template into the folder, and into its tokenizer. A processor's own gets the same preamble."""
    tokenizer.chat_template = build(tokenizer, defaults)
    write_text(folder / FILE, tokenizer.chat_template)
    if (file := folder / PROCESSORS_TEMPLATE).is_file():
        own = templates.reading_text(tokenizer, read_json(file)["chat_template"], [])
        write_json(file, {"chat_template": _preamble(defaults) + own})


def build(tokenizer: PreTrainedTokenizerBase, defaults: RequestDefaults) -> str:
    """Build the template. One that knows no tools shows them as text, as in evals, so no server drops them."""
    return _preamble(defaults) + templates.covering(tokenizer, tokenizer.chat_template, ["tools"], [])


def _preamble(defaults: RequestDefaults) -> str:
    variables = {name: value for name, value in defaults.variables.items() if name.isidentifier()}
    lines = [f"{{%- set {name} = {name} | default({_literal(value)}) -%}}\n" for name, value in variables.items()]
    lines.append(f"{{%- set trained_system = {_literal(defaults.system)} -%}}\n")
    return "".join(lines) + Path(__file__).with_name("as_sent.jinja").read_text()


def _literal(value: Any) -> str:
    """Spell a JSON value in Jinja.

    Servers guess a template's habits from words in its source, such as `<think>` and `tool_calls`. So text is cut
    after each mark that such a word has, and joined when the template runs.
    """
    if isinstance(value, str):
        pieces = [f"'{piece.translate(ESCAPES)}'" for piece in re.split(r"(?<=[<\[{_%])(?=.)", value, flags=re.DOTALL)]
        return pieces[0] if len(pieces) == 1 else f"([{', '.join(pieces)}] | join(''))"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(each)}" for key, each in value.items()) + " }"
    return "none" if value is None else json.dumps(value)
