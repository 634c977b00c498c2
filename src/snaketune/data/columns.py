"""Decides, from the names of its columns, which part of a row each one holds."""

import json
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


class ColumnLayout:
    """The mapping that a dataset's `columns:` gives, completed from the usual names."""

    def __init__(self, columns: dict[str, str]) -> None:
        self.columns = columns
        self.parts = lru_cache(maxsize=1024)(self._parts)

    def is_header(self, cells: list[str]) -> bool:
        try:
            return bool(self._parts(tuple(text for text in cells if text.strip())))
        except BadRow:
            return False

    def _parts(self, names: tuple[str, ...]) -> dict[str, str]:
        given = {}
        for part, wanted in self.columns.items():
            match = wanted if wanted in names else next((name for name in names if fold(name) == fold(wanted)), None)
            if match is None:
                found = f"Found: {', '.join(names)}. {nearest(wanted, names)}"
                raise BadRow(UNKNOWN_SHAPE, f"columns.{part}", f"there is no column '{wanted}'. {found}")
            given[part] = match
        free = [name for name in names if name not in given.values()]

        def take(*parts: str, also: tuple[str, ...] = ()) -> dict[str, str]:
            taken: dict[str, str] = {}
            for part in parts:
                matches = [given[part]] if part in given else [n for n in free if fold(n) in NAMES[part] + also]
                if len(matches) > 1:
                    choose = f"Choose with  columns: {{{part}: {json.dumps(matches[0])}}}"
                    raise BadRow(UNKNOWN_SHAPE, detail=f"{' and '.join(matches)} could each be the {part}. {choose}")
                taken |= {part: matches[0]} if matches else {}
            return taken

        def first(part: str, usual: tuple[str, ...]) -> dict[str, str]:
            return next(({part: name} for word in usual for name in free if fold(name) == word), {})

        def context(*also: str, others: tuple[str, ...] = ()) -> dict[str, str]:
            # An `input` may be the whole prompt, but a `context` is not the question that stands beside it.
            if not others and ("context" in given or "context" in map(fold, free)):
                others = OTHER_PROMPTS[:1]
            parts = take("prompt", also=also) or first("prompt", others)
            if not parts:
                return {"prompt": take("input")["input"]} if take("input") else {}
            # A prompt that the user has named is the whole prompt, unless `input` is named too.
            return parts | (take("input", "history") if "prompt" not in given or "input" in given else {})

        label = take("label") if "label" in given or not given else {}
        pair = {} if given.keys() & {"completion", "tool_calls", "text"} else take("chosen", "rejected")
        talk = take("messages") if "messages" in given or not given.keys() & {"prompt", "completion", "text"} else {}
        said = given.keys() & {"reasoning", "tool_calls"}
        if "text" in given:
            parts = take("text")
        elif len(pair) == 2:
            parts = pair | (context("question") or talk)
        elif talk and ("rejected" in given or (given.keys().isdisjoint(REPLYING) and _has_rejected_reply(free))):
            parts = talk | take("rejected")
        elif talk:
            parts = talk | label | (take("completion") if "completion" in given else {})
        elif ((reply := take("completion")) or "tool_calls" in given) and context():
            parts = context() | reply | label
        elif not said and ("prompt" in given or "prompt" in map(fold, free)):
            parts = context()
        elif take("text") and not reply and not label and not context() and not said:
            parts = take("text")
        else:
            asked = context(others=OTHER_PROMPTS)
            answered = reply or ({} if "tool_calls" in given else first("completion", OTHER_REPLIES))
            if not asked or not (answered or "tool_calls" in given):
                raise BadRow(UNKNOWN_SHAPE, detail=suggestion(names))
            parts = asked | answered | label
        if "text" not in parts:
            parts |= take("system", "tools") | (take("context") if "prompt" in parts else {})
            if "system" not in parts and given.keys().isdisjoint({"prompt", "completion"}):
                parts |= first("system", (INSTRUCTIONS,))
        if parts.keys() & {"messages", "completion"} or "tool_calls" in given:
            parts |= take("reasoning", "tool_calls") if parts.keys().isdisjoint({"text", "chosen"}) else {}
        if unused := [part for part in given if part not in parts]:
            raise BadRow(UNKNOWN_SHAPE, f"columns.{unused[0]}", f"does not go with {', '.join(parts)}. Remove it")
        return parts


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
