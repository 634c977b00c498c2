"""The calibration stage: settles a trained model's `output`, and fits its labels' probabilities on validation rows.

It is Platt scaling of the chosen label's log-odds, which changes no decision and no order of two rows.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from snaketune.data import splits
from snaketune.data.records import Row
from snaketune.data.rows import VALIDATION, held_out_splits, placed_rows, reference_reply
from snaketune.data.splits import drawn_validation
from snaketune.evaluation import leaked_rows
from snaketune.inference import decision
from snaketune.inference.request import Request
from snaketune.models.resolved import ResolvedModel
from snaketune.system.files import read_json
from snaketune.terminal import count, say

MOST = 2000
"""Validation rows."""
LONGEST_REPLY = 1024
PRIOR = 0.5
"""The weight of the squared distance from no change, which decides only where rows are few, or all right."""


def calibrate(model: ResolvedModel, origins: list[Path], out: Path) -> None:
    """Write the model's output.json. `origins` are the datasets whose prompts its own have."""
    found = decision.of_datasets(model.output_sources)
    assert found
    if found.output.labels:
        found = replace(_fitted(model, found, origins), abstain_below=model.spec.abstain_below)
    found.write(out)


def _fitted(model: ResolvedModel, raw: decision.Decision, origins: list[Path]) -> decision.Decision:
    from snaketune.inference.saved_model import cached_client

    known = ((place, row) for place, row in _validation_rows(model, origins) if reference_reply(row))
    rows, made = [row for _, row in splits.sample(known, MOST, model.seed)], []
    if rows:
        summaries = (read_json(folder / "summary.json")["features"] for folder in origins)
        features = sorted({each for summary in summaries for split in summary.values() for each in split})
        client = cached_client(replace(model, calibration=None), True, features)
        client.decision = raw
        made = client.generate([Request(row, LONGEST_REPLY) for row in rows])
    scored = [(reply, row) for reply, row in zip(made, rows, strict=True) if reply.probability is not None]
    if len(scored) < (fewest := drawn_validation.FEWEST_TO_CALIBRATE):
        say(
            f"warning: its probabilities are not calibrated, since {count(len(scored), 'validation row')} with a label "
            f"are fewer than {fewest}. Give its dataset `split.validation` or `source.validation`."
        )
        return raw
    odds = np.array([decision.log_odds(reply.log_prob or 0) for reply, _ in scored])
    right = np.array([reply.content == reference_reply(row) for reply, row in scored])
    fitted = decision.Decision(raw.output, *fit(odds, right), len(scored))
    before, after = (np.mean([each.applied(reply).probability for reply, _ in scored]) for each in (raw, fitted))
    say(
        f"right on {right.mean():.3f} of {count(len(scored), 'validation row')}; its mean probability there goes from "
        f"{before:.3f} to {after:.3f}"
    )
    return fitted


def _validation_rows(model: ResolvedModel, origins: list[Path]) -> Iterator[tuple[str, Row]]:
    """Yield the datasets' own, and the training rows that the model held out for want of those."""
    drawn = drawn_validation.held_out_by(model.folder)
    drawn = set() if leaked_rows.trained_on_any(model, drawn) else drawn
    for folder in origins:
        if VALIDATION in held_out_splits(folder):
            yield from placed_rows(folder, VALIDATION)
        elif drawn:
            yield from (each for each in placed_rows(folder, "train") if splits.prompt_digest(each[1]) in drawn)


def fit(log_odds: np.ndarray, right: np.ndarray) -> tuple[float, float]:
    """Return the slope and the intercept under which it is likeliest that just these replies are right."""
    from scipy.optimize import minimize

    def loss(line: np.ndarray) -> float:
        scaled = line[0] * log_odds + line[1]
        return np.logaddexp(0, np.where(right, -scaled, scaled)).sum() + PRIOR * ((line - (1, 0)) ** 2).sum()

    slope, intercept = minimize(loss, np.array([1.0, 0.0]), bounds=[(0.01, None), (None, None)]).x
    return round(float(slope), 6), round(float(intercept), 6)
