"""Reads the one verdict in a judge's reply, and gives the forms that hold a judge to one."""

import json
import math
import re
from contextlib import suppress
from typing import Any

UNREADABLE = "unreadable"
NUMBER = r"(?P<number>-?\d{1,9}(?:\.\d{1,9})?)(?:[ *(]*(?:/|out of) *(?P<top>\d{1,9}))?"
VAGUE = r"(?P<vague>\d|%|[.,]\d| *(?:[-\u2013]|to|or) *\d)?"
LABEL = r"(?:(?P<overall>overall|final)[*:\s]{1,8})?(?:score|rating|verdict)|(?P<bare>overall)"
LABELLED = re.compile(rf"\b(?:{LABEL})(?P<closed>[\"'])?[* ]*[:=][\"'*\s\[]*{NUMBER}{VAGUE}", re.IGNORECASE)
ALONE = re.compile(rf"[*\[\s]*{NUMBER}{VAGUE}[*\].\s]*")
MARKUP = "#*-_{\"' \t"
QUOTES = tuple("\"'`\u201c\u2018")
SUMS_UP = re.compile(r"\b(?:overall|final)\b.*\d", re.IGNORECASE)


def verdict(text: str, low: float, high: float) -> float | str:
    """Return the reply's only verdict, or the overall one among several; else `unreadable`.

    One past an end of the scale is that end. A range, or a verdict out of another top, is not converted.
    """
    found = _in_json(text) or _in_prose(text.strip())
    values = {_on_scale(each, low, high) for each in found}
    return values.pop() if len(values) == 1 else UNREADABLE


def schema(low: float, high: float) -> dict[str, Any]:
    """Return the JSON schema of a verdict. The reason comes first, and not every server takes `minimum`."""
    score = {"type": "number", "description": f"From {low:g} (worst) to {high:g} (best)"}
    fields = {"reason": {"type": "string", "description": "Brief"}, "score": score}
    return {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}


def points(low: float, high: float) -> list[float]:
    """Return the verdicts that a local judge chooses among: whole numbers, or 10 to 100 steps of a power of ten."""
    step = 1 if 2 <= high - low <= 100 else 10 ** math.floor(math.log10(high - low) - 1)
    inner = (round(n * step, 9) for n in range(math.ceil(low / step), math.floor(high / step) + 1))
    return sorted({float(each) for each in (low, *inner, high)})


def _in_json(text: str) -> list[re.Match[str]]:
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        score = json.loads(text.strip().removeprefix("```json").strip("`"))["score"]
        return [match] if (match := ALONE.fullmatch(str(score))) else []
    return []


def _in_prose(text: str) -> list[re.Match[str]]:
    """Return the statements that count as the verdict. One in quotation marks is not the judge's own."""
    stated, overall, plain = [], [], []
    for match in LABELLED.finditer(text):
        before = text[text.rfind("\n", 0, match.start()) + 1 : match.start()]
        is_quoted = before.endswith(QUOTES) and not match["closed"]
        counts_things = match["bare"] and re.match(r" +\w", text[match.end() : match.end() + 4])
        if not is_quoted and not counts_things:
            stated.append(match)
            overall += [match] if match["overall"] or match["bare"] else []
            plain += [] if before.strip(MARKUP) else [match]
    alone = ALONE.fullmatch(text, text.rfind("\n") + 1)
    if alone and (not stated or stated[-1].end() < alone.start()):
        stated, plain = [*stated, alone], [*plain, alone]
    if overall or not stated:
        return overall
    if SUMS_UP.search(text, stated[-1].end()):
        return []
    # A closing `Score:` is the line that was asked for. Those of single aspects before it are no rivals.
    return plain if stated[-1] in plain else stated


def _on_scale(match: re.Match[str], low: float, high: float) -> float | str:
    if match["vague"] or (match["top"] and float(match["top"]) != high):
        return UNREADABLE
    return float(min(max(float(match["number"]), low), high))
