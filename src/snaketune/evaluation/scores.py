"""Scores an eval's cases, and makes the lines of predictions.jsonl, from which every figure is then taken."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from snaketune import tasks
from snaketune.config.evals import Eval
from snaketune.data import splits
from snaketune.data.records import Row
from snaketune.data.rows import reference_reply
from snaketune.evaluation import blind, forecast, slices, trivial
from snaketune.evaluation.encoded_rows import Case
from snaketune.evaluation.inputs import Evaluation
from snaketune.evaluation.row_selection import EvalTurn
from snaketune.inference.client import EMPTY, REFUSED
from snaketune.rollouts import episode_stats
from snaketune.scoring import unscored
from snaketune.scoring.metric import ScoreSpec, built_in_metrics, needs_of
from snaketune.scoring.scorer import Scorer
from snaketune.system.user_code import user_function


def entries(
    given: Evaluation, cases: list[Case], encode: trivial.Encode | None = None, earlier: Sequence[Row] = ()
) -> list[dict[str, Any]]:
    """Return a line for each case, with its scores.

    With `encode`, trivial replies are scored too, unless the `earlier` entries of the baseline have those scores.
    """
    group_by = tasks.group_column(given.dataset) if given.dataset else None
    pairs = any(case.sides for case in cases)
    found = [_entry(case, index, group_by, given.spec, pairs) for index, case in enumerate(cases)]
    with Scorer([_spec(given, metric) for metric in given.spec.metrics], given.judges) as scorer:
        for metric in given.spec.metrics:
            own = {index: case for index, case in enumerate(cases) if case.is_for(metric)}
            causes = [case.left_out or _lack(case, needs_of(metric)) for case in own.values()]
            column = scorer.column(metric, [case.trajectory for case in own.values()], causes)
            scores = dict(zip(own, column.scores, strict=True))
            for index, stored in zip(own, column.with_faults_at_worst(), strict=True):
                found[index]["scores"][metric] = stored
                if scores[index] in unscored.LIMITS and stored != scores[index]:
                    found[index].setdefault(str(scores[index]), []).append(metric)
            floors = {index: e["trivial"][metric] for index, e in enumerate(earlier) if metric in e.get("trivial", ())}
            if encode and not floors and needs_of(metric) in ("reply", "label"):
                usable = [i for i in own if scores[i] not in unscored.NO_MODEL_COULD and not cases[i].left_out]
                if column.rubric:
                    usable = sorted(usable, key=lambda index: found[index]["prompt_digest"])[: forecast.JUDGED_ROWS]
                floors = trivial.scores(scorer, metric, {index: cases[index] for index in usable}, encode)
            for index in floors.keys() & own.keys():
                found[index].setdefault("trivial", {})[metric] = floors[index]
            scorer.unload(metric)  # the next judge may need this one's place on the GPU
    return found


def range_of(given: Evaluation, metric: str, cases: list[Case]) -> unscored.Range | None:
    """Return the scores that the metric can give these cases, if its ends are known."""
    judge = given.judges[metric].rubric if metric in given.judges else None
    return unscored.range_of(metric, judge, [case.trajectory.row for case in cases if case.is_for(metric)])


def direction_of(spec: Eval, metric: str) -> int:
    """Return 1 where higher is better, and -1 where lower is."""
    known = built_in_metrics().get(metric)
    return -1 if metric in spec.lower_is_better or (known and known.lower_is_better) else 1


def _spec(given: Evaluation, metric: str) -> ScoreSpec:
    """An option is a metric's own if none of the eval's other metrics could be meant by it."""
    spec, known = given.spec, built_in_metrics()
    others = [other for other in spec.metrics if other != metric]
    taken = {option for other in others if other in known for option in known[other].options}
    any_could = given.alone or any(map(user_function, others))  # a choice may leave out the metric that takes one
    own = () if any_could else tuple(option for option in spec.options if option not in taken)
    return ScoreSpec(metric, spec.options, spec.timeout, own, direction_of(spec, metric))


def _lack(case: Case, needs: str) -> str:
    """Return the cause if the case lacks what a metric needs."""
    if needs == "loss":
        return "" if case.trajectory.likelihoods.tokens else "no_reference"
    if needs == "margin":
        return "" if case.sides else "no_pair"
    return "no_prompt" if case.prompt_tokens is None else ""


def _entry(case: Case, index: int, group_by: str | None, spec: Eval, pairs: bool) -> dict[str, Any]:
    made, turn = case.trajectory, case.turn
    reply, measured = made.completion, made.likelihoods
    needs = {*map(needs_of, filter(case.is_for, spec.metrics)), *["margin"] * pairs}
    shown: dict[str, dict[str, Any]] = {
        "label": {"label": measured.label},
        "loss": {"tokens": measured.tokens},
        "margin": {"margin": measured.margin},
        "reply": {"reply": reply.content, "stopped": reply.stopped},
    }
    return {
        "place": made.place,
        **({"turn": turn.number} if turn and turn.number else {}),
        "group": splits.group_of(made.row, group_by) if group_by else turn.conversation if turn else index,
        "prompt": made.prompt,
        "prompt_digest": splits.prompt_digest(made.row),
        "reference": reference_reply(made.row) if case.left_out and made.reference is None else made.reference,
        **slices.own_columns(made.row),
        **({"slices": slices.of_row(made.row, spec.by)} if spec.by else {}),
        **({} if case.prompt_tokens is None else {"prompt_tokens": case.prompt_tokens, "reply_tokens": len(reply.ids)}),
        **({"fault": reply.fault} if reply.fault in (EMPTY, REFUSED) else {}),
        **{field: value for need in sorted(needs) for field, value in shown[need].items()},
        **({"stopped": reply.stopped} if made.was_asked else {}),  # an endpoint's label is a reply too
        **{field: part for field in ("reasoning", "tool_calls") if (part := getattr(reply, field))},
        **({} if measured.probability is None else {"probability": measured.probability}),
        **({"text": reply.text} if reply.text not in ("", reply.content) else {}),
        **episode_stats.entry(made),
        **({"fault": made.ended} if made.failed else {}),
        "scores": {},
    }


def add_blind(given: Evaluation, asked: list[EvalTurn], cases: dict[int, Case], lines: list[Row]) -> None:
    """Add the blind scores to the entries. Each reply is judged by its true row, and a row without images as it was."""
    if not cases:
        return
    for number, case in cases.items():
        case.trajectory.row = asked[number].row
    metrics = blind.metrics_of(given)
    unsighted = replace(given, spec=given.spec.model_copy(update={"metrics": metrics}), alone=True)
    found = dict(zip(cases, entries(unsighted, list(cases.values())), strict=True))
    for number, line in enumerate(lines):
        line[blind.FIELD] = {name: each for name, each in found.get(number, line)["scores"].items() if name in metrics}
