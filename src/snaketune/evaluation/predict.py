"""Fills in what a model makes of each case: its loss, its margin, its reply, and the label that it finds likeliest."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np

from snaketune.compute import no_grad
from snaketune.data.rows import has_turns
from snaketune.evaluation.cases import Case
from snaketune.inference import engine
from snaketune.models import loading
from snaketune.scoring.reward_model import after_last
from snaketune.terminal import Progress
from snaketune.tokens.encoding import Encoder
from snaketune.tokens.replies import Reader
from snaketune.tokens.store import Tokens

SHORTEST_LIMIT, LONGEST_LIMIT = 64, 1024
LIMIT_WITHOUT_REFERENCES = 256


def measure(model: Any, cases: list[Case], share: bool, choices: Callable[[], dict[str, list[int]]]) -> None:
    """All that the cases' metrics need of log-probabilities."""
    usable = [case for case in cases if not case.left_out]
    if answered := [case for case in usable if case.sequences and case.needs("loss")]:
        losses(model, answered, share)
    if paired := [case for case in usable if case.sides]:
        margins(model, paired, share)
    if asked := [case for case in usable if case.prompt and case.needs("label")]:
        labels(model, asked, share, choices())


def to_answer(cases: list[Case]) -> list[Case]:
    return [case for case in cases if not case.left_out and case.prompt and case.needs("reply")]


def compare_with_start(cases: list[Case], earlier: Iterable[float | None] | None, judges: bool) -> None:
    """A language model's preference is how far it has moved from its start. A reward model's is its own score."""
    for case, before in zip(cases, earlier or [None] * len(cases), strict=True):
        made = case.prediction
        if judges and case.sides:
            made.margin = made.margin or 0.0
            made.loss, made.tokens = float(np.logaddexp(0, -made.margin)), 1
        elif case.sides:
            made.margin_before = made.margin if before is None else before


def _summed(model: Any, sequences: list[Tokens], share: bool, advance: Callable[[int], None]) -> np.ndarray:
    """A model that is no torch module scores for itself."""
    if hasattr(model, "summed_log_probs"):
        return model.summed_log_probs(sequences, advance)
    return no_grad.summed_log_probs(model, sequences, share, advance)


def losses(model: Any, cases: list[Case], share: bool) -> None:
    sequences = [sequence for case in cases for sequence in case.sequences]
    sums = iter(_summed(model, sequences, share, Progress("loss", len(sequences)).advance))
    for case in cases:
        case.prediction.tokens = sum(int(np.count_nonzero(sequence.trained)) for sequence in case.sequences)
        case.prediction.loss = -float(sum(next(sums) for _ in case.sequences)) / case.prediction.tokens


def margins(model: Any, cases: list[Case], share: bool) -> None:
    sequences = [sequence for case in cases for sequence, _ in case.sides]
    if not hasattr(model, "summed_log_probs") and loading.is_reward_model(model):
        sequences = [after_last(sequence.ids) for sequence in sequences]
    sums = iter(_summed(model, sequences, share, Progress("pairs", len(sequences)).advance))
    for case in cases:
        case.prediction.margin = float(sum(sign * next(sums) for _, sign in case.sides))


def limit_of(case: Case, given: int | None) -> int:
    """Gives the longest reply to one row. The default follows that row alone, so no other row can change its score."""
    length = len(case.reference)
    if given or not length:
        return given or LIMIT_WITHOUT_REFERENCES
    if has_turns(case.prediction.row):  # episodes of one limit are played together, so there are few limits
        return max(LIMIT_WITHOUT_REFERENCES, 1 << (2 * length - 1).bit_length())
    return max(SHORTEST_LIMIT, min(8 * length, LONGEST_LIMIT), 2 * length)


def by_limit(cases: list[Case], given: int | None) -> dict[int, list[Case]]:
    found: dict[int, list[Case]] = {}
    for case in cases:
        found.setdefault(limit_of(case, given), []).append(case)
    return found


def replies(
    model: Any, cases: list[Case], share: bool, tokenizer: Any, stops: Collection[int], limit: int | None, context: int
) -> None:
    """Of a model in training, whose weights no cache knows."""
    reader = Reader(Encoder(tokenizer, context), stops)
    limits = [max(1, min(limit_of(case, limit), context - len(case.prompt))) for case in cases]
    progress = Progress("replies", sum(map(len, (case.prompt for case in cases))) + sum(limits), as_share=True)
    prompts, families = [case.prompt for case in cases], [case.turn and case.turn.conversation for case in cases]
    made = engine.generate(model, prompts, limits, reader.stops, share, progress.advance, families=families)
    for case, ids in zip(cases, made, strict=True):
        case.prediction.take(ids, reader.read(case.prompt, ids, case.prediction.row))


def probabilities(model: Any, cases: list[Case], share: bool) -> None:
    """Of each whole reply, its stop token included."""
    if replied := [case for case in to_answer(cases) if not case.prediction.played]:
        sequences = [Tokens.joined(case.prompt, case.prediction.ids) for case in replied]
        sums = _summed(model, sequences, share, Progress("probabilities", len(sequences)).advance)
        for case, total in zip(replied, sums, strict=True):
            case.prediction.probability = float(np.exp(total))


def labels(model: Any, cases: list[Case], share: bool, choices: dict[str, list[int]]) -> None:
    """Whole labels are scored, stop token included, and nothing is generated. A prompt is computed once for all."""
    scores = label_scores(model, [case.prompt for case in cases], share, list(choices.values()))
    for case, line in zip(cases, scores, strict=True):
        case.prediction.label, case.prediction.probability = list(choices)[line.argmax()], float(np.exp(line.max()))


def label_scores(model: Any, prompts: list[list[int]], share: bool, labels: list[list[int]]) -> np.ndarray:
    """A line for each prompt, with the log-probability of each label after it."""
    sequences = [Tokens.joined(prompt, ids) for prompt in prompts for ids in labels]
    sums = _summed(model, sequences, share, Progress("labels", len(sequences), as_share=True).advance)
    return sums.reshape(len(prompts), -1)
