"""Reads a file's rows as prompts, by the builder that made a model's training rows.

A builder also reads the reply's columns, which a file of new rows lacks. Those are filled in from a training row, once
it is shown that the prompt does not depend on them.
"""

from itertools import chain, islice

from snaketune.config.datasets import Dataset
from snaketune.data import sources
from snaketune.data.builders import Builder
from snaketune.data.columns import UNKNOWN_SHAPE, Parts
from snaketune.data.pipeline import Pipeline
from snaketune.data.prompts.from_columns import Prompts
from snaketune.data.records import Record, Row, fold
from snaketune.data.rows import before_last_reply
from snaketune.data.template_kwargs import beside_messages
from snaketune.errors import BadRow

READY = {"prompt", "messages"}
"""Columns that hold a whole prompt, unless the builder's source has them too."""
TRIED_ROWS = 100


class BuiltPrompts(Prompts):
    builds = True

    def __init__(self, dataset: Dataset, builder: Builder, overruled: tuple[str, ...]) -> None:
        super().__init__(None, [], overruled)
        self.plain = Prompts(None, [], overruled)
        self.pipeline = Pipeline("predict", dataset, builder)
        self.others: Row = {}
        """For each column whose values differ among the training rows, one that is not the example's."""
        files = sources.find(dataset, lambda _: None)["train"]
        rows = (row for _, row, fault in self.pipeline.read(files, lambda _: None) if not fault)
        first = list(islice(rows, TRIED_ROWS))
        self.example: Row = next(filter(self._try, first), {})
        for row in chain(first, rows):
            new = self.example.keys() - self.others.keys()
            differing = {key: row[key] for key in new if row.get(key) not in (self.example[key], None, "")}
            self.others |= differing if differing and self._try(row) else {}
            if len(self.others) == len(self.example):
                break
        self.known = {fold(column): column for column in self.example}

    def is_header(self, cells: list[str]) -> bool:
        return not self.known.keys().isdisjoint(map(fold, cells)) or super().is_header(cells)

    def read(self, row: Row) -> Row:
        if self._is_ready(tuple(row)):
            return super().read(row)
        if not any(str(value).strip() for value in row.values() if value is not None):
            raise BadRow("the prompt is empty")
        own = {self.known.get(fold(column), column): value for column, value in row.items()}
        absent = [column for column in self.example if own.get(column) in (None, "") and self._is_spare(column, own)]
        return self.plain.read(self._build(own | {column: self.example[column] for column in absent}))

    def _is_spare(self, column: str, own: Row) -> bool:
        """Tell whether the prompt is the same for two values of a column. If not, it may be empty but not absent."""
        filled = self.example | {name: value for name, value in own.items() if value not in (None, "")}
        prompts = [
            self._try(filled | {column: each.get(column, filled[column])}) for each in (self.example, self.others)
        ]
        if prompts[0] == prompts[1]:
            return True
        if column not in own:
            fix = "Add it, or name a column that holds whole prompts with --prompt"
            raise BadRow(UNKNOWN_SHAPE, detail=f"the builder makes the prompt from '{column}', which is absent. {fix}")
        return False

    def _parts(self, names: tuple[str, ...]) -> Parts:
        if self._is_ready(names):
            return super()._parts(names)
        return {"builder's input": "', '".join(name for name in names if fold(name) in self.known)}

    def _is_ready(self, names: tuple[str, ...]) -> bool:
        return not READY.difference(self.known).isdisjoint(map(fold, names))

    def _try(self, row: Row) -> Row | None:
        try:
            return self._build(row)
        except BadRow:
            return None

    def _build(self, row: Row) -> Row:
        made = list(self.pipeline.shaped([Record("", dict(row))]))
        if fault := next((each.fault for each in made if each.fault), None):
            raise fault
        asked = [{"prompt": before_last_reply(each.row)} | beside_messages(each.row) for each in made]
        if not asked or not asked[0]["prompt"] or any(each != asked[0] for each in asked):
            raise BadRow("the builder does not make one prompt of this row")
        return asked[0]
