"""Chooses a model's chat template, and writes into it everything that decides how rows are rendered.

The result is an ordinary template, saved with the model, so that serving builds the prompts that training saw.
"""

import datetime
import importlib.util
import json
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from snaketune.config.models import PLAIN_TEMPLATE, TEMPLATES
from snaketune.data.messages import Message
from snaketune.errors import BadRow, UserError, first_line

FIXED_DATE = datetime.datetime(2024, 7, 26)
"""What Llama 3's templates print when they cannot read a clock."""

Render = Callable[[list[Message], Any, bool], str]

_QUESTION: Message = {"role": "user", "content": "probe-question"}
_REPLY: Message = {"role": "assistant", "content": "probe-reply"}


def load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise cannot_load(f"the tokenizer in {folder}", error) from error
    if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise UserError(f"{folder}: has no usable tokenizer. Save one there with tokenizer.save_pretrained.")
    return tokenizer


def padding_id(tokenizer: Any) -> int | None:
    return tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id


def cannot_load(what: str, error: Exception) -> UserError:
    if "trust_remote_code" in str(error):
        return UserError(f"{what} needs its own code. Read that code, then set `trust_remote_code: true` on the model.")
    return UserError(f"cannot load {what}: {first_line(error)[:300].rstrip('.')}. Check that the files are whole.")


def renderer(tokenizer: Any, template: str) -> Render:
    """`apply_chat_template` without its work for every call, which would double the time of tokenizing."""
    from jinja2 import TemplateError
    from transformers.utils import chat_template_utils as templating

    try:
        compiled = templating._compile_jinja_template(template)
    except TemplateError as error:
        raise UserError(f"the chat template is not valid Jinja: {error}. Mend it, or set `template:`.") from None
    variables = tokenizer.special_tokens_map | {"documents": None}

    def render(messages: list[Message], tools: Any, ask: bool) -> str:
        if any("reasoning_content" in message for message in messages):
            messages = templating._alias_reasoning_fields([dict(message) for message in messages])
        try:
            return compiled.render(variables, messages=messages, tools=tools, add_generation_prompt=ask)
        except (TemplateError, TypeError, IndexError) as error:
            raise BadRow("the chat template refuses the row", detail=first_line(error)) from None

    return render


def choose(tokenizer: Any, name: str | None, options: dict[str, Any], reasons: bool, notes: list[str]) -> str:
    """The template named, else the tokenizer's, else `plain`. `reasons` says whether the training replies think."""
    if name is None and tokenizer.chat_template is None:
        notes.append("the base has no chat template, so it gets the `plain` one: 'User:', 'Assistant:', end of text")
        name = PLAIN_TEMPLATE
    if name is None:
        template = tokenizer.get_chat_template()
    elif name == PLAIN_TEMPLATE:
        template = Path(__file__).with_name("plain.jinja").read_text()
    elif name in TEMPLATES:
        trl = importlib.util.find_spec("trl")
        assert trl and trl.origin
        template = (Path(trl.origin).parent / "chat_templates" / f"{TEMPLATES[name]}.jinja").read_text("utf-8")
    else:
        try:
            template = Path(name).read_text("utf-8-sig")
        except UnicodeError:
            raise UserError(f"{name}: not UTF-8 text. Save the template as UTF-8.") from None
    template = re.sub(r"strftime_now\((['\"])(.*?)\1\)", lambda m: json.dumps(FIXED_DATE.strftime(m[2])), template)
    for option in options:
        if not re.search(rf"\b{option}\b", template):
            raise UserError(f"template_options.{option}: the chat template has no such variable. Remove it.")
    if "enable_thinking" in template and "enable_thinking" not in options:
        if not reasons and _default("enable_thinking", False) not in template:
            notes.append("no reply has reasoning, so the saved template turns thinking off (`template_options`)")
        options = options | {"enable_thinking": reasons}
    for option, value in options.items():
        earlier = rf"\{{%- set {option} = {option} \| default\(.*?\) -%\}}"
        template = _default(option, value) + re.sub(earlier, "", template)
    return _with_known_stop(tokenizer, template, notes)


def _default(option: str, value: Any) -> str:
    return f"{{%- set {option} = {option} | default({json.dumps(value)}) -%}}"


def covering(tokenizer: Any, template: str, features: Collection[str], notes: list[str]) -> str:
    """The template, behind a preamble that writes tools or reasoning as text if it cannot show them itself."""
    render = renderer(tokenizer, template)

    def shows(messages: list[Message], tools: Any, *words: str) -> bool:
        try:
            return all(word in render(messages, tools, False) for word in words)
        except BadRow:
            return False

    function = {"name": "probe_schema", "description": "d", "parameters": {"type": "object", "properties": {}}}
    call = {"id": "probe0001", "type": "function", "function": {"name": "probe_call", "arguments": {"x": 1}}}
    exchange = [
        _QUESTION,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "probe-result", "name": "probe_call", "tool_call_id": "probe0001"},
        _REPLY,
    ]
    tools = [{"type": "function", "function": function}]
    lacks = {
        "tools": "tools" in features and not shows(exchange, tools, "probe_schema", "probe_call", "probe-result"),
        "reasoning": "reasoning" in features
        and not shows([_QUESTION, _REPLY | {"reasoning_content": "probe-thought"}], None, "probe-thought"),
    }
    if not any(lacks.values()):
        return template
    missing = " or ".join(feature for feature, lacking in lacks.items() if lacking)
    notes.append(f"the chat template cannot show {missing}, so the saved one writes them as text")
    switches = "".join(f"{{%- set {name}_as_text = {json.dumps(lacking)} -%}}" for name, lacking in lacks.items())
    return switches + Path(__file__).with_name("as_text.jinja").read_text() + template


def control_tokens(tokenizer: Any) -> list[str]:
    """Longest first, for use in a pattern."""
    special = {token.content for token in tokenizer.added_tokens_decoder.values() if token.special}
    return sorted(special, key=lambda token: (-len(token), token))


def _after_reply(tokenizer: Any, template: str) -> str:
    try:
        text = renderer(tokenizer, template)([_QUESTION, _REPLY], None, False)
    except BadRow as fault:
        raise UserError(f"the chat template fails on one question and its reply: {fault}. Set `template:`.") from None
    if _REPLY["content"] not in text:
        raise UserError("the chat template does not show the assistant's reply. Mend it, or set `template:`.")
    return text.rpartition(_REPLY["content"])[2]


def stop_token(tokenizer: Any, template: str) -> str | None:
    """The control token with which the template ends a reply."""
    ending = _after_reply(tokenizer, template)
    return min((token for token in control_tokens(tokenizer) if token in ending), key=ending.index, default=None)


def _with_known_stop(tokenizer: Any, template: str, notes: list[str]) -> str:
    if stop_token(tokenizer, template):
        return template
    marker = re.match(r"\s*(<[^<>\s]+>)", _after_reply(tokenizer, template))
    if marker and tokenizer.eos_token and marker[1] in template:
        notes.append(f"the tokenizer has no {marker[1]} token, so turns end with its own {tokenizer.eos_token}")
        return template.replace(marker[1], tokenizer.eos_token)
    raise UserError(
        "the chat template ends a reply with no control token, so the model could not learn to stop. "
        "Put {{ eos_token }} after the reply, or set `template: plain`."
    )
