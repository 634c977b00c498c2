"""A file's rows as prompts to answer. Any reply that a row already has is no part of its prompt."""

from snaketune.data.columns import OTHER_PROMPTS, UNKNOWN_SHAPE, Layout
from snaketune.data.messages import conversation
from snaketune.data.records import Row, fold
from snaketune.data.shapes import reshape
from snaketune.errors import BadRow

ASKING = ("prompt", "input", "context", "history", "system", "tools")
ALONE = ("instruction", "query", *OTHER_PROMPTS, "input", "text")
"""Names of a prompt, where no reply stands beside it."""


class Prompts:
    def __init__(self, named: dict[str, str], trained_with: list[dict[str, str]]) -> None:
        """`named` are the user's columns. Without them, those of the model's datasets are tried first."""
        asking = ({part: each[part] for part in (*ASKING, "messages") if part in each} for each in trained_with)
        self.named = named
        self.layouts = [Layout(named)] if named else [*map(Layout, filter(None, asking)), Layout({})]

    def is_header(self, cells: list[str]) -> bool:
        try:
            return bool(self.parts(tuple(text for text in cells if text.strip())))
        except BadRow:
            return False

    def parts(self, names: tuple[str, ...]) -> dict[str, str]:
        for layout in self.layouts:
            try:
                if (parts := layout.parts(names)).keys() & {"messages", "prompt"}:
                    return parts
            except BadRow:
                if self.named:
                    raise
        if name := next((name for usual in ALONE for name in names if fold(name) == usual), None):
            beside = [each for each in names if each != name and fold(each) in ASKING]
            return {"prompt": name} | {fold(each): each for each in beside}
        raise BadRow(UNKNOWN_SHAPE, detail=f"found {', '.join(names)}. Name the prompt's, as in --prompt COLUMN")

    def of(self, row: Row) -> Row:
        parts = self.parts(tuple(row))
        values = {part: row[column] for part, column in parts.items() if part in ASKING}
        if "prompt" not in values:
            messages = conversation(row[parts["messages"]], parts["messages"])
            while messages and messages[-1]["role"] == "assistant":
                messages.pop()
            values["prompt"] = messages or ""
        return reshape(values, _PLAIN)


_PLAIN = Layout({})
