"""KTO, on replies that are labelled good or bad, with TRL's choice of losses."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from snaketune.config import refusals
from snaketune.training.method import Batch, Method

if TYPE_CHECKING:
    from snaketune.compute.runner import ModelRunner
    from snaketune.config.document import Problem
    from snaketune.config.models import Model
    from snaketune.data.records import Row
    from snaketune.tokens.encoding import Encoder
    from snaketune.tokens.order import Schedule
    from snaketune.tokens.row_encoding import EncodedRows, PlacedRows
    from snaketune.tokens.store import TokenRows, Tokens


class KTO(Method):
    settings_class = "trl.KTOConfig"
    usual_for = ("labelled",)
    rate_factor = 0.05
    refused = refusals.WHOLE_ROWS | refusals.SCORED_ONCE
    choices = {"loss_type": "kto apo_zero_unpaired"}
    shapes = ("labelled", "preference")
    has_reference = True
    looks_ahead = False

    @classmethod
    def check_model(cls, spec: Model) -> Iterator[Problem]:
        if spec.setting("loss_type") == "kto" and spec.batch < 2:
            yield ("train",), "KTO compares the rows of a step, so it needs two or more. Raise the batch size."

    @classmethod
    def encode(cls, encoder: Encoder, rows: PlacedRows) -> EncodedRows:
        """Encode labelled replies. A pair gives two."""
        from snaketune.data.shapes import as_conversation
        from snaketune.tokens.row_encoding import SIDES, in_batches, one_sequence

        def unpaired(row: Row) -> list[Row]:
            if "chosen" not in row:
                return [row]
            shared = {key: value for key, value in row.items() if key not in SIDES}
            return [shared | {"completion": row[side], "label": side == "chosen"} for side in SIDES]

        labelled = ((place, each) for place, row in rows for each in unpaired(row))
        for place, row, encoded in in_batches(labelled, lambda some: encoder.encode(map(as_conversation, some))):
            encoded = one_sequence(encoded)
            encoded.details = {"label": row["label"]}
            yield place, encoded

    @classmethod
    def sequence_label(cls, rows: TokenRows, row: int, index: int) -> str:
        return f"labelled {'good' if rows.details(row)['label'] else 'bad'}"

    @classmethod
    def heaviest_step(cls, schedule: Schedule) -> None:
        return None

    def prepare(self, as_it_started: Callable[[], ModelRunner]) -> None:
        from snaketune.training.reference import ReferenceLogProbs

        self.reference = ReferenceLogProbs(self.run, as_it_started, self._mismatched)

    def _mismatched(self, rows: TokenRows, chosen: list[int]) -> list[Tokens]:
        """Each prompt of the step before another prompt's reply. On these KTO measures how far the model has moved."""
        import numpy as np

        from snaketune.tokens.store import Tokens

        sequences = [rows[row][0] for row in sorted(chosen)] if self.args.loss_type == "kto" else []
        prompts, found = [each.ids[: each.trained.argmax()].tobytes() for each in sequences], []
        for index, own in enumerate(sequences):
            before = range(index - 1, index - len(sequences), -1)
            other = sequences[next((each for each in before if prompts[each] != prompts[index]), index - 1)]
            end, start = int(own.trained.argmax()), int(other.trained.argmax())
            joined = (np.concatenate((first[:end], second[start:])) for first, second in zip(own, other, strict=True))
            found.append(Tokens(*(part[: self.run.max_length] for part in joined)))
        return found

    def batch(self, rows: TokenRows, chosen: list[int]) -> Batch:
        import numpy as np
        import torch

        from snaketune.training.per_sequence import summed

        run, units = self.run, [rows[row] for row in chosen]
        good = np.array([rows.details(row)["label"] for row in chosen], bool)
        drift = torch.zeros((), device=run.hardware.device)
        if mismatched := self._mismatched(rows, chosen):
            scores = np.array([each.sum(dtype=np.float64) for each in run.log_probs(run.runner, mismatched)], "f")
            drift = (run.tensor(scores) - self.reference.totals(mismatched)).mean().clamp(min=0)
        run.note(1, {"kl": drift})
        weights = np.where(good, self.args.desirable_weight, self.args.undesirable_weight) / len(units)
        # With these factors, the mean over the step is the good replies' mean less the bad ones'.
        contrast = len(units) / np.where(good, good.sum(), -(~good).sum())
        columns = np.array([good, weights, contrast], np.float32)

        def loss(members: list[int], flat: torch.Tensor) -> torch.Tensor:
            sequences = [units[index][0] for index in members]
            is_good, weight, factor = run.tensor(columns[:, members])
            log_probs = summed(sequences, flat)[0]
            rewards = self.args.beta * (log_probs - self.reference.totals(sequences))
            for name, these, count in (("chosen", is_good, good[members]), ("rejected", 1 - is_good, ~good[members])):
                run.note(int(count.sum()), {f"rewards/{name}": these * rewards, f"logps/{name}": these * log_probs})
            run.note(len(members) if 0 < good.sum() < len(good) else 0, {"rewards/margins": factor * rewards})
            return (weight * ((1 - 2 * is_good) * (rewards - self.args.beta * drift)).sigmoid()).sum()

        return Batch(units, loss)


METHOD = KTO
