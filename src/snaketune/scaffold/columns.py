"""Finds the settings by which a source's rows are read: their columns, or a builder. It guesses only where one fits."""

import re
import shlex
from collections import Counter
from collections.abc import Iterable
from typing import Any

from snaketune import tasks
from snaketune.config.datasets import Dataset
from snaketune.data.checks.extra_columns import ORIGIN, ExtraColumns
from snaketune.data.columns import NAMES, OTHER_PROMPTS, OTHER_REPLIES, UNKNOWN_SHAPE
from snaketune.data.conversations.reader import is_conversation
from snaketune.data.formats.tables import SENTENCE
from snaketune.data.image_rows import ENDING, RowImages
from snaketune.data.pipeline import Pipeline
from snaketune.data.records import Record, Row, each, fold
from snaketune.data.shapes import shape_of
from snaketune.data.tracked_keys import is_empty
from snaketune.errors import UserError, nearest

LABELS = ("label", "labels", "category", "class", "intent", "sentiment", "topic", "tag", "tags")
PROMPTS = ((*NAMES["prompt"], *OTHER_PROMPTS), ("input", "text", "sentence", "message", "utterance", "article"))
REPLIES = ((*NAMES["completion"], *OTHER_REPLIES, "summary", "translation", "caption"), LABELS)
"""For each, the names of the first rank, and those that count where no column has one of them."""
OASST = ({"message_id", "parent_id", "rank"}, {"message_tree_id", "prompt"})
"""The columns of OpenAssistant's flat messages, and of its trees."""
TRIED = 1000
"""Rows on which columns are judged, from all over the sample, which may be sorted."""
SERIAL = re.compile(r"[\d\s.,:/+TZ-]+|\S*\d\S*")
"""A number, a date or a code."""


def shaped(records: Iterable[Record], reading: dict[str, Any]) -> list[Record]:
    """Read rows as the dataset's stage will, with these settings. Images stay as they are named."""
    dataset = Dataset.model_validate({"source": "-"} | reading)
    builder = tasks.builders().get(dataset.builder or "")
    others = ExtraColumns(dataset, are_built=bool(builder))

    def checked(row: Row) -> list[Row]:
        others.require_harmless(row)
        return [row]

    return list(each(Pipeline("", dataset, builder).shaped(records), checked))


def reading_of(source: str, records: list[Record], named: dict[str, str]) -> dict[str, Any]:
    """Give the dataset's `columns` or `builder`, if it needs one. `named` has the columns that flags give."""
    tried = [record for record in records[:: max(1, len(records) // TRIED)] if not record.fault]
    if not tried:
        raise UserError(f"{records[0].place}: {records[0].fault}. Check the file.")
    names = dict.fromkeys(name for record in tried for name in record.row)
    cells = {name: [row[name] for _, row, _ in tried if not is_empty(row.get(name))] for name in names}
    spelt = {fold(name): name for name in names}
    for part, wanted in named.items():
        if fold(wanted) not in spelt:
            raise UserError(f"--{part}: {source} has no column '{wanted}'. {nearest(wanted, names)}")
    found = {part: wanted if wanted in names else spelt[fold(wanted)] for part, wanted in named.items()}
    if len(set(found.values())) < len(found):
        raise UserError(f"--prompt and --completion both name '{found['prompt']}'. Name two columns.")
    if not found and any(columns <= spelt.keys() for columns in OASST):
        return {"builder": "oasst_pairs"}
    if images := _images(tried, cells):
        found["images"] = images
    if not _has_replies(tried, found):
        free = {name: values for name, values in cells.items() if values and name not in found.values()}
        found = _guessed(source, tried, free, found)
    return {"columns": dict(sorted(found.items(), key=lambda part: part[0] != "prompt"))} if found else {}


def _images(tried: list[Record], cells: dict[str, list[Any]]) -> str | None:
    usual = RowImages(None, (), None)
    by_name = (usual.column_of(row, place) for place, row, _ in tried)
    by_ending = (name for name, values in cells.items() if values and all(map(_names_an_image, values)))
    return next(filter(None, by_name), None) or next(by_ending, None)


def _names_an_image(value: Any) -> bool:
    first = value[0] if isinstance(value, list) else value
    return isinstance(first, str) and "://" not in first and bool(ENDING.fullmatch(first, first.rfind(".")))


def _has_replies(tried: list[Record], columns: dict[str, str]) -> bool:
    """Tell whether these columns give the rows a shape that can be trained without a reward."""
    kinds = Counter(
        (fault.cause if fault.cause == UNKNOWN_SHAPE else "") if fault else shape_of(row)
        for _, row, fault in shaped(tried, {"columns": columns})
    )
    return kinds[UNKNOWN_SHAPE] + kinds["prompt"] < len(tried) / 2


def _guessed(source: str, tried: list[Record], free: dict[str, list[Any]], found: dict[str, str]) -> dict[str, str]:
    """Add the columns of the prompt and the reply, or of the conversation."""
    _require_header(source, free)
    listing = f"Its columns: {', '.join(tried[0].row)}."
    usable = {name: values for name, values in free.items() if not _is_bookkeeping(name, values)}
    talks = [name for name, values in usable.items() if all(isinstance(v, list) and is_conversation(v) for v in values)]
    if len(talks) == 1 and found.keys().isdisjoint({"prompt", "completion"}):
        return found | {"messages": talks[0]}
    if "prompt" not in found:
        prompts = _by_name(usable, PROMPTS)
        if not prompts:
            others = {name: values for name, values in usable.items() if name not in _by_name(usable, REPLIES)}
            prompts = [name for name, values in others.items() if _is_free_text(values)]
            prompts = list(usable) if len(usable) == 1 and "completion" in found else prompts
        if len(prompts) != 1:
            both = "" if "completion" in found else ", and the reply's with --completion"
            raise UserError(f"{source}: which column holds the prompt? Name it with --prompt{both}. {listing}")
        found = found | {"prompt": prompts[0]}
    passages = {part: name for part in NAMES["input"] for name in usable if fold(name) == part}
    found |= {part: name for part, name in passages.items() if name not in found.values()}
    if "completion" not in found:
        rest = [name for name in usable if name not in found.values() and fold(name) not in NAMES["system"]]
        if not rest:
            raise UserError(
                f"{source}: has prompts in '{found['prompt']}', and no replies. Name their column with --completion. "
                f"To learn from a reward, see `method: grpo` in docs/methods.md. {listing}"
            )
        if len(replies := _by_name(rest, REPLIES) or rest) > 1:
            raise UserError(
                f"{source}: {' or '.join(replies)} could be the reply to '{found['prompt']}'. "
                f"Name one, as in --completion {shlex.quote(replies[0])}."
            )
        found = found | {"completion": replies[0]}
    return found


def _require_header(source: str, free: dict[str, list[Any]]) -> None:
    """Refuse a table whose first row was taken for its header: a name is among its own cells, or a sentence."""
    if any(values.count(name) > 1 for name, values in free.items()) or any(
        SENTENCE.search(name) and _is_free_text(values) for name, values in free.items()
    ):
        raise UserError(
            f"{source}: its first line reads like a row: {', '.join(free):.200}. Put the columns' names above it. If "
            "those are the names, give them to --prompt and --completion."
        )


def _by_name(columns: Iterable[str], ranks: tuple[tuple[str, ...], ...]) -> list[str]:
    return next(filter(None, ([name for name in columns if fold(name) in rank] for rank in ranks)), [])


def _is_bookkeeping(name: str, values: list[Any]) -> bool:
    """Tell ids, dates and constants, unless the column is named like a prompt or a reply."""
    texts = list(map(str, values))
    if _by_name([name], PROMPTS + REPLIES):
        return False
    is_serial = len(set(texts)) > len(texts) * 0.9 and all(map(SERIAL.fullmatch, texts))
    return is_serial or len(set(texts)) == 1 or bool(ORIGIN.fullmatch(fold(name)) and not _is_free_text(values))


def _is_free_text(values: list[Any]) -> bool:
    """Tell text that seldom repeats, and is no single word of ASCII, from labels and JSON."""
    texts = [each for each in values if isinstance(each, str) and each[:1] not in "[{"]
    return len({text for text in texts if " " in text.strip() or not text.isascii()}) > len(values) / 2
