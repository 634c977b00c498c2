"""Finds the settings by which a source's rows are read: their columns, or a builder. It guesses only where one fits."""

import re
import shlex
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

from snaketune import tasks
from snaketune.config.datasets import Dataset
from snaketune.data.checks.extra_columns import ORIGIN, ExtraColumns
from snaketune.data.columns import NAMES, OTHER_PROMPTS, OTHER_REPLIES, UNKNOWN_SHAPE, ColumnLayout
from snaketune.data.conversations.reader import is_conversation
from snaketune.data.formats.tables import SENTENCE
from snaketune.data.image_rows import ENDING, RowImages
from snaketune.data.pipeline import Pipeline
from snaketune.data.records import Record, Row, each, fold
from snaketune.data.shapes import shape_of
from snaketune.data.tracked_keys import is_empty
from snaketune.errors import BadRow, UserError, nearest
from snaketune.terminal import first_few

LABELS = ("label", "labels", "category", "class", "intent", "sentiment", "topic", "tag", "tags")
PROMPTS = ((*NAMES["prompt"], *OTHER_PROMPTS), ("input", "text", "sentence", "message", "utterance", "article"))
REPLIES = ((*NAMES["completion"], *OTHER_REPLIES), (*LABELS, "summary", "translation", "caption"))
"""For each, the names of the first rank, and those that count where no column has one of them."""
OASST = ({"message_id", "parent_id", "rank"}, {"message_tree_id", "prompt"})
"""The columns of OpenAssistant's flat messages, and of its trees."""
TRIED = 1000
"""Rows on which columns are judged, from all over the sample, which may be sorted."""
DATE = re.compile(r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}([ T]\d.*)?")
CHOICES = (("choices", "options"),)
OPTIONS = re.compile(r"choices|options|((option|choice|ending)_?)?[a-e]|(option|choice|ending)_?\d")
RATINGS = ("rating", "thumbs", "thumbs_up", "score", "reward", "quality", "correct", "is_correct", "approved", "liked")


def shaped(records: Iterable[Record], reading: dict[str, Any]) -> list[Record]:
    """Read rows as the dataset's stage will, with these settings. Images stay as they are named."""
    dataset = Dataset.model_validate({"source": "-"} | reading)
    builder = tasks.builders().get(dataset.builder or "")
    others = ExtraColumns(dataset, are_built=bool(builder))

    def checked(row: Row) -> list[Row]:
        others.require_harmless(row)
        return [row]

    pipeline = Pipeline("", dataset, builder)
    return list(each(pipeline.shaped(pipeline.where.apply(records)), checked))


def reading_of(source: str, records: list[Record], named: dict[str, str]) -> dict[str, Any]:
    """Give the dataset's `columns` or `builder`, if it needs one. `named` has the columns that flags give."""
    if not (tried := _spread(records)):
        raise UserError(f"{records[0].place}: {records[0].fault}. Check the file.")
    cells = _cells(tried)
    names, spelt = list(cells), {fold(name): name for name in cells}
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
    found |= _second_input(source, tried, cells, found) if "prompt" not in named else {}
    reading = {"columns": dict(sorted(found.items(), key=lambda part: part[0] != "prompt"))} if found else {}
    marks = {fold(str(value)): value for value in cells.get(spelt.get("split", ""), ())}
    return reading | ({"where": {spelt["split"]: marks["train"]}} if "train" in marks and len(marks) > 1 else {})


def left_out(records: list[Record], reading: dict[str, Any]) -> list[str]:
    """Name the columns that no message gets, and warn of those that may be meant for one, or that rate the replies."""
    if "builder" in reading:
        return []
    tried = _spread(records)
    unused = _unused(tried, _cells(tried), reading.get("columns", {}))
    notes = [f"Not trained on: {first_few(list(unused), 12)}."] if unused else []
    for name, values in unused.items():
        if fold(name) in RATINGS and len(set(map(str, values))) > 1:
            notes.append(f"warning: replies are trained whatever their '{name}'. To keep the good ones, add `where`.")
        elif _is_free_text(values):
            notes.append(f"warning: the model will not see '{name}'. If it should, add it to `columns` as `context`.")
    return notes + [
        f"Only rows whose '{name}' is '{value}' are read." for name, value in reading.get("where", {}).items()
    ]


def _spread(records: list[Record]) -> list[Record]:
    return [record for record in records[:: max(1, len(records) // TRIED)] if not record.fault]


def _cells(tried: list[Record]) -> dict[str, list[Any]]:
    names = dict.fromkeys(name for record in tried for name in record.row)
    return {name: [row[name] for _, row, _ in tried if not is_empty(row.get(name))] for name in names}


def _parts(cells: dict[str, list[Any]], columns: dict[str, str]) -> dict[str, str]:
    """Give the column of each part. A provider's export has none, since it is read by its own keys."""
    try:
        return ColumnLayout(columns).parts(tuple(cells)) | columns
    except BadRow:
        return {}


def _unused(tried: list[Record], cells: dict[str, list[Any]], columns: dict[str, str]) -> dict[str, list[Any]]:
    """Find the columns that are no part, and not the prompt and the reply written out."""
    if not (parts := _parts(cells, columns)):
        return {}
    pair = [parts[part] for part in ("prompt", "completion") if part in parts]

    def is_written_out(name: str) -> bool:
        return bool(pair) and all(str(row.get(each)) in str(row.get(name)) for _, row, _ in tried for each in pair)

    return {name: own for name, own in cells.items() if own and name not in parts.values() and not is_written_out(name)}


def _second_input(
    source: str, tried: list[Record], cells: dict[str, list[Any]], columns: dict[str, str]
) -> dict[str, str]:
    """Find the text that a prompt asks about, as beside a fixed instruction. Refuse prompts that would lack a part."""
    parts, unused = _parts(cells, columns), _unused(tried, cells, columns)
    if not parts.keys() >= {"prompt", "completion"}:
        return {}
    prompt = parts["prompt"]
    if len(options := [name for name in unused if OPTIONS.fullmatch(fold(name))]) > 1 or _by_name(options, CHOICES):
        raise UserError(
            f"{source}: the options in {', '.join(options)} would not reach the prompt. Write them into '{prompt}', or "
            f"to do without them, give --prompt {shlex.quote(prompt)}."
        )
    if parts.keys() & {"input", "context"}:
        return {}
    texts = [name for name, values in unused.items() if _is_free_text(values)]
    is_fixed = len(set(map(str, cells[prompt]))) <= len(cells[prompt]) / 10
    if len(inputs := _by_name(texts, PROMPTS) or (texts if is_fixed else [])) > 1:
        raise UserError(f"{source}: {' or '.join(inputs)} could be what '{prompt}' asks about. Name one with --prompt.")
    return {"input": inputs[0]} if inputs else {}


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
    """Tell ids, running numbers, dates and constants, unless the column is named like a prompt or a reply."""
    texts = list(map(str, values))
    if _by_name([name], PROMPTS + REPLIES):
        return False
    numbers = [float(text) for text in texts if re.fullmatch(r"\d+(\.0+)?", text)]
    counts_up = sum(a < b for a, b in pairwise(numbers)) > 0.9 * len(texts)
    is_named_so = ORIGIN.fullmatch(fold(name)) and not _is_free_text(values)
    return bool(is_named_so) or counts_up or len(set(texts)) == 1 or all(map(DATE.fullmatch, texts))


def _is_free_text(values: list[Any]) -> bool:
    """Tell text that seldom repeats, and is no single word of ASCII, from labels and JSON."""
    texts = [each for each in values if isinstance(each, str) and each[:1] not in "[{"]
    return len({text for text in texts if " " in text.strip() or not text.isascii()}) > len(values) / 2
