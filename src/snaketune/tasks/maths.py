"""The `math_answer` metric: is the reply's final answer the reference's?"""

import re
from fractions import Fraction

from snaketune.data.records import cell
from snaketune.tasks.metric import Metric, Prediction, Unscorable, without_reasoning

DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
NUMBER = re.compile(rf"(?:(?<![\w)])-)?\$?(?:{DIGITS})(?:/\d+)?")
ANNOUNCED = re.compile(r"####|\banswer(?: is\b|:)", re.IGNORECASE)
LONGEST_NUMBER = 200


def final_answer(text: str) -> Fraction | str | None:
    """The last `\\boxed{}`; else the first number after the last `####` or "answer is"; else the last number."""
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", without_reasoning(text))
    text = text.replace("\N{MINUS SIGN}", "-").replace("{,}", ",")
    if "\\boxed{" in text:
        rest, depth = text.rpartition("\\boxed{")[2], 1
        end = next((at for at, mark in enumerate(rest) if not (depth := depth + (mark == "{") - (mark == "}"))), None)
        inside = re.sub(r"\s|\\?[$%]|\\[,!]|\\left|\\right|(?<=\d)\s*\\text\{[^{}]*\}", "", rest[:end])
        return _value(inside) if NUMBER.fullmatch(inside) else inside
    *before, after = ANNOUNCED.split(text)
    if numbers := NUMBER.findall(after):
        return _value(numbers[0 if before else -1])
    return (after.strip().rstrip(".") or None) if before else None


def _value(number: str) -> Fraction | str:
    plain = number.replace(",", "").replace("$", "")
    top, _, bottom = plain.partition("/")
    return plain if len(plain) > LONGEST_NUMBER or not int(bottom or 1) else Fraction(top) / int(bottom or 1)


def math_answer(prediction: Prediction) -> bool:
    """A row with no reply of its own has the right answer in its `answer` column."""
    given = prediction.reference or cell(prediction.row, "answer")
    if given is None or (expected := final_answer(str(given))) is None:
        raise Unscorable("no_reference")
    return final_answer(prediction.reply) == expected


METRICS = {"math_answer": Metric(math_answer)}
