"""What a metric gives to replies that need no model. A score means little unless it is clearly better."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean
from typing import Any

from snaketune.data.messages import Completion
from snaketune.data.rows import before_last_reply, reference_message
from snaketune.evaluation import figures
from snaketune.evaluation.cases import Case
from snaketune.scoring.metric import Prediction
from snaketune.tasks.tool_calls import expected_calls

EMPTY, COMMONEST, COMMONEST_CALL, COPY = (
    "an empty reply",
    "the commonest reply",
    "the commonest call",
    "a copy of the prompt",
)
Encode = Callable[[str], list[int]]
"""A reply's tokens, with its stop token."""


def replies(cases: list[Case], needs: str, encode: Encode) -> dict[str, list[Prediction]]:
    """For each way of answering without a model, its answer to each case."""
    known = [case for case in cases if case.prediction.reference is not None]
    found = {COMMONEST: _commonest(known)} if known else {}
    if needs == "label":
        return {
            way: [replace(case.prediction, label=one.prediction.reference) for case in cases]
            for way, one in found.items()
        }
    calling = [(case, tuple(name for name, _ in expected_calls(case.prediction.row))) for case in known]
    for names, _ in Counter(names for _, names in calling if names).most_common(1):
        found[COMMONEST_CALL] = _commonest([case for case, own in calling if own == names])
    made = {EMPTY: [_saying(case, "", encode) for case in cases]}
    made |= {way: [_repeating(case, one) for case in cases] for way, one in found.items()}
    asked = ([message["content"] for message in before_last_reply(case.prediction.row)] or [""] for case in cases)
    return made | {COPY: [_saying(case, texts[-1], encode) for case, texts in zip(cases, asked, strict=True)]}


def _commonest(cases: list[Case]) -> Case:
    times = Counter(case.prediction.reference for case in cases)
    return max(cases, key=lambda case: times[case.prediction.reference])


def _saying(case: Case, text: str, encode: Encode) -> Prediction:
    (made := replace(case.prediction)).take(Completion(text, "", [], text, True, encode(text)))
    return made


def _repeating(case: Case, other: Case) -> Prediction:
    message, text = reference_message(other.prediction.row) or {}, other.prediction.reference or ""
    reply = Completion(message["content"], "", message.get("tool_calls", []), text, True, other.reference)
    (made := replace(case.prediction)).take(reply)
    return made


def best(entries: figures.Entries, metric: str, lower_is_better: bool) -> dict[str, Any] | None:
    """The way that scores best, its `value`, the model's paired `lead` over it, and `all` ways' values."""
    scored = [entry for entry in entries if metric in entry.get("trivial", ())]
    ways: dict[str, figures.Entries] = {}
    for entry in scored:
        for way in entry["trivial"][metric]:
            ways.setdefault(way, []).append(entry)
    values = {way: fmean(entry["trivial"][metric][way] for entry in own) for way, own in ways.items()}
    if not values:
        return None
    way = (min if lower_is_better else max)(values, key=values.__getitem__)
    theirs = [{"scores": {metric: entry["trivial"][metric][way]}, "group": entry["group"]} for entry in ways[way]]
    return {"reply": way, "value": values[way], "lead": figures.difference(ways[way], theirs, metric), "all": values}
