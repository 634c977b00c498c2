"""Finds the labels that a classifier disputes, when it is fitted on the other rows."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from snaketune.audit.rows import Finding, audit_rows
from snaketune.config.output import MAX_LABELS
from snaketune.data.output.spec import OutputSpec
from snaketune.data.splits import prompt_digest
from snaketune.evaluation.tfidf import TfidfClassifier
from snaketune.terminal import Progress

FOLDS = 5
MOST_FITTED = 50_000
"""Rows that one classifier learns from. Every row is judged, however many there are."""
AT_ONCE = 4096
ROWS_A_LABEL = 3
"""Without `output`, replies count as labels if there are this many rows for each distinct one."""


class _Labelled(NamedTuple):
    labels: list[str]
    digest: int
    number: int
    text: str


def has_labels(folder: Path) -> bool:
    """Tell whether a dataset's replies are labels: by its `output`, or else because they are few and recur."""
    if (spec := OutputSpec.read(folder)) and spec.labels:
        return True
    rows, distinct = 0, set[int]()
    for reply in filter(None, (each.reply for each in audit_rows(folder))):
        rows += 1
        distinct.add(hash(reply))
        if len(distinct) > MAX_LABELS:
            return False
    return 2 <= len(distinct) <= rows / ROWS_A_LABEL


def find(folder: Path) -> list[Finding]:
    """List the disputed rows, the least probable first."""
    spec = OutputSpec.read(folder) or OutputSpec()
    rows = sorted(
        _Labelled(json.loads(reply) if spec.several else [reply], prompt_digest(each.row), each.number, each.prompt)
        for each in audit_rows(folder)
        if (reply := each.reply)
    )
    # Dealt out in the order of their labels, so that each fold has its share of each. Equal prompts stay together.
    fold_of = {digest: index % FOLDS for index, digest in enumerate(dict.fromkeys(each.digest for each in rows))}
    found, progress = list[Finding](), Progress("labels", FOLDS)
    for fold in range(FOLDS):
        judged = [each for each in rows if fold_of[each.digest] == fold]
        fitted = sorted((each for each in rows if fold_of[each.digest] != fold), key=lambda each: each.digest)
        if judged and fitted:
            found += _disputed(fitted[:MOST_FITTED], judged, spec)
        progress.advance(1)
    return sorted(found, key=lambda each: (each.details["probability"], each.number))


def _disputed(fitted: list[_Labelled], judged: list[_Labelled], spec: OutputSpec) -> Iterator[Finding]:
    texts, lists = [each.text for each in fitted], [each.labels for each in fitted]
    classifier = TfidfClassifier(texts, lists if spec.several else [label for (label,) in lists])
    may_have_none = not all(lists)
    for part in (judged[start : start + AT_ONCE] for start in range(0, len(judged), AT_ONCE)):
        for each, line in zip(part, classifier.probabilities([each.text for each in part]), strict=True):
            shares = dict(zip(classifier.labels, line.tolist(), strict=True))
            if finding := _dispute(each, shares, spec, may_have_none):
                yield finding


def _dispute(row: _Labelled, shares: dict[str, float], spec: OutputSpec, may_have_none: bool) -> Finding | None:
    """Compare a row's labels with the classifier's probabilities. Of equally likely labels, the row's own is taken."""
    likely = [label for label in spec.labels if shares.get(label, 0) > 0.5] if spec.several else []
    if not likely and not may_have_none:
        likely = [max(shares, key=lambda label: (shares[label], label in row.labels))]
    doubts = [shares.get(label, 0.0) for label in row.labels if label not in likely]
    doubts += [1 - shares[label] for label in likely if label not in row.labels]
    if not doubts:
        return None
    suggested = likely if spec.several else likely[0]
    odds = "" if spec.several else f" ({shares[likely[0]]:.0%}, against {min(doubts):.1%})"
    reason = f"likely a wrong label: the other rows suggest {suggested!r}{odds}"
    return Finding(row.number, reason, {"suggested": suggested, "probability": min(doubts)})
