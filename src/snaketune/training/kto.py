"""KTO, on replies that are labelled good or bad, by TRL's loss."""

from typing import Any

import numpy as np
import torch
from trl import KTOTrainer

from snaketune.tokens.store import TokenRows, Tokens
from snaketune.training.reference import Referenced
from snaketune.training.stepwise import Batch


class Trainer(Referenced, KTOTrainer):
    trl, looks_ahead = KTOTrainer, False

    def needs(self, rows: TokenRows, chosen: list[int]) -> list[Tokens]:
        return super().needs(rows, chosen) + self._mismatched(rows, chosen)

    def _mismatched(self, rows: TokenRows, chosen: list[int]) -> list[Tokens]:
        """Each prompt of the step before another prompt's reply. On these KTO measures how far the model has moved."""
        sequences = [rows[row][0] for row in sorted(chosen)] if self.calculate_KL else []
        prompts, found = [each.ids[: each.trained.argmax()].tobytes() for each in sequences], []
        for index, own in enumerate(sequences):
            before = range(index - 1, index - len(sequences), -1)
            other = sequences[next((each for each in before if prompts[each] != prompts[index]), index - 1)]
            end, start = int(own.trained.argmax()), int(other.trained.argmax())
            joined = (np.concatenate((first[:end], second[start:])) for first, second in zip(own, other, strict=True))
            found.append(Tokens(*(part[: self.max_length] for part in joined)))
        return found

    def batch(self, rows: TokenRows, chosen: list[int]) -> Batch:
        units, labels = [rows[row] for row in chosen], [rows.details(row)["label"] for row in chosen]
        mismatched = self._mismatched(rows, chosen)
        scores = [float(each.sum(dtype=np.float64)) for each in self.scores_of(self.model, mismatched)]

        def loss(members: list[int], log_probs: torch.Tensor) -> torch.Tensor:
            sequences = [units[index][0] for index in members]
            mean = self.trl_loss(
                sequences,
                log_probs,
                order=slice(None),
                label=torch.tensor([labels[index] for index in members]),
                ref_logps=self.reference(sequences),
                KL_logps=log_probs.new_tensor(scores),
                ref_KL_logps=self.reference(mismatched),
            )
            return mean * (len(members) / len(units))

        return Batch(units, loss)

    def _compute_kl_logps(self, model: Any, batch: dict[str, Any]) -> torch.Tensor:
        """The whole step's, whichever pass asks."""
        return batch["KL_logps"]
