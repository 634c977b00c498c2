"""The rows' own columns in predictions.jsonl, and the slices that an eval's `by` makes of them."""

import json
from collections.abc import Collection, Iterable
from typing import Any

from snaketune.data.records import Row, cell
from snaketune.data.shapes import CONTENT
from snaketune.errors import UserError, nearest

MOST_SLICES = 200
"""Of one column."""
NO_VALUE = "(none)"
"""The slice of the rows that lack the column, or leave it empty."""
RENAMED = "source_"
"""Goes before a column's name where that is taken, as it does in a prepared dataset."""
NO_COLUMNS = (*CONTENT, "environment", "episode")
FIELDS = frozenset(
    {"place", "turn", "group", "prompt_digest", "prompt_shared", "prompt_tokens", "reference", "slices"}
    | {"reply", "reply_tokens", "reasoning", "tool_calls", "stopped", "fault", "probability", "tokens", "margin"}
    | {
        "transcript",
        "turns",
        "ended",
        "failure",
        "scores",
        "start",
        "trivial",
        "blind",
        "leaked",
        "timed_out",
        "too_large",
    }
)
"""All that a line of predictions.jsonl may hold of ours, beside the names in `CONTENT`."""

Slice = tuple[str, str]
"""A column and one of its values."""


def own_columns(row: Row) -> Row:
    """Return the columns that are no part of the row's shape, under names that a line of predictions.jsonl has free."""
    return {RENAMED * (name in FIELDS) + name: value for name, value in row.items() if name not in NO_COLUMNS}


def name_of(value: Any) -> str:
    """Name the slice of a value. It is the same for `7`, `7.0` and ` 7`."""
    if value is None or isinstance(value, str):
        return (value or "").strip() or NO_VALUE
    return json.dumps(value, ensure_ascii=False, sort_keys=True).removesuffix(".0")


def of_row(row: Row, columns: Iterable[str]) -> dict[str, str]:
    """Name the slice that a row is in, for each of these columns."""
    own = own_columns(row)
    values = ((name, cell(own, name)) for name in columns)
    return {name: name_of(cell(own, RENAMED + name) if value is None else value) for name, value in values}


def check(evaluation: str, rows: list[Row], columns: Iterable[str], gated: Iterable[Slice]) -> None:
    """Refuse a column that no row has or that has too many values, and a gate's slice that holds no row."""
    values = {column: {of_row(row, [column])[column] for row in rows} for column in columns}
    for column, found in values.items():
        if found <= {NO_VALUE}:
            known = {name.removeprefix(RENAMED) for row in rows for name in own_columns(row)}
            hint = nearest(column, known) if known else "They have none beside their prompt and reply."
            raise UserError(f"evals.{evaluation}: no scored row has a column '{column}' to slice by. {hint}")
        if len(found) > MOST_SLICES:
            raise UserError(
                f"evals.{evaluation}: the column '{column}' has {len(found):,} values, and may have {MOST_SLICES} to "
                "slice by. Add a coarser column to the data."
            )
    for column, value in gated:
        require(evaluation, (column, value), values[column])


def require(evaluation: str, wanted: Slice, known: Collection[str]) -> None:
    """Refuse a gate's slice unless its value is among the `known` ones of its column."""
    column, value = wanted
    if value not in known:
        raise UserError(
            f"a gate has `where: {{{column}: {value}}}`, but no row that evals.{evaluation} scores has that value. "
            + nearest(value, known)
        )


def split(entries: Iterable[Row]) -> dict[Slice, list[int]]:
    """Return the numbers of each slice's lines, by column and then by value."""
    found: dict[Slice, list[int]] = {}
    for number, entry in enumerate(entries):
        for each in entry.get("slices", {}).items():
            found.setdefault(each, []).append(number)
    return dict(sorted(found.items()))


def subject(metric: str, where: Slice | None) -> str:
    """Name a metric on one slice, or on all rows."""
    return f"{metric} where {where[0]} is {where[1]}" if where else metric
