"""Reads tool calls in any usual spelling, and sorts their results in the order of the calls."""

from itertools import groupby
from typing import Any

from snaketune.data.json_values import structured
from snaketune.data.tracked_keys import TrackedKeys
from snaketune.data.unread_keys import settle
from snaketune.errors import BadRow

Call = dict[str, Any]

ARGUMENTS = ("arguments", "args", "input", "parameters")
IDS = ("call_id", "tool_call_id", "tool_use_id", "id")
HARMLESS = ("type", "id", "index", "status", "caller", "thought_signature", "extra_content")


def read_calls(value: Any, field: str) -> list[Call]:
    """Read one call, a list of them, or the JSON text of either."""
    given = structured(value, field) if value else []
    calls = []
    for index, call in enumerate(given if isinstance(given, list) else [given]):
        if not isinstance(call, dict):
            raise BadRow("a tool call has no name", field)
        keys = TrackedKeys(call, f"{field}[{index}]" if field and isinstance(given, list) else field, HARMLESS)
        made, lacks = take_call(keys)
        settle(keys, lacks, in_reply=True)
        calls.append(made)
    return calls


def take_call(keys: TrackedKeys) -> tuple[Call, str]:
    """Take a call's keys. Return the call, and "arguments" if none were found."""
    identity = keys.take(*IDS)
    if isinstance(keys.peek("function"), dict):
        keys = keys.child("function")
    if not isinstance(name := keys.take("name"), str):
        raise BadRow("a tool call has no name", keys.path)
    written = keys.take(*ARGUMENTS)
    arguments = structured(written or {}, keys.at("arguments"))
    if not isinstance(arguments, dict):
        raise BadRow("should be a JSON object", keys.at("arguments"))
    return make_call(name, arguments, identity), "arguments" if written is None else ""


def make_call(name: str, arguments: dict[str, Any], call_id: Any = None) -> Call:
    """Return a call in the form that chat templates expect."""
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"id": call_id} | call if call_id else call


def merged(calls: list[Call], others: list[Call]) -> list[Call]:
    """Join two lists of a reply's calls. One of the `others` that repeats a call is the same one, written twice."""
    known = [call["function"] for call in calls]
    return calls + [call for call in others if call["function"] not in known]


def in_call_order(messages: list[dict[str, Any]], field: str) -> list[dict[str, Any]]:
    """Sort the results of parallel calls as the calls are sorted: most templates pair them by position alone."""
    ordered: list[dict[str, Any]] = []
    for are_results, group in groupby(messages, lambda message: message["role"] == "tool"):
        calls = ordered[-1].get("tool_calls", []) if are_results and ordered else []
        run = list(group)
        ordered += _sorted(run, calls, field) if len(calls) > 1 else run
    return ordered


def _sorted(results: list[dict[str, Any]], calls: list[Call], field: str) -> list[dict[str, Any]]:
    """Pair results with calls by id, or else by name. Those that have neither keep their order."""
    ids, names = [str(call.get("id", "")) for call in calls], [call["function"]["name"] for call in calls]
    if all(ids) and len(set(ids)) > 1 and all(result.get("tool_call_id") for result in results):
        marks, wanted = ids, [str(result["tool_call_id"]) for result in results]
    elif len(results) == len(calls) and sorted(names) == sorted(str(result.get("name")) for result in results):
        marks, wanted = names, [result["name"] for result in results]
    else:
        return results
    waiting: dict[str, list[int]] = {}
    for position in reversed(range(len(marks))):
        waiting.setdefault(marks[position], []).append(position)
    answers = {}
    for mark, result in zip(wanted, results, strict=True):
        if not waiting.get(mark):
            raise BadRow("a result answers no open call of the reply before it", field, f"id {mark!r:.60}; mend the id")
        answers[waiting[mark].pop()] = result
    if (skipped := next((at for at in range(len(answers)) if at not in answers), None)) is not None:
        raise BadRow(
            "a call has no result, though a later one has", field, f"id {marks[skipped]!r:.60}; add its result"
        )
    return [answers[position] for position in range(len(answers))]
