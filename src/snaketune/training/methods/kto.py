"""KTO, on replies that are labelled good or bad, with TRL's choice of losses."""

import numpy as np
import torch
from trl import KTOTrainer

from snaketune.models.hardware import to_device
from snaketune.tokens.store import TokenRows, Tokens
from snaketune.training.loop import Batch
from snaketune.training.reference import ReferenceLogProbs, summed


class Trainer(ReferenceLogProbs, KTOTrainer):
    trl, looks_ahead = KTOTrainer, False

    def needs(self, rows: TokenRows, chosen: list[int]) -> list[Tokens]:
        return super().needs(rows, chosen) + self._mismatched(rows, chosen)

    def _mismatched(self, rows: TokenRows, chosen: list[int]) -> list[Tokens]:
        """Each prompt of the step before another prompt's reply. On these KTO measures how far the model has moved."""
        sequences = [rows[row][0] for row in sorted(chosen)] if self.args.loss_type == "kto" else []
        prompts, found = [each.ids[: each.trained.argmax()].tobytes() for each in sequences], []
        for index, own in enumerate(sequences):
            before = range(index - 1, index - len(sequences), -1)
            other = sequences[next((each for each in before if prompts[each] != prompts[index]), index - 1)]
            end, start = int(own.trained.argmax()), int(other.trained.argmax())
            joined = (np.concatenate((first[:end], second[start:])) for first, second in zip(own, other, strict=True))
            found.append(Tokens(*(part[: self.max_length] for part in joined)))
        return found

    def batch(self, rows: TokenRows, chosen: list[int]) -> Batch:
        units, good = [rows[row] for row in chosen], np.array([rows.details(row)["label"] for row in chosen], bool)
        drift, device = torch.zeros((), device=self.hardware.device), self.hardware.device
        if mismatched := self._mismatched(rows, chosen):
            scores = np.array([each.sum(dtype=np.float64) for each in self.scores_of(self.model, mismatched)], "f")
            drift = (to_device(scores, device) - self.reference(mismatched)).mean().clamp(min=0)
        self.note(1, {"kl": drift})
        weights = np.where(good, self.args.desirable_weight, self.args.undesirable_weight) / len(units)
        # With these factors, the mean over the step is the good replies' mean less the bad ones'.
        contrast = len(units) / np.where(good, good.sum(), -(~good).sum())
        columns = np.array([good, weights, contrast], np.float32)

        def loss(members: list[int], flat: torch.Tensor) -> torch.Tensor:
            sequences, (is_good, weight, factor) = (
                [units[n][0] for n in members],
                to_device(columns[:, members], device),
            )
            log_probs = summed(sequences, flat)[0]
            rewards = self.args.beta * (log_probs - self.reference(sequences))
            for name, these, count in (("chosen", is_good, good[members]), ("rejected", 1 - is_good, ~good[members])):
                self.note(int(count.sum()), {f"rewards/{name}": these * rewards, f"logps/{name}": these * log_probs})
            self.note(len(members) if 0 < good.sum() < len(good) else 0, {"rewards/margins": factor * rewards})
            return (weight * ((1 - 2 * is_good) * (rewards - self.args.beta * drift)).sigmoid()).sum()

        return Batch(units, loss)
