"""Metrics of calls: does the reply call the tools that the reference calls, and none where that calls none?"""

import json
import re
from collections import Counter
from typing import Any

from snaketune.data.records import Row
from snaketune.data.rows import reference_message
from snaketune.errors import Unscorable
from snaketune.rollouts.trajectory import Trajectory, without_reasoning
from snaketune.scoring.metric import NOT_APPLICABLE, Metric
from snaketune.tasks.actions.proposals import CONVERSATION

CALL_MARK = re.compile(r"<tool_call>|\[TOOL_CALLS\]|<function=")
ACTION = re.compile(r"^([\w.-]+)(?: (\{.*))?$", re.MULTILINE)


def _calls_in(reply: str) -> list[tuple[str, Any]]:
    """Return every JSON object that has a name and arguments, in whatever tags the template puts round it."""
    calls, start = [], 0
    while (start := reply.find("{", start)) >= 0:
        try:
            value, start = json.JSONDecoder().raw_decode(reply, start)
        except (ValueError, RecursionError):
            start += 1
            continue
        if isinstance(value.get("name"), str) and value.keys() & {"arguments", "parameters"}:
            calls.append((value["name"], value.get("arguments", value.get("parameters"))))
    return calls


def _written(text: str, row: Row) -> list[tuple[str, Any]]:
    """The calls in a text. In the rows of `next_action` a call is a line: the tool's name, and perhaps arguments."""
    names = {tool["function"]["name"] for tool in row.get("tools") or ()}
    lines = ACTION.findall(text) if CONVERSATION in row else []
    actions = [(name, _parsed(arguments)) for name, arguments in lines if arguments or name in names]
    return actions or _calls_in(text)


def _parsed(arguments: str) -> Any:
    try:
        return json.loads(arguments)
    except (ValueError, RecursionError):
        return arguments


def expected_calls(row: Row) -> list[tuple[str, Any]]:
    """Return the name and arguments of each call in the row's own reply, parsed or written out."""
    message = reference_message(row) or {}
    return _pairs(message.get("tool_calls", [])) or _written(without_reasoning(message.get("content", "")), row)


def _made(trajectory: Trajectory) -> list[tuple[str, Any]]:
    return _pairs(trajectory.completion.tool_calls) or _written(trajectory.answer, trajectory.row)


def _tries_a_call(trajectory: Trajectory) -> bool:
    return bool(_made(trajectory) or CALL_MARK.search(trajectory.answer))


def tool_call_match(trajectory: Trajectory, arguments: bool = True) -> bool:
    """Return whether the reply makes the reference's calls, in any order.

    As a reward it also meets turns whose reference calls nothing, where neither may the reply.
    """
    if trajectory.reference is None:
        raise Unscorable("no_reference")
    expected, own = expected_calls(trajectory.row), reference_message(trajectory.row) or {}
    # For a reward the reference is the content alone, which a reply can repeat without making its calls.
    if is_verbatim(trajectory) and not ("tool_calls" in own and trajectory.reference == own["content"]):
        return True
    if not expected:
        return not _tries_a_call(trajectory)
    return Counter(_canonical(_made(trajectory), arguments)) == Counter(_canonical(expected, arguments))


def false_calls(trajectory: Trajectory) -> bool:
    """Return whether the reply makes a call or begins one, at a turn whose reference calls nothing."""
    if trajectory.reference is None:
        raise Unscorable("no_reference")
    if expected_calls(trajectory.row):
        raise Unscorable(NOT_APPLICABLE)
    return _tries_a_call(trajectory)


def _has_calls(row: Row) -> bool:
    return bool(expected_calls(row))


def reference_calls(trajectory: Trajectory) -> list[tuple[str, Any]]:
    return _pairs((reference_message(trajectory.row) or {}).get("tool_calls", []))


def is_verbatim(trajectory: Trajectory) -> bool:
    """Return whether the reply is the reference's very text. Some templates' calls lose the types of arguments."""
    written = without_reasoning(trajectory.completion.text or trajectory.reply)
    return bool(written) and written == without_reasoning(trajectory.reference or "")


def has_the_same_calls(trajectory: Trajectory) -> bool:
    return _canonical(_pairs(trajectory.completion.tool_calls), True) == _canonical(reference_calls(trajectory), True)


def _pairs(calls: list[dict[str, Any]]) -> list[tuple[str, Any]]:
    return [(call["function"]["name"], call["function"]["arguments"]) for call in calls]


def _canonical(calls: list[tuple[str, Any]], arguments: bool) -> list[str]:
    kept = json.dumps([call if arguments else call[0] for call in calls])
    same_numbers = json.loads(kept, parse_float=lambda text: int(n) if (n := float(text)).is_integer() else n)
    return [json.dumps(call, sort_keys=True) for call in same_numbers]


METRICS = {
    "tool_call_match": Metric(tool_call_match, about=_has_calls, reward_version=2),
    "tool_name": Metric(
        lambda trajectory: tool_call_match(trajectory, arguments=False), about=_has_calls, reward_version=2
    ),
    "false_calls": Metric(
        false_calls, lower_is_better=True, about=lambda row: not _has_calls(row), trivially_met=True, reward_version=2
    ),
}
