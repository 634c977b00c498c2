"""A reward model, from preference pairs, by the Bradley-Terry loss. A pair's prompt is computed once."""

from __future__ import annotations

from typing import TYPE_CHECKING

from snaketune.errors import BadRow
from snaketune.training.method import Batch, PairMethod

if TYPE_CHECKING:
    import torch

    from snaketune.data.records import Row
    from snaketune.tokens.encoding import Encoded, Encoder
    from snaketune.tokens.row_encoding import EncodedRows, PlacedRows
    from snaketune.tokens.store import TokenRows
    from snaketune.training.context import RunContext


class RewardModelling(PairMethod):
    settings_class = "trl.RewardConfig"
    rate_factor = 0.5
    has_score_head = True
    takes_images = False
    legend = "The token between ⟦ and ⟧ is where the score is read."

    @classmethod
    def encode(cls, encoder: Encoder, rows: PlacedRows) -> EncodedRows:
        from snaketune.tokens.row_encoding import one_by_one, scored_pair

        def with_margin(row: Row) -> Encoded:
            encoded = scored_pair(encoder, row)
            try:
                encoded.details = {"margin": float(row.get("margin") or 0)}
            except (TypeError, ValueError, OverflowError):
                raise BadRow("should be a number", "margin") from None
            return encoded

        return one_by_one(rows, with_margin)

    def __init__(self, run: RunContext) -> None:
        super().__init__(run)
        # transformers finds a padded row's last token by the text config's pad token, which loading does not set.
        if (text_config := run.model.config.get_text_config()) is not run.model.config:
            text_config.pad_token_id = run.trainee.pad_id

    def batch(self, rows: TokenRows, chosen: list[int]) -> Batch:
        import numpy as np
        from torch.nn.functional import logsigmoid

        from snaketune.scoring.reward_model import after_last

        pairs = [[after_last(sequence.ids) for sequence in rows[row]] for row in chosen]
        margins = np.array([rows.details(row)["margin"] for row in chosen], np.float32)
        centring = self.args.center_rewards_coefficient or 0.0

        def loss(members: list[int], scores: torch.Tensor) -> torch.Tensor:
            good, bad = scores.view(-1, 2).T
            self.run.note(len(members), {"accuracy": good > bad, "margin": good - bad, "mean_reward": scores / 2})
            self.run.note(1, {"min_reward": scores.min(), "max_reward": scores.max()})
            lead = good - bad - self.run.tensor(margins[members])
            return (centring * (good + bad).square() - logsigmoid(lead)).sum() / len(pairs)

        return Batch(pairs, loss)


METHOD = RewardModelling
