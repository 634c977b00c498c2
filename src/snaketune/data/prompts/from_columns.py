"""Reads a file's rows as prompts, by the columns that a model's datasets had."""

from contextlib import suppress
from functools import lru_cache

from snaketune.data.columns import NAMES, OTHER_PROMPTS, UNKNOWN_SHAPE, ColumnLayout, Parts, reads_as_header
from snaketune.data.conversations.providers import with_usual_columns
from snaketune.data.conversations.reader import read_conversation
from snaketune.data.records import Row, fold
from snaketune.data.shapes import reshape
from snaketune.data.template_kwargs import COLUMN, template_kwargs
from snaketune.errors import BadRow, nearest

ASKING = ("prompt", "input", "context", "history", "system", "tools")
ALONE = ("instruction", "query", *OTHER_PROMPTS, "input", "text")
"""Names of a prompt, where no reply stands beside it."""


class Prompts:
    builds = False
    """A builder reads the row's columns, those of images too."""

    def __init__(self, named: str | None, trained_with: list[Parts], overruled: tuple[str, ...] = ()) -> None:
        """Read rows as the model's datasets did, by their `columns`.

        `named` is the user's choice of the prompt's column. A row's own `overruled` parts, of `system` and `tools`,
        are left out, since the user gives others.
        """
        self.named, self.overruled = named, overruled
        wanted = [part for part in (*ASKING, "messages") if part not in overruled]
        self.trained_with = [{part: each[part] for part in wanted if part in each} for each in trained_with] or [{}]
        self.parts = lru_cache(maxsize=1024)(self._parts)

    def is_header(self, cells: list[str]) -> bool:
        return reads_as_header(cells, self._find)

    def _opened(self, row: Row) -> Row:
        """Return a row that is a request to a provider under the usual names of columns."""
        named = [self.named or "", *(column for each in self.trained_with for column in each.values())]
        return with_usual_columns(row, named)

    def columns_read(self, row: Row) -> dict[str, str]:
        """Return each of a row's columns that reaches its prompt, with its part there."""
        try:
            return {column: part for part, column in self.parts(tuple(self._opened(row))).items()}
        except BadRow:
            return {}

    def read(self, row: Row) -> Row:
        """Return a row as a bare `prompt`. Any reply that it already has is no part of that."""
        row = self._opened(row)
        parts = self.parts(tuple(row))
        values = {part: row[column] for part, column in parts.items() if part in ASKING}
        if "prompt" not in values:
            messages = read_conversation(row[parts["messages"]], parts["messages"])
            while messages and messages[-1]["role"] == "assistant":
                messages.pop()
            values["prompt"] = messages or ""
        shaped = reshape(values, _WITH_CONTEXT if "context" in values else _PLAIN)
        shaped |= {COLUMN: kwargs} if (kwargs := template_kwargs(row)) else {}
        if "system" in self.overruled and shaped["prompt"][0]["role"] == "system":
            del shaped["prompt"][0]
            if not shaped["prompt"]:
                raise BadRow("the prompt is empty", "prompt")
        return {key: value for key, value in shaped.items() if key not in self.overruled}

    def _parts(self, names: tuple[str, ...]) -> Parts:
        parts, lacking = self._find(names)
        if lacking and not self.named and "messages" not in parts and fold(parts["prompt"]) != "prompt":
            part, column = next(iter(lacking.items()))
            fix = f"Add it, or ask without it by --prompt {parts['prompt']!r}"
            raise BadRow(
                UNKNOWN_SHAPE, detail=f"training read each row's {part} from '{column}', which is absent. {fix}"
            )
        return {part: parts[part] for part in (*ASKING, "messages") if part in parts and part not in self.overruled}

    def _find(self, names: tuple[str, ...]) -> tuple[Parts, Parts]:
        """Find the columns of the dataset that fits best, and those of its columns that are absent."""
        folded = set(map(fold, names))
        if self.named and fold(self.named) not in folded:
            raise BadRow(UNKNOWN_SHAPE, "--prompt", f"there is no column '{self.named}'. {nearest(self.named, names)}")

        def absent(columns: Parts) -> Parts:
            return {part: column for part, column in columns.items() if fold(column) not in folded}

        columns = min(self.trained_with, key=lambda each: (len(absent(each)), -len(each)))
        lacking = absent(columns)
        present = {part: column for part, column in columns.items() if part not in lacking}
        parts = _by_layout(present, names) or _by_usual_name(present, names)
        if self.named and fold(parts.get("prompt", "")) != fold(self.named):
            beside = {part: column for part, column in present.items() if fold(column) != fold(self.named)}
            beside.pop("messages", None)
            parts = ColumnLayout(beside | {"prompt": self.named}).parts(
                _without_replies(names, self.named, *beside.values())
            )
        if not parts:
            raise BadRow(UNKNOWN_SHAPE, detail=f"found {', '.join(names)}. Name the prompt's, as in --prompt COLUMN")
        return parts, {part: column for part, column in lacking.items() if part not in ("prompt", "messages", *parts)}


def _by_layout(columns: Parts, names: tuple[str, ...]) -> Parts:
    for among in (names, _without_replies(names, *columns.values())):
        with suppress(BadRow):
            if (parts := ColumnLayout(columns).parts(among)).keys() & {"messages", "prompt"}:
                return parts
    return {}


def _by_usual_name(columns: Parts, names: tuple[str, ...]) -> Parts:
    taken = set(map(fold, columns.values()))
    parts = {part: name for part, column in columns.items() for name in names if fold(name) == fold(column)}
    free = [name for name in names if fold(name) not in taken]
    if "prompt" not in parts:
        if not (prompt := next((name for usual in ALONE for name in free if fold(name) == usual), None)):
            return {}
        parts["prompt"] = prompt
        free.remove(prompt)
    for name in free:
        part = fold(name) if fold(name) in ASKING else next((p for p in ASKING[1:] if fold(name) in NAMES[p]), None)
        if part:
            parts.setdefault(part, name)
    return parts


def _without_replies(names: tuple[str, ...], *kept: str) -> tuple[str, ...]:
    """Leave out columns of replies, which may be ambiguous and do not matter here."""
    replies = {word for part in ("completion", "chosen", "rejected") for word in NAMES[part]} - set(map(fold, kept))
    return tuple(name for name in names if fold(name) not in replies)


_PLAIN, _WITH_CONTEXT = ColumnLayout({}), ColumnLayout({"context": "context"})
