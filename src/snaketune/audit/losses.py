"""Finds the rows on which a trained model has the highest loss."""

import heapq
import math
from collections import Counter
from collections.abc import Iterator
from itertools import groupby, islice
from pathlib import Path

from snaketune.audit.rows import AuditRow, Finding, audit_rows
from snaketune.data.checks.bad_rows import by_cause
from snaketune.data.rows import held_out_splits
from snaketune.evaluation.encoded_rows import answered
from snaketune.inference.local import LocalClient
from snaketune.inference.saved_model import cached_client
from snaketune.models.resolved import ResolvedModel
from snaketune.system.files import read_json
from snaketune.terminal import Progress, say
from snaketune.tokens.store import Tokens

SHARE = 0.05
"""Of each split, by itself: a model's loss on its training rows is lower than on any others."""
AT_ONCE = 512


def find(folder: Path, model: ResolvedModel) -> list[Finding]:
    """List the rows with the highest loss for each trained token, the highest first."""
    summary, sides = read_json(folder / "summary.json"), ["train", *held_out_splits(folder)]
    client = cached_client(
        model, bool(model.spec.data), sorted({x for side in sides for x in summary["features"][side]})
    )
    progress, unscored, highest = Progress("loss", sum(summary[side] for side in sides)), Counter[str](), []
    for split, rows in groupby(audit_rows(folder), key=lambda each: each.split):
        highest += heapq.nlargest(math.ceil(SHARE * summary[split]), _losses(client, rows, progress, unscored))
    if unscored:
        say(f"rows that have no loss: {by_cause(unscored)}")
    return [
        Finding(number, f"a high loss under {model.name}: {loss:.3g} a token", {"loss": loss})
        for loss, number in sorted(highest, reverse=True)
    ]


def _losses(
    client: LocalClient, rows: Iterator[AuditRow], progress: Progress, unscored: Counter[str]
) -> Iterator[tuple[float, int]]:
    while part := list(islice(rows, AT_ONCE)):
        whole = {each.number: row for each in part if (row := answered(each.row))}
        unscored += Counter({"there is no right reply": len(part) - len(whole)})
        tokens = {}
        for number, encoded in zip(whole, client.encoder.encode(whole.values()), strict=True):
            if encoded.fault:
                unscored[encoded.fault.cause] += 1
            else:
                tokens[number] = list(map(Tokens.from_sequence, encoded.sequences))
        sums = iter(client.model.log_probs([each for row in tokens.values() for each in row]) if tokens else ())
        for number, sequences in tokens.items():
            trained = sum(int(each.trained.sum()) for each in sequences)
            yield -float(sum(islice(sums, len(sequences)))) / trained, number
        progress.advance(len(part))
