"""What a metric gives to replies that need no model. A score means little unless it is clearly better."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from snaketune.config.playing import Playing
from snaketune.config.rewards import is_environments
from snaketune.data.images.content import as_text
from snaketune.data.messages import Completion
from snaketune.data.records import Row
from snaketune.data.rows import before_last_reply, reference_message
from snaketune.errors import UserError
from snaketune.evaluation.compare import Comparison
from snaketune.evaluation.encoded_rows import Case
from snaketune.evaluation.table import Cell, Column, RowId, by_id
from snaketune.inference.client import ChatSession
from snaketune.inference.request import Request
from snaketune.rollouts.player import Player
from snaketune.rollouts.trajectory import Likelihoods, Trajectory
from snaketune.scoring.metric import Score, needs_of
from snaketune.scoring.scorer import Scorer
from snaketune.system.user_code import user_function
from snaketune.tasks.tool_calls import expected_calls
from snaketune.terminal import say

EMPTY, COMMONEST, COMMONEST_CALL, COPY = (
    "an empty reply",
    "the commonest reply",
    "the commonest call",
    "a copy of the prompt",
)
MAX_COPIED = 20_000
"""Characters of an episode's message that a trivial reply copies. A tool may return far more than a model writes."""

Encode = Callable[[str], list[int]]
"""A reply's tokens, with its stop token."""


def play(at: str, spec: Playing, cases: list[Case], encode: Encode) -> None:
    """Play the cases' episodes without a model: with one reply at every turn, or a copy of each last message."""
    cases = [case for case in cases if case.trajectory.is_episode and not case.left_out]
    with Player(at, spec.model_copy(update={"max_failed_episodes": 1}), quiet=True) as player:
        for way, made in _replies(cases, encode).items() if cases else ():
            fixed = None if way == COPY else made[0].completion
            player.with_session(ChatSession(partial(_next_replies, fixed, encode)), made, 1)
            for case, trajectory in zip(cases, made, strict=True):
                case.trivially[way] = trajectory


def scores(scorer: Scorer, metric: str, cases: dict[int, Case], encode: Encode) -> dict[int, dict[str, Score]]:
    """Return each case's score under each way of answering.

    A user's function may fail on a reply that no model gave. That way of answering then has no score.
    """
    found: dict[int, dict[str, Score]] = {}
    is_label = needs_of(metric) == "label"
    for way, made in (_labels([*cases.values()]) if is_label else _replies([*cases.values()], encode)).items():
        usable: dict[int, Trajectory] = {}
        for (index, case), single in zip(cases.items(), made, strict=True):
            own = case.trivially.get(way) if case.trajectory.is_episode and not is_label else single
            usable |= {index: own} if own and not own.failed else {}
        try:
            column = scorer.column(metric, list(usable.values()))
        except UserError as error:
            if not user_function(metric) and not is_environments(metric):
                raise
            say(f"warning: `trivial` leaves out {way}: {error}")
            continue
        for index, score in zip(usable, column.with_missing_at_worst(), strict=True):
            if not isinstance(score, str):
                found.setdefault(index, {})[way] = score
    return found


def _labels(cases: list[Case]) -> dict[str, list[Trajectory]]:
    if not (known := [case for case in cases if case.trajectory.reference is not None]):
        return {}
    label = _commonest(known).trajectory.reference
    share = sum(case.trajectory.reference == label for case in known) / len(known)
    likelihoods = Likelihoods(label=label, probability=share)
    return {COMMONEST: [replace(case.trajectory.with_reply(Completion()), likelihoods=likelihoods) for case in cases]}


def _replies(cases: list[Case], encode: Encode) -> dict[str, list[Trajectory]]:
    """Return, for each way of answering without a model, its one reply to each case."""
    known = [case for case in cases if case.trajectory.reference is not None]
    fixed = {EMPTY: _saying("", encode)} | ({COMMONEST: _own_reply(_commonest(known))} if known else {})
    calling = [(case, tuple(name for name, _ in expected_calls(case.trajectory.row))) for case in known]
    for names, _ in Counter(names for _, names in calling if names).most_common(1):
        fixed[COMMONEST_CALL] = _own_reply(_commonest([case for case, own in calling if own == names]))
    made = {way: [case.trajectory.with_reply(reply) for case in cases] for way, reply in fixed.items()}
    asked = ([as_text(message, "") for message in before_last_reply(case.trajectory.row)] or [""] for case in cases)
    copies = (_saying(texts[-1], encode) for texts in asked)
    return made | {COPY: [case.trajectory.with_reply(copy) for case, copy in zip(cases, copies, strict=True)]}


def _commonest(cases: list[Case]) -> Case:
    times = Counter(case.trajectory.reference for case in cases)
    return max(cases, key=lambda case: times[case.trajectory.reference])


def _saying(text: str, encode: Encode) -> Completion:
    return Completion(text, text=text, stopped=True, ids=encode(text))


def _own_reply(case: Case) -> Completion:
    message, text = reference_message(case.trajectory.row) or {}, case.trajectory.reference or ""
    return Completion(message["content"], "", message.get("tool_calls", []), text, stopped=True, ids=case.reference)


def _next_replies(fixed: Completion | None, encode: Encode, requests: list[Request]) -> list[Completion]:
    return [fixed or _saying(as_text(request.row["prompt"][-1], "")[:MAX_COPIED], encode) for request in requests]


def best(entries: list[Row], metric: str, lower_is_better: bool) -> dict[str, Any] | None:
    """Return the way that scores best, its `value`, the model's paired `lead` over it, and `all` ways' values."""
    rows = by_id(entry for entry in entries if metric in entry.get("trivial", ()))
    cells: dict[str, dict[RowId, Cell]] = {}
    for row, entry in rows.items():
        for way, score in entry["trivial"][metric].items():
            cells.setdefault(way, {})[row] = Cell(score)
    columns = {way: Column.from_cells(own, metric) for way, own in cells.items()}
    values = {way: column.reported for way, column in columns.items() if column.reported is not None}
    if not values:
        return None
    way = (min if lower_is_better else max)(values, key=values.__getitem__)
    lead = Comparison(Column.from_rows({row: rows[row] for row in cells[way]}, metric), columns[way]).change()
    return {"reply": way, "value": values[way], "lead": lead, "all": values}
