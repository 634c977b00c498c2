"""The `math_answer` metric: does math-verify find the reply's final answer equal to the reference's?

math-verify reads LaTeX only between delimiters, and knows neither GSM8K's `####` nor `<answer>` tags. This module
points it at such answers. Its alarms count wall time, so they are off: the scorer's `timeout` ends a hang.
"""

import logging
import re
from functools import cache, lru_cache, partial
from types import ModuleType
from typing import Any

from snaketune.data.images.content import as_text
from snaketune.data.records import cell
from snaketune.data.rows import before_last_reply
from snaketune.errors import Unscorable
from snaketune.rollouts.trajectory import Trajectory, without_reasoning
from snaketune.scoring.metric import Metric

LONGEST_FORMULA = 1000
HASHES = re.compile(r"####(?!#)(?:[ \t]*(-?\$?[\d,./]*\d)[ \t\r]*$|\s*(\S.*)\Z)", re.MULTILINE)
"""GSM8K's mark, before a number alone or on the last line. Anywhere else it is a Markdown heading."""
ANNOUNCED = re.compile(r"\banswer(?: is\b:?|:)[\s*]*+(.{1,1000})\Z", re.IGNORECASE)
DELIMITER = re.compile(r"(?<!\\)(?:\$|\\[(\[])")
NOT_PROSE = re.compile(r"\\(?:text\w*|math\w+|mbox|operatorname|begin|end)\s*\{[^{}]*\}|\\[a-zA-Z]+")
OPERATOR_SPACES = re.compile(r" ?([-+*/^=<>]) ?")
WORD = re.compile(r"(?<!\S)(?:\([^\W\d_]{3,}|[^\W\d_]{2,}(?![^\s,.:;!?']))")
"""Once the spaces round operators are gone, `xy` in `xy + 1` is none."""
AS_LATEX = {
    r"^[a-zA-Z]{2,}(?: [a-zA-Z]{2,}){0,2}$": r"\\text{\g<0>}",
    r"^(-?[\d.]+)[eE]\+?(-?)0*(\d+)$": r"\1\\times 10^{\2\3}",
    r"^(-?\d+) (\d+)/(\d+)$": r"\1\\frac{\2}{\3}",
    r"(?<=\d) (?=\d{3}\b)": "",
    r"(?<!\\)%": r"\\%",
}
"""What LaTeX reads otherwise than people do: `no solution`, `1e-05`, `1 1/2`, `1 000` and `50%`."""
GLUED_NUMBER = re.compile(r"(?<=[^\x00-\x7f])(?=-?\d)|(?<=[a-z]:)(?=-?\d)")
"""In prose math-verify sees a number only after a space, and Chinese has none."""
CALCULATION = re.compile(r"[\w)}][-+*/^\N{MULTIPLICATION SIGN}\N{DIVISION SIGN}]|\\[a-z]")


@cache
def _math_verify() -> ModuleType:
    """Import math-verify and build its parser, which takes seconds."""
    import math_verify
    from latex2sympy2_extended.antlr_parser import PSParser

    if not hasattr(PSParser.AtomContext, "FUNC_GAMMA"):
        # Its parser for antlr 4.9 lacks this, which it calls on the way to every percentage: `50\%` could not be read.
        PSParser.AtomContext.FUNC_GAMMA = lambda _: None
    logging.getLogger("math_verify").setLevel(logging.ERROR)  # it warns that its alarms are off
    math_verify.parse("$x^2$", parsing_timeout=None)
    return math_verify


def _as_formula(text: str) -> str | None:
    """Return the text as LaTeX if it is an answer and nothing else, such as `5\\sqrt{7}`, `(1, 4)` or `even`."""
    if len(text) > LONGEST_FORMULA or DELIMITER.search(text) or ("\n" in text and not text.startswith("\\")):
        return None
    text = " ".join(text.split()).lstrip("* ").rstrip("*.: ")
    for plain, latex in AS_LATEX.items():
        text = re.sub(plain, latex, text)
    code = OPERATOR_SPACES.sub(r"\1", NOT_PROSE.sub("@", text))
    if word := WORD.search(code):
        before, after = code[: word.start()], code[word.start() :]
        is_unit = re.search(r"[@^]", before) and after.replace(" ", "").isalpha()
        return text.removesuffix(after) if is_unit else None
    # In `2 + 2 = 4` the answer is 4, while `y = 2x + 3` is one whole.
    return text if re.search(r"[a-zA-Z<>]", code) else text.rpartition("=")[2].strip() or None


@lru_cache(maxsize=64)
def final_answer(text: str) -> list[Any]:
    """Return math-verify's readings of a text's final answer: a SymPy expression, its text, both or neither."""
    parse = partial(_math_verify().parse, parsing_timeout=None)
    text = without_reasoning(text).replace("\N{MINUS SIGN}", "-")
    if "<answer>" in text:
        text = text.rpartition("<answer>")[2].partition("</answer>")[0].strip()
    if "\\boxed" in text:
        return parse(text)
    if marked := HASHES.findall(text):
        text = "".join(marked[-1])
    formula = next(filter(None, map(_as_formula, [*ANNOUNCED.findall(text), text])), None)
    found = parse(f"$${formula}$$") if formula else []
    if found and (not isinstance(found[0], str) or "\\" in found[0]):
        return found
    return parse(GLUED_NUMBER.sub(" ", text)) or found


def _repeats_the_question(trajectory: Trajectory, gold: list[Any], found: list[Any]) -> bool:
    """Return whether the answer is the question's own expression, not worked out. To math-verify, `12 + 7` is 19."""
    if isinstance(found[0], str) or getattr(found[0], "is_Atom", False) or str(found[0]) == str(gold[0]):
        return False
    asked = before_last_reply(trajectory.row) if trajectory.row.keys() & {"prompt", "messages"} else []
    question = next((as_text(message, "") for message in reversed(asked) if message["role"] == "user"), "")
    written = "".join(str(found[-1]).split())
    if "=" in written or not CALCULATION.search(written):
        return False
    # A question may well mention its own answer in passing, but no whole number is an answer while it is still a sum.
    is_quoted = getattr(gold[0], "is_Integer", False) and written in "".join(question.split())
    return is_quoted or final_answer(question)[-1:] == found[-1:]


def math_answer(trajectory: Trajectory) -> bool:
    """Compare the reply's final answer with that of the row's own reply, or else with its `answer` column."""
    given = trajectory.reference or cell(trajectory.row, "answer")
    if given is None or not (gold := final_answer(str(given))):
        raise Unscorable("no_reference")
    found = final_answer(trajectory.reply)
    is_equal = _math_verify().verify(gold, found, timeout_seconds=None)
    return is_equal and not _repeats_the_question(trajectory, gold, found)


METRICS = {"math_answer": Metric(math_answer, version=2, prepare=_math_verify)}
