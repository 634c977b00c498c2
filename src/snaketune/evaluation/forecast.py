"""Counts the calls that an eval will make to endpoints, for `snaketune check`. It makes none."""

from collections.abc import Iterator

from snaketune.build.graph import Calls
from snaketune.data.rows import VALIDATION, has_turns, held_out_splits, placed_rows
from snaketune.data.splits import drawn_validation, prompt_digest
from snaketune.evaluation import blind, endpoints, judge_agreement, row_selection
from snaketune.evaluation.inputs import Evaluation
from snaketune.inference import client_for
from snaketune.models.resolved import ResolvedModel

JUDGED_ROWS, WAYS = 32, 4
"""A judge is paid by the reply, so it sees the trivial ones, of which there are four at most, for this many rows."""


def calls(given: Evaluation, rows_are_known: bool) -> Iterator[Calls]:
    """Yield the calls to the model and to each judge that is an endpoint. Without the rows they have no bound."""
    remote = {name: judge for name, judge in given.judges.items() if judge.spec.endpoint}
    if not rows_are_known:
        yield from (Calls(each.name, possible=None) for each in (given.model, *remote.values()) if each.spec.endpoint)
        return
    choosing = {name: judge for name, judge in remote.items() if given.choosing and name in given.choosing.metrics}
    if given.choosing and choosing and VALIDATION not in held_out_splits(given.rows):
        yield from _on_drawn_rows(given, given.choosing.draw, choosing)
    for side in held_out_splits(given.rows) if given.chooses else [given.spec.split]:
        spec = given.spec.model_copy(update={"split": side})
        asked = row_selection.for_eval(given.name, spec, given.rows, given.seed)
        shuffled = blind.shuffled(given, asked).values() if side == given.spec.split else ()
        asked += [turn._replace(is_last=False) for turn in shuffled]
        if given.model.spec.endpoint:
            requests = list(endpoints.requests(spec, asked).values())
            later = (spec.max_turns - 1) * sum(has_turns(request.row) for request in requests)
            yield Calls(given.model.name, client_for(given.model).uncached(requests), later)
        for name, judge in remote.items():
            assert judge.rubric
            replies = sum(name in turn.metrics for turn in asked)
            labelled = sum(
                len(judge_agreement.labelled_replies(judge.rubric, turn.row)) for turn in asked if turn.is_last
            )
            yield Calls(
                judge.name, possible=replies + (0 if given.baseline else labelled + WAYS * min(replies, JUDGED_ROWS))
            )


def _on_drawn_rows(given: Evaluation, draw: drawn_validation.Draw, judges: dict[str, ResolvedModel]) -> Iterator[Calls]:
    inputs = draw.inputs() if draw.is_needed else None
    rows = placed_rows(draw.folder, VALIDATION if inputs is None else "train")
    asked = list(
        row_selection.scored_turns(
            (each for each in rows if inputs is None or prompt_digest(each[1]) in inputs), given.spec
        )
    )
    for name, judge in judges.items():
        yield Calls(judge.name, possible=sum(name in turn.metrics for turn in asked))
