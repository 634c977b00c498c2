"""Reads a chat completion: its reply, whether that is whole, and the fields that nothing here knows."""

import json
import re
from collections.abc import Collection
from typing import Any

from snaketune.data.images.content import as_text
from snaketune.data.messages import Completion, Message
from snaketune.data.tools.calls import read_calls
from snaketune.data.tracked_keys import TrackedKeys
from snaketune.errors import BadRow
from snaketune.inference.cache import Entry
from snaketune.inference.client import REFUSED
from snaketune.inference.endpoint import faults, openai_format
from snaketune.inference.endpoint.faults import BROKEN, FAILED, ROW, Fault, printable

WHOLE = ("stop", "tool_calls", "function_call", "eos", "eos_token", "stop_sequence", "end_turn", "tool_use", "complete")
CUT = ("length", "max_tokens", "model_length", "model_context_window_exceeded")
FILTERED = (
    *("content_filter", "refusal", "safety", "recitation", "blocklist", "prohibited_content", "spii"),
    *("sensitive", "guardrail_intervened"),
)
"""Beginnings, since Gemini writes `content_filter: RECITATION`."""
INTERRUPTED = ("error", "abort", "insufficient_system_resource")

IN_BODY = (
    *("id", "object", "created", "model", "system_fingerprint", "service_tier", "provider", "metadata", "moderation"),
    *("openrouter_metadata", "prompt", "prompt_filter_results", "prompt_logprobs", "prompt_token_ids", "time_info"),
    *("x_groq", "usage_breakdown", "stats"),
)
IN_CHOICE = (
    *("index", "logprobs", "top_logprobs", "seed", "token_ids"),
    *("stop_reason", "matched_stop", "content_filter_results"),
)
IN_MESSAGE = ("role", "name", "model", "prefix", "annotations", "reasoning_details", "extra_content")
IN_PART = ("id", "index", "type", "signature", "extra_content")
"""The fields that say nothing of what the reply is. Signatures go back to the server with their message."""
CACHED = ("cached_tokens", "num_cached_tokens", "prompt_cache_hit_tokens", "cache_read_input_tokens", "cache_n")

HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")
FEWEST_WORDS = 256
"""A shorter prompt fits any context, so a low count for it is no sign of a cut."""
TOKENS_PER_WORD, BYTES_PER_TOKEN = 0.9, 12
"""Bounds that leave room for any tokenizer. The second is for scripts without spaces."""


def to_entry(text: str) -> Entry:
    """Return what is kept of the body of a 200, or raise the fault that it reports."""
    try:
        body = TrackedKeys(json.loads(text), harmless=IN_BODY)
        if error := body.take("error"):
            raise faults.classify(200, {"error": error})
        choice = body.open(body.take("choices")[0], "choices[0]", IN_CHOICE)
        if error := choice.take("error"):
            raise faults.classify(200, {"error": error})
        finish, native = choice.take("finish_reason"), choice.take("native_finish_reason")
        finish = native if str(native).lower().startswith((*CUT, *FILTERED)) else finish
        usage, timings = body.take("usage", default={}), body.take("timings", default={})
        counts = [usage, usage.get("prompt_tokens_details") or {}, timings]
        cached = max(int(each.get(name) or 0) for each in counts for name in CACHED)
        return {
            "message": choice.take("message"),
            "finish": finish,
            "tokens": [int(usage.get(f"{part}_tokens") or 0) for part in ("prompt", "completion")],
            "cached": cached + int(usage.get("cache_creation_input_tokens") or 0),
            "unread": list(body.unread()),
        }
    except (BadRow, ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        raise Fault(FAILED, "its answer is no chat completion") from None


def check(entry: Entry, prompt: dict[str, Any], also_whole: Collection[str | None] = ()) -> Completion:
    """Read an entry, new or cached, and raise a fault unless it is the model's own reply to the whole prompt."""
    finish, spelt = str(entry["finish"]).lower(), printable(json.dumps(entry["finish"]))
    if finish in INTERRUPTED:
        raise Fault(FAILED, f"the reply ends with the finish_reason {spelt}")
    if entry["message"] is None and finish.startswith(FILTERED):
        raise Fault(ROW, f"no message, and the finish_reason {spelt}")
    if finish not in (*WHOLE, *CUT) and not finish.startswith(FILTERED) and entry["finish"] not in also_whole:
        fix = f"If such a reply is whole, give the endpoint `finish_reasons: [{spelt}]`"
        raise Fault(BROKEN, f"the finish_reason {spelt} is not known. {fix}")
    try:
        found, _ = read(entry)
    except (BadRow, TypeError):
        raise Fault(FAILED, "its answer is no chat completion") from None
    _require_whole_prompt(entry, prompt)
    if found.stopped and not found.fault:
        if HALF_A_CHARACTER.search(found.text + found.reasoning):
            raise Fault(BROKEN, "the reply holds half a character")
        if not found.text.strip():
            fault = Fault(BROKEN, "the reply is empty")
            fault.entry = entry
            raise fault
    return found


def read(entry: Entry) -> tuple[Completion, list[str]]:
    """Take an entry's message apart, and list its unread fields. A malformed call joins the content, as text."""
    message, finish = (
        TrackedKeys(entry["message"] or {}, "choices[0].message", IN_MESSAGE),
        str(entry["finish"]).lower(),
    )
    parts = {"content": "", "reasoning": "", "refusal": str(message.take("refusal", default=""))}
    closed = _gather(message, "content", "content", parts)
    content, reasoning = parts["content"], str(message.take("reasoning_content", "reasoning") or parts["reasoning"])
    if not reasoning and "</think>" in content:
        reasoning, _, content = (part.strip() for part in content.replace("<think>", "", 1).rpartition("</think>"))
    if content.lstrip().startswith("<think>") and "</think>" not in content:
        reasoning, content, closed = reasoning + content.replace("<think>", "", 1).strip(), "", False
    given = _calls(message)
    try:
        calls = [{key: call[key] for key in ("type", "function")} for call in read_calls(given, "")]
    except BadRow:
        calls, content = [], openai_format.text_of(content, given)
    reply = Completion(content, reasoning, calls, openai_format.text_of(content, calls), closed and finish not in CUT)
    refusal = parts["refusal"] or (entry["finish"] if finish.startswith(FILTERED) else "")
    if refusal or not reply.stopped:  # it may end inside a character
        reply = Completion(*valid_unicode(reply))
    if refusal := printable(refusal):
        reply = reply._replace(fault=REFUSED, detail=refusal)
    return reply, [*entry.get("unread", ()), *message.unread()]


def valid_unicode(value: Any) -> Any:
    """Return a JSON value with U+FFFD in the place of each half character, which no file or request could hold."""
    return json.loads(HALF_A_CHARACTER.sub("\ufffd", json.dumps(value, ensure_ascii=False)))


def _gather(keys: TrackedKeys, name: str, into: str, parts: dict[str, str]) -> bool:
    """Add a text, or a list of typed parts, to `parts`. Return whether all thinking in it was closed."""
    value, closed = keys.take(name, default=""), True
    if not isinstance(value, list):
        parts[into] += value
        return True
    for index, each in enumerate(value):
        part = keys.open(each, f"{keys.at(name)}[{index}]", IN_PART)
        kind = part.peek("type") or "text"
        if kind in ("thinking", "reasoning"):
            inner = next(filter(part.__contains__, ("thinking", "summary")), "text")
            closed &= _gather(part, inner, "reasoning", parts) & (part.take("closed") is not False)
        elif kind == "refusal":
            _gather(part, "refusal", "refusal", parts)
        elif kind in ("text", "output_text", "summary_text"):
            _gather(part, "text", into, parts)
    return closed


def _calls(message: TrackedKeys) -> list[Message]:
    listed = enumerate(message.take("tool_calls", default=[]))
    calls = [message.open(call, f"{message.at('tool_calls')}[{index}]", IN_PART) for index, call in listed]
    functions = [call.child("function") if "function" in call else call for call in calls]
    if not functions and message.peek("function_call"):
        functions = [message.child("function_call")]
    return [
        {"function": {"name": each.take("name"), "arguments": each.take("arguments", "input", "parameters") or {}}}
        for each in functions
    ]


def _require_whole_prompt(entry: Entry, prompt: dict[str, Any]) -> None:
    """Reject a reply from fewer tokens than the prompt has words. Templates may drop earlier turns' reasoning."""
    if not entry["tokens"][0]:
        return
    counted = entry["tokens"][0] + entry.get("cached", 0)
    texts = [as_text(each, "").rpartition("</think>")[2] for each in prompt["messages"]]
    sizes = [len(word.encode()) for text in texts for word in re.sub(r"[^\w\s]|_", "", text).split()]
    words = sum(max(1, size // BYTES_PER_TOKEN) for size in sizes)
    if words >= FEWEST_WORDS and counted < TOKENS_PER_WORD * words:
        raise Fault(
            ROW,
            f"the server read {counted:,} tokens of a prompt of about {words:,} words, so it cut the prompt. "
            "Raise its context length: for Ollama, OLLAMA_CONTEXT_LENGTH or the model's `num_ctx`",
        )
