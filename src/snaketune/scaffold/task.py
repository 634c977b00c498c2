"""Tells from shaped rows what they teach: the method, what a reply may be, and the metrics that suit them."""

import json
import math
from collections import Counter
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

from snaketune.config import methods
from snaketune.config.output import MAX_LABELS
from snaketune.data.images.content import as_text
from snaketune.data.messages import is_trained
from snaketune.data.output.label_form import as_list, fold_label
from snaketune.data.records import Row, fold
from snaketune.data.shapes import shape_of
from snaketune.errors import BadRow
from snaketune.scaffold.columns import LABELS
from snaketune.scaffold.held_out import SAFELY_GATED, Split

LABEL_METRICS = ["label_accuracy", "macro_f1", "calibration_error"]
LONGEST_LABEL, SHORT_REPLY = 100, 5
"""In characters, and in words."""
UNSEEN, UNSEEN_OF_LABELS = 0.05, 0.35
"""The share of replies that occur once, which estimates that of new rows whose reply no row has (Good and Turing).
Below the first they are labels, or below the second in a column that is named so."""
MOST_BY_CHANCE = 0.05


@dataclass(frozen=True)
class Task:
    words: str
    """Completes "It will learn"."""
    metrics: list[str]
    gated: str = "loss"
    output: Any = None
    method: str = methods.DEFAULT_METHOD
    chance: float = MOST_BY_CHANCE
    """The fall in the gated metric that two equally good models may show."""
    rare_labels: tuple[str, ...] = ()
    """Those of one row, which may be slips."""


def task_of(rows: list[Row], column: str, split: Split) -> Task:
    """`column` holds the replies, if that is known."""
    ((shape, _),) = Counter(map(shape_of, rows)).most_common(1)
    if shape == "preference":
        task = Task("to prefer the chosen replies", ["preference_accuracy", "prefers_chosen"], "preference_accuracy")
    elif shape == "labelled":
        task = Task("from replies that are rated good or bad", ["loss"])
    elif shape == "text":
        task = Task("to go on with such text", ["loss"])
    else:
        task = _of_conversations([row for row in rows if "messages" in row], column, split)
    # Where two models disagree on a sixth of the rows, this is one standard error of their difference.
    chance = min(max(0.01, round(0.4 / math.sqrt(split.tested), 2)), MOST_BY_CHANCE)
    method = next(name for name in methods.names() if shape in vars(methods.find(name)).get("usual_for", ()))
    return replace(task, method=method, chance=task.chance if task.gated == "loss" else chance)


def _of_conversations(rows: list[Row], column: str, split: Split) -> Task:
    replies = [message for row in rows for message in row["messages"] if is_trained(message)]
    if calling := sum(any("tool_calls" in message for message in row["messages"]) for row in rows):
        gated = "tool_call_match" if split.tested * calling / len(rows) >= SAFELY_GATED else "loss"
        return Task("to call tools", ["loss", "tool_call_match", "false_calls"], gated)
    texts = [as_text(message).strip() for message in replies]
    if not texts or any("reasoning_content" in message for message in replies):
        return Task("to reply", ["loss"])
    values, lists = list(map(_json, texts)), list(map(_words, texts))
    # Tags of a sentence's words repeat, and their order counts.
    are_sets = all(own is not None and len(set(own)) == len(own) for own in lists)
    if are_sets and (labels := _labels([each for own in lists for each in own or ()], column)):
        words = f"to give any of {len(labels):,} labels"
        return Task(words, LABEL_METRICS[:2], "label_accuracy", {"several": True} | _listed(labels))
    if all(isinstance(value, dict | list) for value in values):
        return Task("to write JSON of the rows' own schema", ["json_match", "field_f1"], "field_f1", "json")
    if not any(lists) and (labels := _labels(texts, column)):
        words, output = f"to give one of {len(labels):,} labels", _listed(labels) or "labels"
        rare = tuple(label for spellings in labels if spellings.total() == 1 for label in spellings)
        return Task(words, LABEL_METRICS, "label_accuracy", output, rare_labels=rare)
    if median(len(text.split()) for text in texts) > SHORT_REPLY:
        return Task("to reply", ["loss"])
    # Where the rows spell one answer in several ways, no model can know which is wanted.
    is_spelt_alike = len(set(texts)) == len(set(map(fold_label, texts)))
    return Task("to give short answers", ["loss", "exact_match"], "exact_match" if is_spelt_alike else "loss")


def _json(text: str) -> Any:
    try:
        return json.loads(text) if text.startswith(("{", "[")) else None
    except (ValueError, RecursionError):
        return None


def _words(text: str) -> list[str] | None:
    """Read a flat list, as the dataset's stage reads several labels."""
    try:
        return as_list(text)
    except BadRow:
        return None


def _labels(replies: list[str], column: str) -> list[Counter[str]]:
    """Count the spellings of each label, if the replies are labels."""
    found: dict[str, Counter[str]] = {}
    for reply in replies:
        found.setdefault(fold_label(reply), Counter())[reply] += 1
    once = sum(spellings.total() == 1 for spellings in found.values())
    is_closed = once <= len(replies) * (UNSEEN_OF_LABELS if fold(column) in LABELS else UNSEEN)
    is_short = all(len(reply) <= LONGEST_LABEL for reply in replies)
    return list(found.values()) if is_closed and is_short and 1 < len(found) <= MAX_LABELS else []


def _listed(labels: list[Counter[str]]) -> dict[str, list[str]]:
    """List the labels, if one has several spellings. Rows are then read as the commonest."""
    if all(len(spellings) == 1 for spellings in labels):
        return {}
    return {"labels": sorted(spellings.most_common(1)[0][0] for spellings in labels)}
