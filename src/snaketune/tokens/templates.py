"""Chooses a model's chat template, and writes into it everything that decides how rows are rendered.

The result is an ordinary template, saved with the model, so that serving builds the prompts that training saw.
"""

from __future__ import annotations

import datetime
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from snaketune.config.models import PLAIN_TEMPLATE, TEMPLATES
from snaketune.data.images.content import image_part, text_part
from snaketune.errors import UserError
from snaketune.tokens.image_processor import ImageProcessor
from snaketune.tokens.marks import after_reply, read_marks, stop_token
from snaketune.tokens.probes import ASKED, CALL, QUESTION, REPLY, RESULT, TOOLS, calling, tried
from snaketune.tokens.rendering import renderer
from snaketune.upstream import chat_templates

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


FIXED_DATE = datetime.datetime(2024, 7, 26)
"""What Llama 3's templates print when they cannot read a clock."""


def choose(
    tokenizer: PreTrainedTokenizerBase, name: str | None, options: dict[str, Any], reasons: bool, notes: list[str]
) -> str:
    """Return the template named, else the tokenizer's, else `plain`, with `options` and a fixed date written in.

    `reasons` says whether the training replies think. What the user should know is added to `notes`.
    """
    if name is None and tokenizer.chat_template is None:
        notes.append("the base has no chat template, so it gets the `plain` one: 'User:', 'Assistant:', end of text")
        name = PLAIN_TEMPLATE
    if name is None:
        template = tokenizer.get_chat_template()
    elif name == PLAIN_TEMPLATE:
        template = _jinja("plain")
    elif name in TEMPLATES:
        template = chat_templates.trl_chat_template(TEMPLATES[name])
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
    elif reasons and "thinking" not in options and _thinks_only_if_told(tokenizer, template):
        options = options | {"thinking": True}
    template = reading_text(tokenizer, template, notes)
    for option, value in options.items():
        earlier = rf"\{{%- set {option} = {option} \| default\(.*?\) -%\}}"
        template = _default(option, value) + re.sub(earlier, "", template)
    return _with_known_stop(tokenizer, template, notes)


def _thinks_only_if_told(tokenizer: PreTrainedTokenizerBase, template: str) -> bool:
    off, on = (tried(renderer(tokenizer, template, **told), [QUESTION], ask=True) for told in ({}, {"thinking": True}))
    return off.endswith("</think>") and on.endswith("<think>")


def reading_text(tokenizer: PreTrainedTokenizerBase, template: str, notes: list[str]) -> str:
    """Make the template take a message's content as text. Some vision models' take only a list of parts."""
    if ASKED in tried(renderer(tokenizer, template), [QUESTION, REPLY]):
        return template
    wrapped = _jinja("as_parts") + template
    if ASKED not in tried(renderer(tokenizer, wrapped), [QUESTION, REPLY]):
        return template
    notes.append("the chat template takes content only as a list of parts, so the saved one takes plain text too")
    return wrapped


def showing_images(tokenizer: PreTrainedTokenizerBase, images: ImageProcessor, notes: list[str]) -> None:
    """Give the tokenizer its processor's template, if its own shows no image."""
    asked = [QUESTION | {"content": [image_part(""), text_part(ASKED)]}]
    own = tokenizer.chat_template and tried(renderer(tokenizer, tokenizer.get_chat_template()), asked)
    if images.exists and images.placeholder not in (own or "") and images.chat_template:
        notes.append("the tokenizer's chat template shows no image, so the saved one is the processor's")
        tokenizer.chat_template = images.chat_template


def _jinja(name: str) -> str:
    return (Path(__file__).with_name("jinja") / f"{name}.jinja").read_text()


def _default(option: str, value: Any) -> str:
    return f"{{%- set {option} = {option} | default({json.dumps(value)}) -%}}"


def covering(tokenizer: PreTrainedTokenizerBase, template: str, features: Collection[str], notes: list[str]) -> str:
    """Make the template show these `features`: a preamble writes tools or reasoning as text if it cannot."""
    exchange = tried(renderer(tokenizer, template), [QUESTION, CALL, RESULT, REPLY], TOOLS)
    lacks = {
        "tools": "tools" in features
        and not all(word in exchange for word in ("probe_schema", "probe_call", "probe-result")),
        "reasoning": "reasoning" in features
        and "reasoning_as_text = true" not in template
        and not read_marks(tokenizer, template).own,
    }
    if "tools" in features and not lacks["tools"] and _needs_named_results(tokenizer, template):
        template = _jinja("named_results") + template
    if "results_without_ids" in features and not lacks["tools"]:
        template = pairing_results(tokenizer, template)
    if not any(lacks.values()):
        return template
    missing = " or ".join(feature for feature, lacking in lacks.items() if lacking)
    notes.append(f"the chat template cannot show {missing}, so the saved one writes them as text")
    switches = "".join(f"{{%- set {name}_as_text = {json.dumps(lacking)} -%}}" for name, lacking in lacks.items())
    preamble = switches + _jinja("as_text")
    if lacks["tools"] and not tried(renderer(tokenizer, preamble + template), [QUESTION, REPLY], TOOLS):
        notes.append("the chat template takes no system message, so the saved one puts it before the first question")
        preamble += _jinja("as_user")
    return preamble + template


def _needs_named_results(tokenizer: PreTrainedTokenizerBase, template: str) -> bool:
    """Tell whether it refuses a result that does not say whose it is, or makes up a name."""
    nameless = {"role": "tool", "content": RESULT["content"]}
    text = tried(renderer(tokenizer, template), [QUESTION, CALL, nameless, REPLY], TOOLS)
    return not text or "unknown" in text.partition(ASKED)[2]


def pairing_results(tokenizer: PreTrainedTokenizerBase, template: str) -> str:
    """Add a preamble if, without ids, the template gives the results of parallel calls the wrong names, or none."""
    calls = calling(("probe_one", {}), ("probe_two", {}))["tool_calls"]
    result = {"role": "tool", "content": RESULT["content"]}
    marked = [CALL | {"tool_calls": calls}, *(result | {"tool_call_id": call["id"]} for call in calls)]
    bare = [CALL | {"tool_calls": [{key: call[key] for key in ("type", "function")} for call in calls]}, result, result]
    paired = _jinja("paired_results") + template
    right, as_is, mended = (
        tried(renderer(tokenizer, text), [QUESTION, *messages, REPLY], TOOLS)
        for text, messages in ((template, marked), (template, bare), (paired, bare))
    )
    return paired if as_is != right == mended else template


def _with_known_stop(tokenizer: PreTrainedTokenizerBase, template: str, notes: list[str]) -> str:
    if stop_token(tokenizer, template):
        return template
    marker = re.match(r"\s*(<[^<>\s]+>)", after_reply(tokenizer, template))
    if marker and tokenizer.eos_token and marker[1] in template:
        notes.append(f"the tokenizer has no {marker[1]} token, so turns end with its own {tokenizer.eos_token}")
        return template.replace(marker[1], tokenizer.eos_token)
    raise UserError(
        "the chat template ends a reply with no control token, so the model could not learn to stop. "
        "Put {{ eos_token }} after the reply, or set `template: plain`."
    )
