"""Supervised fine-tuning: cross-entropy, divided by all the trained tokens of a step."""

from typing import Any

import numpy as np
from datasets import Dataset
from trl import SFTTrainer

from snaketune.tokens.store import TokenRows
from snaketune.training.loop import Batch, TrainLoop


class Trainer(TrainLoop, SFTTrainer):
    def start_trl(self, model: Any, settings: Any, tokenizer: Any) -> None:
        nothing = Dataset.from_dict({"input_ids": [[0]], "labels": [[0]]})
        SFTTrainer.__init__(
            self, model, settings, list, train_dataset=nothing, eval_dataset=nothing, processing_class=tokenizer
        )

    def batch(self, rows: TokenRows, chosen: list[int]) -> Batch:
        units = [[sequence] for row in chosen for sequence in rows[row]]
        targets = sum(np.count_nonzero(sequence.trained) for (sequence,) in units)
        return Batch(units, lambda _, log_probs: -log_probs.sum() * (1 / targets))

    def test_loss(self) -> float:
        sequences = [sequence for row in range(len(self.test)) for sequence in self.test[row]]
        return -float(np.concatenate(self.scores_of(self.model, sequences)).mean(dtype=np.float64))
