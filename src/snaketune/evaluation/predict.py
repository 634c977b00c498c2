"""Fills in what a model makes of each case: its loss, its margin, its reply, and the label that it finds likeliest."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import numpy as np

from snaketune.data.rows import has_turns
from snaketune.evaluation.encoded_rows import Case
from snaketune.inference import likelihoods
from snaketune.inference.client import UNASKED, ModelClient
from snaketune.inference.request import Request
from snaketune.inference.token_model import TokenModel
from snaketune.rollouts.player import Player
from snaketune.scoring.reward_model import after_last
from snaketune.terminal import Progress
from snaketune.tokens.store import Tokens

if TYPE_CHECKING:
    from snaketune.inference.local import LocalClient

SHORTEST_LIMIT, LONGEST_LIMIT = 64, 1024
LIMIT_WITHOUT_REFERENCES = 256


def measure(client: "LocalClient", cases: list[Case], choices: Callable[[], dict[str, list[int]]]) -> None:
    """Fill in all that the cases' metrics need of log-probabilities. Under an `output`, a label is a reply."""
    model, usable = client.model, [case for case in cases if not case.left_out]
    if answered := [case for case in usable if case.sequences and case.needs("loss")]:
        losses(model, answered)
    if paired := [case for case in usable if case.sides]:
        margins(model, paired)
    if asked := [case for case in usable if case.prompt and case.needs("label") and not client.decision]:
        labels(model, asked, choices())


def to_answer(cases: list[Case], labels_too: bool = False) -> list[Case]:
    """Select the cases whose metrics need a generated reply."""
    usable = (case for case in cases if not case.left_out and case.prompt)
    return [case for case in usable if case.needs("reply") or (labels_too and case.needs("label"))]


def compare_with_start(cases: list[Case], earlier: Iterable[float | None] | None, judges: bool) -> None:
    """Fill in what each margin is measured from: a language model's start, or for a reward model zero."""
    for case, before in zip(cases, earlier or [None] * len(cases), strict=True):
        made = case.trajectory.likelihoods
        if judges and case.sides:
            made.margin = made.margin or 0.0
            made.loss, made.tokens = float(np.logaddexp(0, -made.margin)), 1
        elif case.sides:
            made.margin_before = made.margin if before is None else before


def losses(model: TokenModel, cases: list[Case]) -> None:
    sequences = [sequence for case in cases for sequence in case.sequences]
    sums = iter(model.log_probs(sequences, Progress("loss", len(sequences)).advance))
    for case in cases:
        found = case.trajectory.likelihoods
        found.tokens = sum(int(np.count_nonzero(sequence.trained)) for sequence in case.sequences)
        found.loss = -float(sum(next(sums) for _ in case.sequences)) / found.tokens


def margins(model: TokenModel, cases: list[Case]) -> None:
    sequences = [sequence for case in cases for sequence, _ in case.sides]
    if model.is_reward_model:
        sequences = [after_last(sequence.ids) for sequence in sequences]
    sums = iter(model.log_probs(sequences, Progress("pairs", len(sequences)).advance))
    for case in cases:
        case.trajectory.likelihoods.margin = float(sum(sign * next(sums) for _, sign in case.sides))


def limit_of(case: Case, given: int | None) -> int:
    """Return the longest reply to one row. The default follows that row alone, so no other row can change its score."""
    length = len(case.reference)
    if given or not length:
        return given or LIMIT_WITHOUT_REFERENCES
    if has_turns(case.trajectory.row):  # episodes of one limit are played together, so there are few limits
        return max(LIMIT_WITHOUT_REFERENCES, 1 << (2 * length - 1).bit_length())
    return max(SHORTEST_LIMIT, min(8 * length, LONGEST_LIMIT), 2 * length)


def replies(client: ModelClient, player: Player, cases: list[Case], max_new_tokens: int | None) -> None:
    """Fill in each case's greedy reply, or play its episode if it has turns."""
    episodes, single, requests = dict[int, list[Case]](), list[Case](), list[Request]()
    for case in cases:
        row, limit = case.trajectory.row, limit_of(case, max_new_tokens)
        if has_turns(row):
            episodes.setdefault(limit, []).append(case)
        else:
            single.append(case)
            requests.append(Request(row, limit, prefix_group=case.turn and case.turn.conversation, prompt=case.prompt))
    for limit, alike in episodes.items():
        player.play(client, [case.trajectory for case in alike], limit)
    for case, completion in zip(single, client.generate(requests), strict=True):
        case.trajectory.set_reply(completion)
        if completion.log_prob is not None:
            found = case.trajectory.likelihoods
            found.label, found.probability = completion.content, completion.probability
    for case in cases:
        case.left_out = fault if (fault := case.trajectory.completion.fault) in UNASKED else ""


def probabilities(model: TokenModel, cases: list[Case]) -> None:
    """Fill in the probability of each whole reply, its stop token included."""
    lacking = (case for case in to_answer(cases) if case.trajectory.completion.probability is None)
    if replied := [case for case in lacking if not case.trajectory.is_episode]:
        sequences = [Tokens.joined(case.prompt, case.trajectory.completion.ids) for case in replied]
        sums = model.log_probs(sequences, Progress("probabilities", len(sequences)).advance)
        for case, total in zip(replied, sums, strict=True):
            case.trajectory.likelihoods.probability = float(np.exp(total))


def labels(model: TokenModel, cases: list[Case], choices: dict[str, list[int]]) -> None:
    """Fill in each case's likeliest label. Whole labels are scored, stop token included, and nothing is generated."""
    scores = likelihoods.label_log_probs(model, [case.prompt for case in cases], list(choices.values()))
    for case, line in zip(cases, scores, strict=True):
        found = case.trajectory.likelihoods
        found.label, found.probability = list(choices)[line.argmax()], float(np.exp(line.max()))
