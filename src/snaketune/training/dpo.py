"""Direct preference optimization, by TRL's loss. A pair's prompt is computed once."""

import numpy as np
import torch
from trl import DPOTrainer

from snaketune.tokens.store import TokenRows
from snaketune.training.reference import Referenced
from snaketune.training.stepwise import Batch


class Trainer(Referenced, DPOTrainer):
    trl = DPOTrainer

    def batch(self, rows: TokenRows, chosen: list[int]) -> Batch:
        pairs = [rows[row] for row in chosen]
        tokens = np.array([np.count_nonzero(better.trained) for better, _ in pairs])
        weights = self.args.loss_weights or [1.0] * len(self.loss_types)

        def loss(members: list[int], log_probs: torch.Tensor) -> torch.Tensor:
            sequences = [sequence for index in members for sequence in pairs[index]]
            # TRL gives means over this pass: over its pairs, or for the `sft` loss over its chosen tokens.
            shares = {"sft": float(tokens[members].sum() / tokens.sum())}
            self.loss_weights = [
                weight * shares.get(kind, len(members) / len(pairs))
                for kind, weight in zip(self.loss_types, weights, strict=True)
            ]
            return self.trl_loss(
                sequences,
                log_probs,
                order=[*range(0, len(sequences), 2), *range(1, len(sequences), 2)],
                ref_chosen_logps=self.reference(sequences[::2]),
                ref_rejected_logps=self.reference(sequences[1::2]),
            )

        return Batch(pairs, loss)
