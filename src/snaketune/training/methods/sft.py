"""Supervised fine-tuning: cross-entropy, divided by all the trained tokens of a step."""

from __future__ import annotations

from typing import TYPE_CHECKING

from snaketune.config import refusals
from snaketune.training.method import Batch, Method

if TYPE_CHECKING:
    from snaketune.tokens.encoding import Encoder
    from snaketune.tokens.row_encoding import EncodedRows, PlacedRows
    from snaketune.tokens.store import TokenRows


class SFT(Method):
    settings_class = "trl.SFTConfig"
    usual_for = ("messages", "text")
    refused = refusals.WHOLE_ROWS | {"loss_type": refusals.PLAIN_FORWARD}
    already_so = {"loss_type": "nll"}
    shapes = ("messages", "text")
    shape_fixes = {
        "prompt": "Name the column that holds the reply: `columns: {completion: COLUMN}`",
        "preference": "Set `method: dpo`, or to train on the better reply, `columns: {completion: chosen}`",
        "labelled": "Set `method: kto`, or to train on the bad ones too, name `prompt` and `completion` in `columns:`",
    }
    takes_train_on = True

    @classmethod
    def encode(cls, encoder: Encoder, rows: PlacedRows) -> EncodedRows:
        """Encode conversations and plain text. Each window of a long text is a row of its own."""
        from snaketune.tokens.encoding import Encoded
        from snaketune.tokens.row_encoding import in_batches

        for place, row, encoded in in_batches(rows, encoder.encode):
            if "text" in row and len(encoded.sequences) > 1:
                yield from ((place, Encoded([window], is_window=True)) for window in encoded.sequences)
            else:
                yield place, encoded

    @classmethod
    def units_per_row(cls, rows: TokenRows) -> int:
        """Count the most sequences that a template or the length limit has made of a row."""
        return int((rows.row_bounds[1:] - rows.row_bounds[:-1]).max())

    def batch(self, rows: TokenRows, chosen: list[int]) -> Batch:
        units = [[sequence] for row in chosen for sequence in rows[row]]
        targets = sum(int(sequence.trained.sum()) for (sequence,) in units)
        return Batch(units, lambda _, log_probs: -log_probs.sum() * (1 / targets))

    def test_loss(self, batches: list[list[int]]) -> float:
        """Measure the mean loss of the held-out tokens."""
        import numpy as np

        run = self.run
        sequences = [sequence for rows in batches for row in rows for sequence in run.test[row]]
        return -float(np.concatenate(run.log_probs(run.runner, sequences)).mean(dtype=np.float64))


METHOD = SFT
