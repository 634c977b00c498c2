"""The `tool_call_match` metric: does the reply call the tools that the reference calls?"""

import json
import re
from collections import Counter
from typing import Any

from snaketune.data.rows import reference_message
from snaketune.tasks.metric import Metric, Prediction, Unscorable, without_reasoning

CALL_MARK = re.compile(r"<tool_call>|\[TOOL_CALLS\]|<function=")


def calls_in(reply: str) -> list[tuple[str, Any]]:
    """Every JSON object that has a name and arguments, in whatever tags the template puts round it."""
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


def tool_call_match(prediction: Prediction, arguments: bool = True) -> bool:
    """In any order. Where the reference calls nothing, neither may the reply."""
    if "messages" not in prediction.row or prediction.reference is None:
        raise Unscorable("no_reference")
    expected = reference_calls(prediction) or calls_in(prediction.reference)
    made = _pairs(prediction.tool_calls) or calls_in(prediction.answer)
    if is_verbatim(prediction):
        return True
    if not expected:
        return not made and not CALL_MARK.search(prediction.answer)
    return Counter(_spelt(made, arguments)) == Counter(_spelt(expected, arguments))


def reference_calls(prediction: Prediction) -> list[tuple[str, Any]]:
    return _pairs((reference_message(prediction.row) or {}).get("tool_calls", []))


def is_verbatim(prediction: Prediction) -> bool:
    """Some templates write calls in a way that loses the types of arguments, but the very same text is right."""
    written = without_reasoning(prediction.text or prediction.reply)
    return bool(written) and written == without_reasoning(prediction.reference or "")


def has_the_same_calls(prediction: Prediction) -> bool:
    return _spelt(_pairs(prediction.tool_calls), True) == _spelt(reference_calls(prediction), True)


def _pairs(calls: list[dict[str, Any]]) -> list[tuple[str, Any]]:
    return [(call["function"]["name"], call["function"]["arguments"]) for call in calls]


def _spelt(calls: list[tuple[str, Any]], arguments: bool) -> list[str]:
    kept = json.dumps([call if arguments else call[0] for call in calls])
    same_numbers = json.loads(kept, parse_float=lambda text: int(n) if (n := float(text)).is_integer() else n)
    return [json.dumps(call, sort_keys=True) for call in same_numbers]


METRICS = {"tool_call_match": Metric(tool_call_match)}
