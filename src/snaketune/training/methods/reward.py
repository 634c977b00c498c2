"""A reward model, from preference pairs, by the Bradley-Terry loss. A pair's prompt is computed once."""

from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch.nn.functional import logsigmoid
from trl import RewardTrainer

from snaketune.models.hardware import to_device
from snaketune.scoring.reward_model import after_last
from snaketune.tokens.store import TokenRows
from snaketune.training.loop import Batch, TrainLoop


class Trainer(TrainLoop, RewardTrainer):
    def start_trl(self, model: Any, settings: Any, tokenizer: Any) -> None:
        nothing = Dataset.from_dict({"chosen_ids": [[0]], "rejected_ids": [[0]]})
        RewardTrainer.__init__(
            self, model, settings, train_dataset=nothing, eval_dataset=nothing, processing_class=tokenizer
        )

    def batch(self, rows: TokenRows, chosen: list[int]) -> Batch:
        pairs = [[after_last(sequence.ids) for sequence in rows[row]] for row in chosen]
        margins = np.array([rows.details(row)["margin"] for row in chosen], np.float32)
        centring = self.args.center_rewards_coefficient or 0.0

        def loss(members: list[int], scores: torch.Tensor) -> torch.Tensor:
            good, bad = scores.view(-1, 2).T
            self.note(len(members), {"accuracy": good > bad, "margin": good - bad, "mean_reward": scores / 2})
            self.note(1, {"min_reward": scores.min(), "max_reward": scores.max()})
            lead = good - bad - to_device(margins[members], scores.device)
            return (centring * (good + bad).square() - logsigmoid(lead)).sum() / len(pairs)

        return Batch(pairs, loss)
