"""Scores each prediction, and writes predictions.jsonl, from which every figure is then taken."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from snaketune import tasks
from snaketune.config.evals import Eval
from snaketune.config.rewards import is_environments
from snaketune.data import splits
from snaketune.data.records import Row
from snaketune.data.rows import before_last_reply
from snaketune.data.splits import leaks
from snaketune.errors import UserError
from snaketune.evaluation import forecast, shared_prompts, trivial
from snaketune.evaluation.cases import Case
from snaketune.evaluation.setup import Evaluation
from snaketune.evaluation.turns import needs_of as needs_of
from snaketune.inference.client import EMPTY, REFUSED
from snaketune.rollouts import accounts
from snaketune.scoring import judging, unscored
from snaketune.scoring.metric import FAILED, NOT_APPLICABLE, Prediction, Unscorable, finite
from snaketune.scoring.scorer import Score, Scorer
from snaketune.system.user_code import user_function
from snaketune.terminal import say

SHOWN = {"reply": ("reply", "stopped"), "label": ("label",), "loss": ("tokens",), "margin": ("margin",)}

Scoring = Callable[[list[Prediction]], list[Score]]


@contextmanager
def scoring(given: Evaluation, metric: str) -> Iterator[Scoring]:
    spec = given.spec
    if metric in given.judges:
        judge = judging.grader(given.judges[metric])
        yield lambda made: judge.score([each.context for each in made], [each.said for each in made])
    elif needs_of(metric) == "reply":
        own = set() if given.alone else _own_options(spec, metric)  # a choice may leave out the metric that takes one
        with Scorer(metric, spec.options, spec.timeout, own) as scorer:
            yield scorer.score
    else:
        yield lambda made: [_plain(metric, each) for each in made]


def _plain(metric: str, prediction: Prediction) -> Score:
    try:
        return float(tasks.metrics()[metric].score(prediction))
    except Unscorable as cause:
        return str(cause)


def column(given: Evaluation, metric: str, cases: list[Case]) -> list[Score]:
    """A row that the metric cannot score gets the cause."""
    with scoring(given, metric) as score:
        return _column(score, metric, cases)


def _column(score: Scoring, metric: str, cases: list[Case]) -> list[Score]:
    needs = needs_of(metric)
    causes = [(case.left_out or _lack(case, needs)) if case.is_for(metric) else NOT_APPLICABLE for case in cases]
    scores = score([case.prediction for case, cause in zip(cases, causes, strict=True) if not cause])
    remaining = (score if isinstance(score, str) else finite(score) for score in scores)
    return [cause or next(remaining) for cause in causes]


def _trivial(
    score: Scoring, metric: str, cases: dict[int, Case], encode: trivial.Encode, worst: float | None
) -> dict[int, dict[str, float]]:
    """A user's function may fail on a reply that no model gave. That way of answering then has no score."""
    found: dict[int, dict[str, float]] = {}
    for way, made in trivial.replies(list(cases.values()), needs_of(metric), encode).items():
        played: dict[int, Prediction] = {}
        for (index, case), plain in zip(cases.items(), made, strict=True):
            own = case.trivially.get(way) if case.prediction.played else plain
            played |= {index: own} if own and not (own.played and own.played.failed) else {}
        try:
            scores = score(list(played.values()))
        except UserError as error:
            if not user_function(metric) and not is_environments(metric):
                raise
            say(f"warning: `trivial` leaves out {way}: {error}")
            continue
        for index, each in zip(played, scores, strict=True):
            each = worst if worst is not None and unscored.is_missing(each) else each
            if not isinstance(each, str) and math.isfinite(each):
                found.setdefault(index, {})[way] = float(each)
    return found


def _own_options(spec: Eval, metric: str) -> set[str]:
    """The options that none of the eval's other metrics could be meant by."""
    others = [other for other in spec.metrics if other != metric]
    taken = {option for other in others if other in tasks.metrics() for option in tasks.metrics()[other].options}
    return set() if any(map(user_function, others)) else spec.options.keys() - taken


def _lack(case: Case, needs: str) -> str:
    if needs == "loss":
        return "" if case.prediction.tokens else "no_reference"
    if needs == "margin":
        return "" if case.sides else "no_pair"
    if (played := case.prediction.played) and played.failed:
        return played.ended
    return "no_prompt" if case.prompt_tokens is None else ""


def entries(
    given: Evaluation, cases: list[Case], encode: trivial.Encode | None = None, earlier: Sequence[Row] = ()
) -> list[dict[str, Any]]:
    """With `encode`, trivial replies are scored too, unless the `earlier` entries of the baseline have those scores."""
    group_by = tasks.group_column(given.dataset) if given.dataset else None
    pairs = any(case.sides for case in cases)
    found = [_entry(case, index, group_by, given.spec.metrics, pairs) for index, case in enumerate(cases)]
    for metric in given.spec.metrics:
        known = {index: e["trivial"][metric] for index, e in enumerate(earlier) if metric in e.get("trivial", ())}
        ends, direction = range_of(given, metric, cases), direction_of(given.spec, metric)
        with scoring(given, metric) as score:
            scores = _column(score, metric, cases)
            if encode and not known and needs_of(metric) in ("reply", "label"):
                about = (index for index, each in enumerate(scores) if each not in unscored.NO_MODEL_COULD)
                scored = {index: cases[index] for index in about if not cases[index].left_out}
                if metric in given.judges and given.judges[metric].rubric:
                    few = sorted(scored, key=lambda index: found[index]["prompt_digest"])[: forecast.JUDGED_ROWS]
                    scored = {index: scored[index] for index in few}
                known = _trivial(score, metric, scored, encode, ends and ends.worst(direction))
        scores = _failures_as_worst(scores, ends, direction)
        for index, (case, entry, each) in enumerate(zip(cases, found, scores, strict=True)):
            if ends and isinstance(each, str) and each in unscored.LIMITS:
                entry.setdefault(each, []).append(metric)
                each = ends.worst(direction)
            if case.is_for(metric):
                entry["scores"][metric] = each
            if index in known:
                entry.setdefault("trivial", {})[metric] = known[index]
    return found


def range_of(given: Evaluation, metric: str, cases: list[Case]) -> unscored.Range | None:
    judge = given.judges[metric].rubric if metric in given.judges else None
    found = {unscored.range_of(metric, judge, case.prediction.row) for case in cases}
    return found.pop() if len(found) == 1 else None


def direction_of(spec: Eval, metric: str) -> int:
    known = tasks.metrics().get(metric)
    return -1 if metric in spec.lower_is_better or (known and known.lower_is_better) else 1


def _failures_as_worst(scores: list[Score], ends: unscored.Range | None, direction: int) -> list[Score]:
    """Gives the worst score to each episode in which the model broke its environment.

    A metric whose ends are not known is taken to reach from 0 to 1, and as far as any of these scores.
    """
    seen = [0.0, 1.0, *(score for score in scores if not isinstance(score, str))]
    worst = (ends or unscored.Range(min(seen), max(seen))).worst(direction)
    return [worst if score in FAILED else score for score in scores]


def _entry(case: Case, index: int, group_by: str | None, metrics: list[str], pairs: bool) -> dict[str, Any]:
    made, turn = case.prediction, case.turn
    needs = {*map(needs_of, filter(case.is_for, metrics)), *["margin"] * pairs}
    return {
        "place": made.place,
        **({"turn": turn.number} if turn and turn.number else {}),
        "group": splits.group_of(made.row, group_by) if group_by else turn.conversation if turn else index,
        "prompt": made.played.messages[: made.played.opening] if made.played else before_last_reply(made.row),
        "prompt_digest": leaks.prompt_digest(made.row),
        "reference": made.reference,
        **({} if case.prompt_tokens is None else {"prompt_tokens": case.prompt_tokens, "reply_tokens": len(made.ids)}),
        **({"fault": case.answer.fault} if case.answer and case.answer.fault in (EMPTY, REFUSED) else {}),
        **{field: getattr(made, field) for need in sorted(needs) for field in SHOWN[need]},
        **({"stopped": made.stopped} if case.answer else {}),  # an endpoint's label is a reply too
        **{field: part for field in ("reasoning", "tool_calls") if (part := getattr(made, field))},
        **({} if made.probability is None else {"probability": made.probability}),
        **({"text": made.text} if made.text not in ("", made.reply) else {}),
        **(accounts.entry(made.played) if made.played else {}),
        **({"fault": made.played.ended} if made.played and made.played.failed else {}),
        "scores": {},
    }


def write(entries: Iterable[dict[str, Any]], out: Path) -> None:
    with (out / "predictions.jsonl").open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(entry, ensure_ascii=False) + "\n" for entry in shared_prompts.shortened(entries))
