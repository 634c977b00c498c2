"""A reward model, from preference pairs, by TRL's loss. A pair's prompt is computed once."""

from types import SimpleNamespace
from typing import Any

import torch
from datasets import Dataset
from trl import RewardTrainer

from snaketune.models.reward_model import after_last
from snaketune.tokens.store import TokenRows
from snaketune.training.stepwise import Batch, Stepwise


class Trainer(Stepwise, RewardTrainer):
    def start_trl(self, model: Any, settings: Any, tokenizer: Any) -> None:
        nothing = Dataset.from_dict({"chosen_ids": [[0]], "rejected_ids": [[0]]})
        RewardTrainer.__init__(
            self, model, settings, train_dataset=nothing, eval_dataset=nothing, processing_class=tokenizer
        )

    def batch(self, rows: TokenRows, chosen: list[int]) -> Batch:
        pairs = [[after_last(sequence.ids) for sequence in rows[row]] for row in chosen]
        margins = [rows.details(row)["margin"] for row in chosen]

        def loss(members: list[int], scores: torch.Tensor) -> torch.Tensor:
            output = SimpleNamespace(logits=torch.cat((scores[::2], scores[1::2]))[:, None])
            margin = scores.new_tensor([margins[index] for index in members])
            with self.alone():
                mean = self.compute_loss(lambda **_: output, {"attention_mask": torch.zeros(1), "margin": margin})
            return mean * (len(members) / len(pairs))

        return Batch(pairs, loss)
