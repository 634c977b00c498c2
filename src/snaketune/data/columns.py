"""Decides, from the names of its columns, which part of a row each one holds."""

import json
from collections.abc import Callable
from functools import lru_cache

from snaketune.data.records import fold
from snaketune.errors import BadRow, nearest

UNKNOWN_SHAPE = "the columns are not a known shape"

NAMES = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("prompt", "instruction", "query"),
    "input": ("input", "context"),
    "completion": ("completion", "output", "response"),
    "chosen": ("chosen", "chosen_messages", "chosen_response", "response_chosen", "preferred_output"),
    "rejected": ("rejected", "rejected_messages", "rejected_response", "response_rejected", "non_preferred_output"),
    "label": ("label", "kto_tag"),
    "system": ("system", "system_prompt"),
    "tools": ("tools", "functions"),
    "history": ("history",),
    "text": ("text",),
    **dict.fromkeys(("context", "reasoning", "tool_calls"), ()),
}
# Tried in this order, and only where the names above make no shape: beside `prompt`, an `answer` is for a reward.
OTHER_PROMPTS = ("question", "problem", "inputs", "user", "human", "input_text")
OTHER_REPLIES = ("solution", "answer", "answers", "reply", "target", "targets", "assistant", "output_text")
INSTRUCTIONS = "instructions"
"""The system prompt of OpenAI's Responses. Where the user names the columns, it may as well be a recipe's."""
REPLYING = ("messages", "completion", "label", "reasoning", "tool_calls")
"""A dataset that names one of these has said what its replies are."""
POSITIVES = {"positive", "positives", "pos", "positive_passages", "positive_ctxs", "positive_messages"}


Parts = dict[str, str]
"""The column that holds each part of a row."""


class ColumnLayout:
    """The mapping that a dataset's `columns:` gives, completed from the usual names."""

    def __init__(self, columns: Parts) -> None:
        self.columns = {part: column for part, column in columns.items() if part != "images"}
        self.parts = lru_cache(maxsize=1024)(lambda names: _Header(names, self.columns).parts())
        """Gives the column of each part, from a row's names. It raises `BadRow` if they make no shape."""

    def is_header(self, cells: list[str]) -> bool:
        return reads_as_header(cells, self.parts)


def reads_as_header(cells: list[str], find_parts: Callable[[tuple[str, ...]], object]) -> bool:
    """Tell whether a table's line has names that `find_parts` accepts."""
    try:
        find_parts(tuple(text for text in cells if text.strip()))
    except BadRow:
        return False
    return True


class _Header:
    """The names of one row's columns: those that the user has `given` a part, and the `free` ones."""

    def __init__(self, names: tuple[str, ...], columns: Parts) -> None:
        self.names, self.given = names, Parts()
        for part, wanted in columns.items():
            match = wanted if wanted in names else next((name for name in names if fold(name) == fold(wanted)), None)
            if match is None:
                found = f"Found: {', '.join(names)}. {nearest(wanted, names)}"
                raise BadRow(UNKNOWN_SHAPE, f"columns.{part}", f"there is no column '{wanted}'. {found}")
            self.given[part] = match
        self.free = [name for name in names if name not in self.given.values()]

    def parts(self) -> Parts:
        given, parts = self.given, self._shape()
        if "text" not in parts:
            parts |= self._take("system", "tools") | (self._take("context") if "prompt" in parts else {})
            if "system" not in parts and given.keys().isdisjoint({"prompt", "completion"}):
                parts |= self._first("system", (INSTRUCTIONS,))
        has_reply = parts.keys() & {"messages", "completion"} or "tool_calls" in given
        if has_reply and parts.keys().isdisjoint({"text", "chosen"}):
            parts |= self._take("reasoning", "tool_calls")
        if unused := [part for part in given if part not in parts]:
            raise BadRow(UNKNOWN_SHAPE, f"columns.{unused[0]}", f"does not go with {', '.join(parts)}. Remove it")
        return parts

    def _shape(self) -> Parts:
        """Find the parts that decide the row's shape. The first shape that fits is taken."""
        given, take = self.given.keys(), self._take
        label = take("label") if "label" in given or not given else {}
        pair = {} if given & {"completion", "tool_calls", "text"} else take("chosen", "rejected")
        messages = take("messages") if "messages" in given or not given & {"prompt", "completion", "text"} else {}
        if "text" in given:
            return take("text")
        if len(pair) == 2:
            return pair | (self._prompt(also=("question",)) or messages)
        if messages and ("rejected" in given or (given.isdisjoint(REPLYING) and _has_rejected_reply(self.free))):
            return messages | take("rejected")
        if messages:
            return messages | label | (take("completion") if "completion" in given else {})
        reply, has_calls = take("completion"), "tool_calls" in given
        if (reply or has_calls) and self._prompt():
            return self._prompt() | reply | label
        if not has_calls and "reasoning" not in given:
            if self._has("prompt"):
                return self._prompt()
            if take("text") and not reply and not label and not self._prompt():
                return take("text")
        prompt = self._prompt(others=OTHER_PROMPTS)
        reply = reply or ({} if has_calls else self._first("completion", OTHER_REPLIES))
        if not prompt or not (reply or has_calls):
            raise BadRow(UNKNOWN_SHAPE, detail=suggestion(self.names))
        return prompt | reply | label

    def _prompt(self, also: tuple[str, ...] = (), others: tuple[str, ...] = ()) -> Parts:
        """Find the prompt, with its `input` and `history`. `also` rank with its usual names, and `others` below."""
        # An `input` may be the whole prompt, but a `context` is not the question that stands beside it.
        if not others and self._has("context"):
            others = ("question",)
        parts = self._take("prompt", also=also) or self._first("prompt", others)
        if not parts:
            return {"prompt": alone["input"]} if (alone := self._take("input")) else {}
        # A prompt that the user has named is the whole prompt, unless `input` is named too.
        is_whole = "prompt" in self.given and "input" not in self.given
        return parts if is_whole else parts | self._take("input", "history")

    def _has(self, part: str) -> bool:
        return part in self.given or part in map(fold, self.free)

    def _take(self, *parts: str, also: tuple[str, ...] = ()) -> Parts:
        """Find these parts by `columns:` or else by their usual names, of which a row may have only one each."""
        taken = Parts()
        for part in parts:
            usual = NAMES[part] + also
            matches = [self.given[part]] if part in self.given else [name for name in self.free if fold(name) in usual]
            if len(matches) > 1:
                choose = f"Choose with  columns: {{{part}: {json.dumps(matches[0])}}}"
                raise BadRow(UNKNOWN_SHAPE, detail=f"{' and '.join(matches)} could each be the {part}. {choose}")
            if matches:
                taken[part] = matches[0]
        return taken

    def _first(self, part: str, usual: tuple[str, ...]) -> Parts:
        """Find a part by the first of these names that the row has."""
        return next(({part: name} for word in usual for name in self.free if fold(name) == word), {})


def _has_rejected_reply(names: list[str]) -> bool:
    """Tell ms-swift's pairs by their columns. A bare `rejected` beside a conversation may be a reviewer's mark."""
    return any(fold(name) in ("rejected_response", "rejected_messages") for name in names)


def suggestion(names: tuple[str, ...]) -> str:
    """Say which `columns:` line to write, or that no method here trains on such columns."""
    folded = set(map(fold, names))
    if folded & POSITIVES and folded & {"anchor", "query", "question"} or folded >= {"sentence1", "sentence2", "score"}:
        return f"found {', '.join(names)}. Such rows are for an embedding model; embedding models are not trained here"

    def pick(words: tuple[str, ...], among: list[str]) -> str:
        return next((name for word in words for name in among if word in fold(name)), among[0] if among else "COLUMN")

    texts = [name for name in names if not fold(name).endswith("id")]
    prompt = pick(("question", "prompt", "input", "text"), texts)
    reply = pick(
        ("answer", "reply", "target", "label", "category", "class"), [name for name in texts if name != prompt]
    )
    return (
        f"found {', '.join(names) or 'none'}. Say which is which, as in  "
        f"columns: {{prompt: {json.dumps(prompt)}, completion: {json.dumps(reply)}}}  "
        "or, for a list of messages,  columns: {messages: COLUMN}"
    )
