"""`classical`: what TF-IDF with logistic regression scores on an eval's rows, trained on the model's training rows."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from snaketune.data import splits
from snaketune.data.images.content import as_text
from snaketune.data.records import Row
from snaketune.data.rows import before_last_reply, placed_rows
from snaketune.data.splits import drawn_validation
from snaketune.errors import Unscorable
from snaketune.evaluation import endpoints, row_selection
from snaketune.evaluation.inputs import Evaluation
from snaketune.rollouts.trajectory import Likelihoods, Trajectory, without_reasoning
from snaketune.scoring.metric import Score, built_in_metrics, needs_of, score_or_cause
from snaketune.system import hashes, locks
from snaketune.system.files import STATE, read_json, write_json
from snaketune.tasks.labels import labels_in, several
from snaketune.terminal import count, say

FOLDER = STATE / "classical"
"""Holds its answers by a hash of all that it reads, so that the models which trained on the same rows share them."""
VERSION = 1
MOST_ROWS, MOST_CHARACTERS, MOST_WORK = 50_000, 5_000_000, 150_000_000
"""Of training. The work is characters times labels, which its time follows: Banking77 has 46 million."""
LONGEST = 2000
"""Characters of one prompt. A longer one gives its beginning and its end."""
MOST_LABELS, FEW_LABELS = 1000, 200
"""Where training rows have more than a few distinct replies, some are free text, and a label must recur."""
BATCH = 2000


@dataclass(frozen=True)
class Classical:
    """Its scores, and what it learnt from."""

    scores: list[dict[str, Score]]
    """For each of the eval's lines, by those of its metrics that read a label."""
    facts: dict[str, int]
    """The `rows` that it trained on, `of` how many, and the number of prompts that were `shortened`."""


def score(given: Evaluation) -> Classical | None:
    """Train it, or take its stored answers, and score them. None if there is no label to score or to learn from."""
    if not given.spec.data or "label" not in map(needs_of, given.spec.metrics):
        return None
    examples, available = _examples(given)
    if not examples:
        say("there is no `classical` score, since no training row has a label")
        return None
    asked = row_selection.for_eval(given.name, given.spec, given.rows, given.seed)
    texts = [_text(turn.row) for turn in asked]
    answers = _answers(examples, texts)
    shortened = sum(len(text) > LONGEST for text in (*texts, *(text for text, _ in examples)))
    scores = [_scores(turn, Likelihoods(label=a, probability=p)) for turn, (a, p) in zip(asked, answers, strict=True)]
    return Classical(scores, {"rows": len(examples), "of": available, "shortened": shortened})


def _scores(turn: row_selection.EvalTurn, answer: Likelihoods) -> dict[str, Score]:
    made = Trajectory(turn.row, endpoints.reference(turn), turn.place, likelihoods=answer)
    metrics = (metric for metric in turn.metrics if needs_of(metric) == "label")
    found = {metric: score_or_cause(built_in_metrics()[metric].score, made) for metric in metrics}
    return {metric: str(each) if isinstance(each, Unscorable) else each for metric, each in found.items()}


def _text(row: Row) -> str:
    """Return the prompt without its system message, which is mostly the same in all rows and would thin out the rest.

    One that is too long is left one character over `LONGEST`.
    """
    prompt = before_last_reply(row)
    text = "\n".join(as_text(each, "") for each in [m for m in prompt if m["role"] != "system"] or prompt)
    return text if len(text) <= LONGEST else f"{text[: LONGEST // 2]} {text[-LONGEST // 2 :]}"


def _labelled(given: Evaluation) -> Iterator[tuple[str, Row]]:
    """Yield the rows that the model and its ancestors trained on; for any other model, the eval's training rows."""
    unseen: dict[Path, set[int]] = {} if given.model.spec.data else {given.rows: set()}
    for model in (each for each in given.model.ancestors if given.model.spec.data):
        held_out = drawn_validation.held_out_by(model.folder)
        unseen |= {folder: unseen.get(folder, held_out) & held_out for folder in model.datasets.values()}
    for folder, held_out in sorted(unseen.items()):
        rows = (each for each in placed_rows(folder, "train") if splits.prompt_digest(each[1]) not in held_out)
        for turn in row_selection.scored_turns(rows, given.spec):
            if "label" in map(needs_of, turn.metrics) and (label := without_reasoning(endpoints.reference(turn) or "")):
                yield label, turn.row


def _examples(given: Evaluation) -> tuple[list[tuple[str, str]], int]:
    """Return a seeded sample of texts with their labels that keeps within the limits, and how many there are in all."""
    drawn, available = list[tuple[int, str, str]](), 0
    for label, row in _labelled(given):
        available += 1
        text = _text(row)
        drawn.append((splits.digest([text, label]), text, label))
        if len(drawn) == 2 * MOST_ROWS:
            drawn = sorted(drawn)[:MOST_ROWS]
    drawn = sorted(drawn)[:MOST_ROWS]
    times = Counter(each for _, _, label in drawn for each in labels_in(label))
    known = {label for label, n in times.most_common(MOST_LABELS) if n > 1 or len(times) <= FEW_LABELS}
    left, examples = min(MOST_CHARACTERS, MOST_WORK // max(1, len(known))), []
    for _, text, label in drawn:
        if known.issuperset(labels_in(label)) and (left := left - len(text)) >= 0:
            examples.append((text, label))
    return examples, available


def _answers(examples: list[tuple[str, str]], texts: list[str]) -> list[tuple[str, float]]:
    """Return each text's label with its probability. Of several stages that want the same at once, one works."""
    file = FOLDER / f"{hashes.of_value([VERSION, version('scikit-learn'), examples, texts])}.json"
    FOLDER.mkdir(parents=True, exist_ok=True)
    held = locks.attempt(file.with_suffix(".lock"), seconds=-1)
    assert held
    with held:
        if not file.exists():
            say(f"training the classical baseline on {count(len(examples), 'row')}")
            write_json(file, list(_predict(examples, texts)))
        return read_json(file)


def _predict(examples: list[tuple[str, str]], texts: list[str]) -> Iterator[tuple[str, float]]:
    from snaketune.evaluation.tfidf import TfidfClassifier

    learnt, labels = zip(*examples, strict=True)
    are_sets = all(several(label) is not None for label in labels)
    model = TfidfClassifier(learnt, list(map(labels_in, labels)) if are_sets else labels)
    for first in range(0, len(texts), BATCH):
        for chances in model.probabilities(texts[first : first + BATCH]):
            if are_sets:
                chosen = [label for label, chance in zip(model.labels, chances, strict=True) if chance > 0.5]
                yield json.dumps(chosen), float((0.5 + abs(chances - 0.5)).prod())
            else:
                yield model.labels[chances.argmax()], float(chances.max())
