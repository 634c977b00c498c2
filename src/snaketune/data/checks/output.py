"""Holds a dataset's replies to its `output`: checks each row as it is read, and then writes all in one form."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from snaketune.config.output import Output
from snaketune.data.json_replies import json_text
from snaketune.data.messages import Message, is_trained
from snaketune.data.output.form import Reply, ReplyForm
from snaketune.data.output.json_form import JsonForm
from snaketune.data.output.label_form import LabelForm
from snaketune.data.output.spec import OutputSpec
from snaketune.data.records import Row
from snaketune.data.rows import placed_rows
from snaketune.data.splits.writer import SplitWriter, as_line
from snaketune.errors import BadRow, UserError
from snaketune.terminal import count

NAMED = 5
"""Held-out rows that a warning names, of those that the training rows' labels or schema do not allow."""


def form_of(at: str, spec: OutputSpec) -> ReplyForm:
    """Return the form of a prepared dataset's replies, for those that a model writes later."""
    if spec.labels:
        return LabelForm(at, Output.model_construct(labels=list(spec.labels), several=spec.several))
    return JsonForm(at, Output.model_construct(schema=spec.schema))


class OutputCheck:
    def __init__(self, at: str, setting: Output) -> None:
        self.form: ReplyForm = JsonForm(at, setting) if setting.schema else LabelForm(at, setting)
        self.misfits, self.first = Counter[str](), list[str]()

    def checked(self, row: Row) -> Row:
        """Return a row whose replies are equal if they mean the same. It raises `BadRow` if they break the `output`."""
        if "text" in row:
            raise BadRow("plain text has no reply to hold to `output`", detail="name a prompt and a completion")
        row = _rewritten(row, self._checked_right, self._comparable_wrong)
        if "chosen" in row and row["chosen"] == row["rejected"]:
            raise BadRow("the chosen and the rejected reply are the same, but for their spelling")
        as_line(row)  # an escape in a reply's JSON may stand for half of a character
        return row

    def finish(self, folder: Path, splits: list[str]) -> dict[str, Any]:
        """Write output.json, rewrite the splits' replies in their one form, and return what the summary says of it."""
        self.form.settle(_replies(folder, splits)).write(folder)
        (drafts := folder / "rewritten").mkdir()
        for split in splits:
            with SplitWriter(drafts, split) as writer:
                for place, row in placed_rows(folder, split):
                    if not self.form.is_given:
                        self._note_misfit(split, place, row)
                    writer.add(place, _rewritten(row, self._written_right, self._written_wrong))
        for file in list(drafts.iterdir()):
            file.replace(folder / file.name)
        drafts.rmdir()
        return self.form.findings()[0] | {"held_out_misfits": dict(self.misfits)}

    def notes(self) -> list[str]:
        notes = self.form.findings()[1]
        if self.misfits:
            rows = " and ".join(count(rows, f"{split} row") for split, rows in self.misfits.items())
            more = f"; and {self.misfits.total() - NAMED:,} more" * (self.misfits.total() > NAMED)
            notes.append(
                f"warning: the `output` of the training rows does not allow the reply of {rows}. Such rows are kept, "
                f"and no model can get them right: {'; '.join(self.first)}{more}. Add training rows like them, or "
                "write the `output` out"
            )
        return notes

    def _checked_right(self, reply: Message) -> str:
        if reply.get("tool_calls"):
            raise BadRow("a reply calls a tool, which `output` leaves no room for", detail="give it weight 0")
        if reply.get("reasoning_content") or "</think>" in reply["content"]:
            fix = "remove it, or make it the first field of a JSON reply"
            raise BadRow("a reply has reasoning, which `output` leaves no room for", detail=fix)
        value = self.form.read(reply["content"])
        if self.form.is_given and (fault := self.form.misfit(value)):
            raise fault
        return json_text(value, "", sort_keys=True)

    def _comparable_wrong(self, reply: Message) -> str:
        with suppress(BadRow):
            return json_text(self.form.read(reply["content"]), "", sort_keys=True)
        return reply["content"]

    def _written_right(self, reply: Message) -> str:
        return self.form.write(self.form.read(reply["content"]))

    def _written_wrong(self, reply: Message) -> str:
        """Write a bad example in the one form too, unless it breaks the `output`, which may be just what is bad."""
        with suppress(BadRow):
            if not self.form.misfit(value := self.form.read(reply["content"])):
                return self.form.write(value)
        return reply["content"]

    def _note_misfit(self, split: str, place: str, row: Row) -> None:
        faults = (self.form.misfit(self.form.read(reply["content"])) for reply in _right_replies(row))
        if fault := next(filter(None, faults), None):
            if split == "train":
                raise UserError(f"{place}: {fault}. Mend the row, or write the `output` out.")
            self.misfits[split] += 1
            self.first += [f"{place}: {fault}"][: NAMED - len(self.first)]


def _sides(row: Row) -> dict[str, bool]:
    """Return the lists of messages that hold a row's replies, each with whether it is a good example."""
    sides = {"messages": True, "chosen": True, "rejected": False, "completion": bool(row.get("label"))}
    return {key: is_right for key, is_right in sides.items() if key in row}


def _right_replies(row: Row) -> list[Message]:
    return [each for key, is_right in _sides(row).items() if is_right for each in filter(is_trained, row[key])]


def _rewritten(row: Row, right: Callable[[Message], str], wrong: Callable[[Message], str]) -> Row:
    """Give each trained reply the text that `right` makes of it, or `wrong` for a bad example."""
    return row | {
        key: [
            each | {"content": (right if is_right else wrong)(each)} if is_trained(each) else each for each in row[key]
        ]
        for key, is_right in _sides(row).items()
    }


def _replies(folder: Path, splits: list[str]) -> Iterator[Reply]:
    for split in splits:
        for place, row in placed_rows(folder, split):
            yield from (Reply(split, place, reply["content"]) for reply in _right_replies(row))
