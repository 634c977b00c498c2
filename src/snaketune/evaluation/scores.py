"""Scores each prediction, and writes predictions.jsonl, from which every figure is then taken."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from snaketune import compat, tasks
from snaketune.config.evals import Eval
from snaketune.config.references import user_function
from snaketune.data import leaks, splits
from snaketune.data.rows import before_last_reply
from snaketune.evaluation.cases import Case
from snaketune.evaluation.setup import Evaluation
from snaketune.tasks.metric import Unscorable, finite
from snaketune.tasks.scorer import TIMED_OUT, Score, Scorer

SHOWN = {"reply": ("reply", "stopped"), "label": ("label",), "loss": ("tokens",), "margin": ("margin",)}


def needs_of(metric: str) -> str:
    """A reward model, an environment and a user's function all judge a reply."""
    return tasks.metrics()[metric].needs if metric in tasks.metrics() else "reply"


@compat.or_by_name
def column(given: Evaluation, metric: str, cases: list[Case]) -> list[Score]:
    """A row that the metric cannot score gets the cause."""
    spec, needs = given.spec, needs_of(metric)
    causes = [case.left_out or _lack(case, needs) for case in cases]
    made = [case.prediction for case, cause in zip(cases, causes, strict=True) if not cause]
    if metric in given.judges:
        from snaketune.models.reward_model import RewardModel

        scores = RewardModel(given.judges[metric]).score([each.row for each in made], [each.said for each in made])
    elif needs == "reply":
        with Scorer(metric, spec.options, spec.timeout, _own_options(spec, metric)) as scorer:
            scores = scorer.score(made)
    else:
        scores = []
        for prediction in made:
            try:
                scores.append(float(tasks.metrics()[metric].score(prediction)))
            except Unscorable as cause:
                scores.append(str(cause))
    remaining = (score if isinstance(score, str) else finite(score) for score in scores)
    return [cause or next(remaining) for cause in causes]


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
    return "" if case.prompt else "no_prompt"


@compat.or_by_name
def entries(given: Evaluation, cases: list[Case]) -> list[dict[str, Any]]:
    spec = given.spec
    columns = {metric: column(given, metric, cases) for metric in spec.metrics}
    group_by = given.dataset and tasks.group_column(given.dataset)
    needs = {*map(needs_of, spec.metrics), *("margin" for case in cases if case.sides)}
    fields = [field for need in sorted(needs) for field in SHOWN[need]]
    found = []
    for index, case in enumerate(cases):
        made, scores = case.prediction, {metric: scored[index] for metric, scored in columns.items()}
        # A reply that hangs its checker is not right, and leaving it out would flatter the model.
        late = [metric for metric, score in scores.items() if score == TIMED_OUT and is_share(metric)]
        entry = {
            "place": made.place,
            "group": splits.group_of(made.row, group_by) if group_by else index,
            "prompt": before_last_reply(made.row),
            "prompt_digest": leaks.prompt_digest(made.row),
            "reference": made.reference,
            **({"prompt_tokens": len(case.prompt), "reply_tokens": len(made.ids)} if case.prompt else {}),
            **{field: getattr(made, field) for field in fields},
            **{field: part for field in ("reasoning", "tool_calls") if (part := getattr(made, field))},
            **({"text": made.text} if made.text not in ("", made.reply) else {}),
            "scores": scores | dict.fromkeys(late, 0.0),
        }
        found.append(entry | ({TIMED_OUT: late} if late else {}))
    return found


def is_share(metric: str) -> bool:
    return metric in tasks.metrics() and tasks.metrics()[metric].is_share


def write(entries: Iterable[dict[str, Any]], out: Path) -> None:
    with (out / "predictions.jsonl").open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(entry, ensure_ascii=False) + "\n" for entry in entries)
