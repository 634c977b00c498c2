"""Gives the prompts of `predict` their images, as a model's training rows had them."""

from collections.abc import Iterable
from dataclasses import dataclass

from snaketune.data.columns import UNKNOWN_SHAPE
from snaketune.data.image_rows import RowImages
from snaketune.data.images import content, files
from snaketune.data.prompts.from_columns import Prompts
from snaketune.data.records import Row
from snaketune.data.rows import before_last_reply
from snaketune.errors import BadRow


@dataclass(frozen=True)
class Habit:
    """What all of a model's training rows have."""

    has_images: bool = False
    has_no_words: bool = False
    """Their images are their whole questions."""


def habit_of(rows: Iterable[Row]) -> Habit:
    found = Habit()
    for number, asked in enumerate([each for each in before_last_reply(row) if each["role"] == "user"] for row in rows):
        if not content.images_in(asked):
            return Habit()
        is_mute = not any(content.as_text(each, "") for each in asked)
        found = Habit(True, is_mute and (not number or found.has_no_words))
    return found


class PromptImages:
    def __init__(
        self, named: str | None, trained_with: list[str], habit: Habit, ignored: list[str], folder: files.ImageFolder
    ) -> None:
        """`named` is the user's choice of the column, or "" for none. `trained_with` are those that datasets name."""
        self.named, self.habit = named, habit if named != "" else Habit()
        self.readers = [RowImages(each, ignored, folder) for each in ([named] if named else [*trained_with, None])]

    def column_of(self, row: Row, place: str) -> str | None:
        found = (each.column_of(row, place) for each in self.readers if self.named != "")
        return next(filter(None, found), None)

    def is_header(self, cells: list[str]) -> bool:
        return self.habit.has_no_words and any(each.candidates(tuple(cells)) for each in self.readers)

    def read(self, prompts: Prompts, row: Row, place: str) -> Row:
        """Return what `prompts` reads, with the row's images in it."""
        reader, column = self.readers[0], None if prompts.builds else self.column_of(row, place)
        given, rest = reader.apart(row, column)
        if given and self.habit.has_no_words and not prompts.named:
            prompt: Row = {"prompt": [{"role": "user", "content": ""}]}
        else:
            prompt = prompts.read(rest)
        prompt = reader.attached(prompt, given, place, column or "")
        if self.habit.has_images and not content.images_of(prompt):
            if any(each.candidates(tuple(row)) for each in self.readers):
                raise BadRow("the row has no image, and every training row had one")
            fix = "Name their column with --images COLUMN, or ask without them by --images ''"
            raise BadRow(UNKNOWN_SHAPE, detail=f"every training row had an image, and this has none. {fix}")
        return prompt
