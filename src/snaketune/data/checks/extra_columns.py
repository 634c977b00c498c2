"""Accounts for the columns that are no part of a row's shape, since a model never sees them."""

import json
import re
from collections import Counter

from snaketune.config.datasets import Dataset
from snaketune.data import template_kwargs
from snaketune.data.columns import OTHER_PROMPTS, OTHER_REPLIES, UNKNOWN_SHAPE, suggestion
from snaketune.data.image_rows import NO_IMAGE
from snaketune.data.images import content, values
from snaketune.data.messages import messages_of
from snaketune.data.records import Row, fold
from snaketune.data.shapes import CONTENT
from snaketune.data.tracked_keys import is_empty, plain
from snaketune.data.unread_keys import IGNORE, NOT_TRAINED, is_media
from snaketune.errors import BadRow
from snaketune.terminal import count, first_few

WORDS = 4
CHARACTERS = 12
"""For scripts that put no spaces between words."""
SHARE = 0.05
"""Of the rows. A column that is long more rarely holds names or labels."""
REASONING = ("reason", "think", "thought", "cot", "rationale", "explanation", "solution")
SHOWN = 12
MEDIA_FILE = re.compile(
    r"data:(image|audio|video)/|(?!https?:)\S+\.(png|jpe?g|gif|webp|bmp|tiff?|wav|mp3|flac|mp4)$", re.I
)
SOUND_OR_FILM = re.compile(r"^\S*(audio|video|attachment)|data:(audio|video)|\.(wav|mp3|flac|mp4)\b", re.I)
ORIGIN = re.compile(
    r"(.*_)?(id|idx|index|uuid|url|uri|link|path|file|date|time|timestamp|hash|count|length|tokens)|unnamed.*|_index_.*"
    r"|title|source|meta|metadata|filename|created|created_at|added|dump|license|licence|version|split|page"
)
"""Columns that say where a document came from, or how long it is."""
OF_A_CRAWL = re.compile(r"lang(uage)?(_score|_script)?|(int_)?score|domain")
"""Beside a `url` these describe a web page. Without one they may well be labels."""


class ExtraColumns:
    def __init__(self, dataset: Dataset, are_built: bool) -> None:
        """Rows that `are_built`, by a builder or an environment, have the columns that their maker chose."""
        self.rows, self.long, self.names = 0, Counter[str](), dict[str, None]()
        self.are_built, self.says_text = are_built, "text" in dataset.columns
        self.ignored = set(map(plain, dataset.ignore))
        used = [
            template_kwargs.COLUMN,
            dataset.split.group_by or "",
            *["environment", "episode"] * bool(dataset.functions),
        ]
        self.accounted, self.filtered = self.ignored | set(map(plain, used)), set(map(plain, dataset.where))

    def require_harmless(self, row: Row) -> None:
        """Raise `BadRow` for media that would not be trained, or for plain text with what may be its label."""
        extra = [column for column in row if column not in CONTENT and plain(column) not in self.ignored]
        for column in extra:
            if (is_media(column) and values.holds_any(row[column])) or _names_media(row[column]):
                if row[column] == " ".join(content.images_of(row)) or str(row[column]).startswith(NO_IMAGE):
                    continue  # kept for `group_by`
                if SOUND_OR_FILM.search(f"{plain(column)} {row[column]!s:.500}"):
                    raise BadRow(NOT_TRAINED, column, IGNORE)
                fix = f"to train on it, write  columns: {{images: {json.dumps(column)}}}  or, {IGNORE}"
                raise BadRow("a column holds an image that reaches no message", column, fix)
        if "text" in row and not self.are_built and not self.says_text and (labels := self._labels(extra)):
            names = ("text", *labels, *(column for column in extra if column not in labels))
            fix = "To train on the text alone, write  columns: {text: text}"
            raise BadRow(UNKNOWN_SHAPE, detail=f"{suggestion(tuple(map(_as_given, names)))}. {fix}")

    def _labels(self, extra: list[str]) -> list[str]:
        folded = set(map(fold, extra))
        if folded.intersection(OTHER_PROMPTS) and folded.intersection(OTHER_REPLIES):
            return []  # the text is that pair, written out
        unknown = [
            name for name in extra if plain(name) not in self.accounted and not ORIGIN.fullmatch(fold(name) or "id")
        ]
        return [name for name in unknown if not ("url" in folded and OF_A_CRAWL.fullmatch(fold(name)))]

    def add(self, row: Row) -> None:
        """Note the columns of a row that is kept."""
        self.rows += 1
        for column, value in () if self.are_built else row.items():
            if column in CONTENT or plain(column) in self.accounted:
                continue
            if len(self.names) < 1000 and not is_empty(value) and plain(column) not in self.filtered:
                self.names[column] = None
            if _is_long(value) and not _is_shown(value, row):
                self.long[column] += 1

    def notes(self) -> list[str]:
        long = {name: rows for name, rows in self.long.items() if rows >= SHARE * self.rows}
        found = [
            f"warning: the column '{column}' has long text in {count(rows, 'row')} and reaches no message. If the "
            f"model should see it, add it to `columns:`, as in {{{_part(column)}: {json.dumps(column)}}}"
            for name, rows in long.items()
            for column in [_as_given(name)]
        ]
        if others := [_as_given(name) for name in self.names if name not in long]:
            found.append(f"other columns, kept but not trained on: {first_few(others, SHOWN)}")
        return found


def _as_given(column: str) -> str:
    return column.removeprefix("source_") if column.removeprefix("source_") in CONTENT else column


def _names_media(value: object) -> bool:
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, str) and MEDIA_FILE.match(first[:500]) is not None


def _is_long(value: object) -> bool:
    if isinstance(value, list):
        return any(isinstance(item, str) and _is_long(item) for item in value)
    if not isinstance(value, str):
        return False
    return len(value.split(maxsplit=WORDS)) >= WORDS or (len(value) >= CHARACTERS and not value.isascii())


def _is_shown(value: str | list[object], row: Row) -> bool:
    texts = [row.get("text", "")]
    texts += [text for each in messages_of(row) for text in (content.as_text(each), each.get("reasoning_content", ""))]
    parts = [value] if isinstance(value, str) else [item for item in value if isinstance(item, str)]
    return all(any(part.strip() in text for text in texts) for part in parts)


def _part(column: str) -> str:
    if "rejected" in fold(column):
        return "rejected"
    if "call" in fold(column):
        return "tool_calls"
    return "reasoning" if any(word in fold(column) for word in REASONING) else "context"
