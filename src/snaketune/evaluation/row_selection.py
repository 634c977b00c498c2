"""Selects the held-out rows and turns that are scored, and the metrics of each. It needs no tokenizer."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from snaketune.config.evals import Eval
from snaketune.data import splits
from snaketune.data.messages import is_trained
from snaketune.data.records import Row
from snaketune.data.rows import has_turns, held_out_splits, placed_rows, require_test_rows
from snaketune.errors import UserError
from snaketune.evaluation import slices
from snaketune.evaluation.inputs import Evaluation
from snaketune.models.resolved import ResolvedModel
from snaketune.scoring.metric import built_in_metrics, needs_of


class EvalTurn(NamedTuple):
    """A row, or one reply of a conversation, with the metrics that score it."""

    place: str
    row: Row
    """It ends with the reply that is scored, after the true history."""
    conversation: int
    number: int
    """Among the conversation's replies, from 1. It is 0 where there is only one to score."""
    metrics: list[str]
    is_last: bool = True
    """A row's labels are about this one."""


def picks_its_turns(metric: str) -> bool:
    """Whether the metric is about certain turns, such as those with tool calls, and not about the last."""
    return metric in built_in_metrics() and built_in_metrics()[metric].about is not None


def sampled_rows(folder: Path, limit: int | None, seed: int, side: str = "test") -> list[tuple[str, Row]]:
    """Return a side's rows with their places, or a seeded sample of `limit` of them."""
    rows = placed_rows(folder, side)
    return list(rows) if limit is None else splits.sample(rows, limit, seed)


def scored_turns(rows: Iterable[tuple[str, Row]], spec: Eval) -> Iterator[EvalTurn]:
    """Yield each turn of these rows that a metric scores. The loss is taken once, over the whole row."""
    wanted = (each for each in spec.metrics if needs_of(each) in ("reply", "label") and spec.turns != "last")
    everywhere = [metric for metric in wanted if spec.turns == "all" or picks_its_turns(metric)]
    for conversation, (place, row) in enumerate(rows):
        shown = [*((each, everywhere) for each in (_earlier(row) if everywhere else ())), (row, spec.metrics)]
        if has_turns(row):  # it is played whole, but a metric of calls looks at each of its own replies
            calls, told = list(filter(picks_its_turns, spec.metrics)), row | {"environment": None}
            own = [*(() if spec.turns == "last" else _earlier(told)), told] if calls else []
            shown = [*((each, calls) for each in own), (row, [m for m in spec.metrics if m not in calls])]
        for number, (part, metrics) in enumerate(shown, len(shown) > 1):
            if about := [metric for metric in metrics if _is_about(metric, part)]:
                yield EvalTurn(place, part, conversation, number, about, part is row)


def _require(at: str, spec: Eval, turns: Iterable[EvalTurn]) -> None:
    """Refuse a metric that has no turn to judge, since that must not pass for a score."""
    met = {metric for turn in turns for metric in turn.metrics}
    if idle := next((metric for metric in spec.metrics if metric not in met), None):
        which = "has no call" if built_in_metrics()[idle].lower_is_better else "has a call"
        last = spec.turns == "last"
        fix = "Set `turns: all`" if last else "Raise `limit`" if spec.limit else "Use other data"
        raise UserError(
            f"{at}: {idle} has no row to judge: it looks at each turn that {which}, and the "
            f"{'last turns' if last else 'rows'} hold none. {fix}, or remove the metric."
        )


def for_eval(name: str, spec: Eval, folder: Path, seed: int) -> list[EvalTurn]:
    """Return the turns that an eval scores, once it is known that each metric has some."""
    require_test_rows(name, folder, spec.split)
    found = list(scored_turns(sampled_rows(folder, spec.limit, seed, spec.split), spec))
    _require(f"evals.{name}", spec, found)
    return found


def for_run(given: Evaluation) -> list[EvalTurn]:
    """Return what `for_eval` does, once it is known that the rows can be sliced as is asked."""
    found = for_eval(given.name, given.spec, given.rows, given.seed)
    slices.check(given.name, [turn.row for turn in found], given.spec.by, given.gated_slices)
    return found


def for_stopping(model: ResolvedModel, side: str) -> tuple[list[tuple[str, Row]], list[EvalTurn]]:
    """Return the held-out rows of a model's datasets, and the turns of them that its early stopping measures."""
    assert model.spec.early_stopping
    spec, folders = model.spec.early_stopping.as_eval("its own"), [model.datasets[name] for name in model.spec.data]
    rows = [row for folder in folders if side in held_out_splits(folder) for row in placed_rows(folder, side)]
    found = list(scored_turns(splits.sample(rows, spec.limit, model.seed) if spec.limit else rows, spec))
    _require(f"models.{model.name}.early_stopping", spec, found)
    return rows, found


def _earlier(row: Row) -> Iterator[Row]:
    messages = row.get("messages", [])
    context = [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages]
    for at in [at for at, message in enumerate(messages) if is_trained(message)][:-1]:
        yield row | {"messages": [*context[:at], messages[at]]}


def _is_about(metric: str, row: Row) -> bool:
    about = built_in_metrics()[metric].about if metric in built_in_metrics() else None
    return about is None or about(row)
