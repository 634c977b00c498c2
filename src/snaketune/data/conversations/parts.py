"""Reads a message's content parts: typed as by OpenAI, Anthropic and LangChain, or keyed as by Gemini and Bedrock."""

import json
from dataclasses import dataclass, field
from typing import Any

from snaketune.data.images import values
from snaketune.data.images.content import Part, image_part, text_part
from snaketune.data.json_values import text_of
from snaketune.data.tools.calls import IDS, Call, read_calls, take_call
from snaketune.data.tracked_keys import TrackedKeys
from snaketune.data.unread_keys import NOT_TRAINED, is_media, settle, take_cache_marks
from snaketune.errors import BadRow

TEXTS = ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal")
THOUGHTS = ("reasoning", "thinking")
CALLS = ("tool_call", "tool_use", "function_call")
RESULTS = ("tool_result", "function_call_output")
IMAGES = ("image", "image_url", "input_image")
KEYED = ("text", "json", "reasoningContent", "functionCall", "toolUse", "functionResponse", "toolResult")
WEIGHTS = ("weight", "loss_weight", "train", "training", "loss", "loss_scale")
SEALED = ("signature", "thought_signature", "encrypted_content", "redactedContent")
"""Reasoning that only its provider can read."""
HARMLESS = ("id", "index", "caller", "created_by", "annotations", "citations", "logprobs", "extras", *SEALED)


@dataclass
class Content:
    """What one message holds, gathered from its keys and its parts."""

    text: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    results: list[dict[str, Any]] = field(default_factory=list)
    weights: set[int | None] = field(default_factory=set)
    """Of its parts; None for one that does not say."""
    cited: bool = False
    up_to_last_image: list[Part] = field(default_factory=list)
    """Its parts before `text`, if it has images."""

    @property
    def whole(self) -> str | list[Part]:
        return (
            [*self.up_to_last_image, *[text_part(self.text)] * bool(self.text)] if self.up_to_last_image else self.text
        )

    def add_image(self, image: Any) -> None:
        """Append an image as it was given. None is a place for one that a column holds."""
        self.up_to_last_image += [*[text_part(self.text)] * bool(self.text), image_part(image)]
        self.text = ""

    def add_text(self, text: str, cited: bool = False) -> None:
        """Append a block of text. A citation cuts a sentence into parts, which then need no break between them."""
        self.text, self.cited = self.text + text if cited or self.cited else joined(self.text, text), cited


def joined(first: str, second: str) -> str:
    """Join two blocks of text with a line break, as servers do, unless one of them brings its own space."""
    return f"{first}\n{second}" if first[-1:].strip() and second[:1].strip() else first + second


def take_weight(keys: TrackedKeys) -> int | None:
    """Take the keys that say whether something is trained. Return 0 or 1, or None if there are none."""
    masked = keys.take("masked")
    weight = keys.take(*WEIGHTS, default=None if masked is None else not masked)
    if weight not in (0, 1, None):
        raise BadRow("a weight should be 0 or 1", keys.path, f"not {weight!r:.20}")
    return None if weight is None else int(weight)


def are_parts(value: Any, in_result: bool = False) -> bool:
    """Tell a list of parts from other JSON. A tool's result may be any JSON, so there parts must be unmistakable."""
    if not isinstance(value, list):
        return False
    objects = [TrackedKeys(part) for part in value if isinstance(part, dict)]
    if not in_result:
        return bool(objects) or not value
    kinds = (*TEXTS, *RESULTS, "document", "file", "input_file", "search_result")
    typed = any(part.peek("type") in kinds or is_media(str(part.peek("type"))) for part in objects)
    keyed = any("functionResponse" in part or "toolResult" in part for part in objects)
    return typed or keyed or all(isinstance(part, dict) and part.keys() == {"text"} for part in value)


def read_parts(parts: Any, path: str, content: Content) -> None:
    """Add a list of parts, or a single one, to a message's content."""
    for index, part in enumerate(parts if isinstance(parts, list) else [parts]):
        if isinstance(part, str):
            content.add_text(part)
        else:
            read_part(TrackedKeys(part, f"{path}[{index}]", HARMLESS), content)


def read_part(part: TrackedKeys, content: Content) -> None:
    """Add one part to a message's content."""
    take_cache_marks(part)
    kind, weight = part.take("type"), take_weight(part)
    take_outcome(part)
    if kind not in (*THOUGHTS, "redacted_thinking") or weight is not None:
        content.weights.add(weight)
    lacks = _keyed(part, content) if kind is None else _typed(kind, part, content)
    settle(part, lacks, in_reply=True)


def text_in(value: Any, path: str) -> str:
    """Read text that may be given as parts, such as a system prompt or reasoning."""
    if isinstance(value, dict) and ("parts" in (whole := TrackedKeys(value, path, ("role",)))):
        text = _only_text(whole.take("parts"), whole.at("parts"))
        settle(whole)
        return text
    return _only_text(value, path) if are_parts(value) else text_of(value, path)


def result_text(value: Any, path: str) -> str:
    """Read what a tool returned. JSON is shown as its text."""
    if are_parts(value, in_result=True):
        return _only_text(value, path)
    return (
        json.dumps(value, ensure_ascii=False, default=str) if isinstance(value, dict | list) else text_of(value, path)
    )


def take_outcome(keys: TrackedKeys) -> None:
    """Take a mark of success. A mark of failure is left to be named, since no template shows it."""
    if keys.peek("is_error") is False:
        keys.take("is_error")
    if keys.peek("status") in ("success", "completed"):
        keys.take("status")


def _only_text(parts: Any, path: str) -> str:
    read_parts(parts, path, content := Content())
    if content.calls or content.results or content.reasoning or content.up_to_last_image:
        raise BadRow("should hold only text", path)
    return content.text


def _typed(kind: Any, part: TrackedKeys, content: Content) -> str:
    """Read a part by its `type`. Return the name of the key that it lacks, if any."""
    if kind in TEXTS:
        text = part.take("text", "value", "content", "refusal")
        content.add_text(text_of(text, part.path), cited=bool(part.peek("citations")))
        return "text" if text is None else ""
    if kind in THOUGHTS:
        thought, summary = part.take("text", "value", *THOUGHTS, "content"), part.take("summary")
        whole, short = text_in(thought, part.at("content")), text_in(summary, part.at("summary"))
        content.reasoning = joined(content.reasoning, whole or short)
        return "text" if thought is None and summary is None else ""
    if kind in CALLS:
        if (written := part.take("text", "value", "content")) is not None:
            content.calls += read_calls(written, part.path)
            return ""
        call, lacks = take_call(part)
        content.calls.append(call)
        return lacks
    if kind in RESULTS:
        returned = part.take("content", "output", "text", "value")
        content.results.append(_result(part, result_text(returned, part.at("content"))))
        return "content" if returned is None else ""
    if kind == "redacted_thinking":
        part.take("data")
        return ""
    if kind in IMAGES:
        content.add_image(image := values.take_image(part))
        return "image" if image is None else ""
    raise BadRow("a content part is neither text nor an image", part.path, f"type {kind!r:.40}; {NOT_TRAINED}")


def _keyed(part: TrackedKeys, content: Content) -> str:
    """Read a part whose keys say what it is. Return the name of the key that it lacks, if any."""
    if "text" not in part and ("image" in part or "inlineData" in part):
        content.add_image(values.take_image(part))
        return ""
    lacks = "" if any(name in part for name in KEYED) else "text"
    text = text_of(part.take("text"), part.at("text"))
    if part.take("thought"):
        content.reasoning = joined(content.reasoning, text)
    elif text:
        content.add_text(text)
    if "json" in part:
        content.add_text(json.dumps(part.take("json"), ensure_ascii=False, default=str))
    if "reasoningContent" in part:
        outer = part.child("reasoningContent", SEALED)
        thought = outer.child("reasoningText", SEALED).take("text")
        content.reasoning = joined(content.reasoning, text_of(thought, outer.path))
        lacks = "reasoningText" if thought is None else lacks
    for name in ("functionCall", "toolUse"):
        if name in part:
            call, lacks = take_call(part.child(name, ("type",)))
            content.calls.append(call)
    if "functionResponse" in part:
        answer = part.child("functionResponse")
        returned = answer.take("response")
        if isinstance(returned, dict) and returned.keys() == {"output"}:  # Gemini's wrapper for what is no object
            returned = returned["output"]
        content.results.append(_result(answer, result_text(returned, answer.at("response"))))
        lacks = "response" if returned is None else ""
    if "toolResult" in part:
        answer = part.child("toolResult", ("type",))
        returned = answer.take("content")
        content.results.append(_result(answer, _only_text(returned or [], answer.at("content"))))
        lacks = "content" if returned is None else ""
    return lacks


def _result(keys: TrackedKeys, text: str) -> dict[str, Any]:
    take_outcome(keys)
    # Beside `type`, an `id` is the item's own.
    marks = {"name": keys.take("name"), "tool_call_id": keys.take(*(IDS[:-1] if "type" in keys else IDS))}
    return {"role": "tool", "content": text} | {key: mark for key, mark in marks.items() if mark}
