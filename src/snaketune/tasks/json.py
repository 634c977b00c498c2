"""Metrics of replies that are JSON. They compare parsed values, so the order of keys and the spacing do not count."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any

from snaketune.errors import Unscorable
from snaketune.rollouts.trajectory import Trajectory, without_reasoning
from snaketune.scoring.metric import Metric
from snaketune.scoring.set_metrics import Aggregate, Counts, f1
from snaketune.tasks.text import reference_text

NOT_JSON = object()
Fields = Counter[tuple[tuple[str, ...], Any]]
"""How often each path has each value."""


def parsed(text: str) -> Any:
    """Return the value of a text that is JSON from end to end, apart from reasoning; or else `NOT_JSON`."""

    def refuse(constant: str) -> None:
        raise ValueError(constant)

    try:
        return _typed(json.loads(without_reasoning(text), parse_float=Decimal, parse_constant=refuse))
    except (ValueError, ArithmeticError, RecursionError):
        return NOT_JSON


def _typed(value: Any) -> Any:
    """Wrap true and false, which Python takes to equal 1 and 0."""
    if isinstance(value, dict):
        return {key: _typed(part) for key, part in value.items()}
    if isinstance(value, list):
        return [_typed(part) for part in value]
    return (bool, value) if isinstance(value, bool) else value


def _expected(trajectory: Trajectory) -> Any:
    if (value := parsed(reference_text(trajectory))) is NOT_JSON:
        raise Unscorable("reference_not_json")
    return value


def valid_json(trajectory: Trajectory, keys: Sequence[str] = ()) -> bool:
    """Return whether the whole reply is one JSON object or array, or with `keys` an object that has them."""
    value, wanted = parsed(trajectory.reply_with_calls), {keys} if isinstance(keys, str) else set(keys)
    return isinstance(value, dict) and wanted <= value.keys() if wanted else isinstance(value, dict | list)


def json_match(trajectory: Trajectory) -> bool:
    return _expected(trajectory) == parsed(trajectory.reply_with_calls)


def _leaves(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """A list's items share its path, so that one missing item does not make all the later ones wrong."""
    if isinstance(value, dict):
        for key, part in value.items():
            yield from _leaves(part, (*path, key))
    elif isinstance(value, list):
        for part in value:
            yield from _leaves(part, path)
    else:
        yield path, value


def compare_fields(given: Any, expected: Any) -> dict[str, Fields]:
    """Sort the leaves of two parsed values into true positives, false positives and misses.

    A reply that is no JSON has every field wrong, so that it never beats one that is.
    """
    right = Counter(_leaves(expected))
    if given is NOT_JSON:
        return {"tp": Counter(), "fp": right or Counter([((), None)]), "fn": right}
    said = Counter(_leaves(given))
    return {"tp": said & right, "fp": said - right, "fn": right - said}


def _counted(given: Any, expected: Any) -> Counts:
    return {kind: fields.total() for kind, fields in compare_fields(given, expected).items()}


def field_counts(trajectory: Trajectory) -> Counts:
    return _counted(parsed(trajectory.reply_with_calls), _expected(trajectory))


def field_f1(totals: Mapping[str, Any]) -> Any:
    return f1(totals.get("tp", 0), totals.get("fp", 0) + totals.get("fn", 0))


def _fields_at(reference: str, end: float) -> Counts:
    expected = {} if (value := parsed(reference)) is NOT_JSON else value
    return _counted(expected if end else NOT_JSON, expected)


METRICS = {
    "valid_json": Metric(valid_json, trivially_met=True, reward_version=2),
    "json_format": Metric(valid_json, trivially_met=True, reward_version=2),
    "json_match": Metric(json_match),
    "field_f1": Metric(field_counts, aggregate=Aggregate(field_f1, _fields_at)),
}
