"""The `tool_call_match` metric: does the reply call the tools that the reference calls?"""

import json
import re
from collections import Counter
from typing import Any

from snaketune.data.rows import last_reply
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
    messages = prediction.row["messages"]
    functions = [call["function"] for call in messages[last_reply(messages)].get("tool_calls", [])]
    expected = [(each["name"], each["arguments"]) for each in functions] or calls_in(prediction.reference)
    made = calls_in(prediction.answer)
    if prediction.answer == without_reasoning(prediction.reference):  # also for templates whose calls are not JSON
        return True
    if not expected:
        return not made and not CALL_MARK.search(prediction.answer)

    def counted(calls: list[tuple[str, Any]]) -> Counter[str]:
        kept = json.dumps([call if arguments else call[0] for call in calls])
        same_numbers = json.loads(kept, parse_float=lambda text: int(n) if (n := float(text)).is_integer() else n)
        return Counter(json.dumps(call, sort_keys=True) for call in same_numbers)

    return counted(made) == counted(expected)


METRICS = {"tool_call_match": Metric(tool_call_match)}
