"""The file that `predict` answers: each of its rows, with the prompt that it becomes."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from snaketune.config.datasets import Dataset
from snaketune.data import sources
from snaketune.data.columns import UNKNOWN_SHAPE
from snaketune.data.defaults import DatasetDefaults
from snaketune.data.formats.source_file import Note
from snaketune.data.images import content
from snaketune.data.prompts.from_columns import Prompts
from snaketune.data.prompts.with_images import PromptImages
from snaketune.data.records import Record, Row, fold
from snaketune.data.shapes import uses_tools
from snaketune.data.template_kwargs import COLUMN, template_kwargs
from snaketune.data.unread_keys import UnreadKeys
from snaketune.errors import BadRow, LeftOut, UserError, nearest
from snaketune.terminal import say


@dataclass(frozen=True)
class Survey:
    """What a first pass over the file found."""

    rows: int
    columns: list[str]
    features: list[str]
    """What the chat template must be able to show."""
    read: dict[str, str]
    """Each column that reaches a prompt, with its part there."""


@dataclass(frozen=True)
class PromptSource:
    dataset: Dataset
    prompts: Prompts
    files: list[sources.File]
    images: PromptImages
    variables: dict[str, Any] = field(default_factory=dict)
    """Of the chat template, as all training rows set them. A row's own win."""

    def __iter__(self) -> Iterator[tuple[Record, Row | BadRow]]:
        """Yield each record with its prompt, or with the reason why it has none."""
        return self._read(UnreadKeys(self.dataset.ignore), lambda _: None)

    def survey(self, added: list[str]) -> Survey:
        """Read every row once, so that one which could not be written back stops the run before any reply is made.

        `added` are the columns that the replies will get.
        """
        rows, columns, read, features = 0, dict[str, None](), dict[str, str](), set[str]()
        unread = UnreadKeys(self.dataset.ignore)
        for (place, row, fault), prompt in self._read(unread, say):
            if fault and not isinstance(fault, LeftOut):
                raise UserError(f"{place}: {fault}. Mend it: a row that cannot be read cannot be written back.")
            rows += 1
            columns |= dict.fromkeys(row)
            if not isinstance(prompt, BadRow):
                features.update(["tools"] * uses_tools(prompt), [content.FEATURE] * bool(content.images_of(prompt)))
            elif prompt.cause == UNKNOWN_SHAPE and rows == 1:
                raise UserError(f"{place}: {prompt}")
            read |= {} if self.images.habit.has_no_words else self.prompts.columns_read(row)
            read |= {column: "images"} if (column := self.images.column_of(row, place)) else {}
        if not rows:
            raise UserError(f"{', '.join(self.dataset.source.train)}: has no rows. Check the file.")
        if self.images.named and "images" not in read.values():
            raise UserError(
                f"--images: there is no column '{self.images.named}'. {nearest(self.images.named, columns)}"
            )
        if taken := next((column for column in columns if fold(column) in map(fold, added)), None):
            raise UserError(f"the rows have a column '{taken}' already. Name another for the reply, with --column.")
        if warning := unread.warning():
            say(warning)
        return Survey(rows, list(columns), sorted(features), read)

    def _read(self, unread: UnreadKeys, note: Note) -> Iterator[tuple[Record, Row | BadRow]]:
        defaults = DatasetDefaults("predict", self.dataset)
        self.images.readers[0].sources |= sources.local_paths(self.files)
        for record in sources.read(self.files, self.dataset, self._is_header, note, whole=True):
            with unread.listening():
                prompt = record.fault or self._prompt(record, defaults)
            unread.end_row(record.place)
            yield record, prompt

    def _is_header(self, cells: list[str]) -> bool:
        return self.prompts.is_header(cells) or self.images.is_header(cells)

    def _prompt(self, record: Record, defaults: DatasetDefaults) -> Row | BadRow:
        try:
            prompt = defaults.complete(self.images.read(self.prompts, record.row, record.place), record.place)
            return prompt | {COLUMN: self.variables | template_kwargs(prompt)} if self.variables else prompt
        except BadRow as fault:
            return fault
