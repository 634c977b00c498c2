"""ORPO: the chosen conversation's likelihood, and the odds of its reply against the rejected one's. No reference."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from snaketune.config import refusals
from snaketune.training.method import Batch, PairMethod

if TYPE_CHECKING:
    import torch

    from snaketune.tokens.order import Schedule
    from snaketune.tokens.store import TokenRows, Tokens
    from snaketune.training.activations import Load

SURE = -1e-7
"""A mean log-probability above this is rounding, and at 0 the odds would be infinite."""


class ORPO(PairMethod):
    settings_class = "trl.experimental.orpo.ORPOConfig"
    rate_factor = 0.25
    refused = PairMethod.refused | {
        "padding_value": refusals.OWN_BATCHES,
        "is_encoder_decoder": "snaketune trains causal language models only.",
        "generate_during_eval": "name a metric of replies under `evals:`.",
    }
    already_so = {"is_encoder_decoder": False, "generate_during_eval": False}
    legend = "The replies between ⟦ and ⟧ are compared. All that stands before a chosen one is trained too."

    @classmethod
    def heaviest_step(cls, schedule: Schedule) -> Load | None:
        load = super().heaviest_step(schedule)
        return load._replace(targets=load.tokens) if load else None  # its prompts are targets too

    def router_aux_loss_coef(self, text_config: Any) -> float:
        """As in TRL, the model's own config alone decides."""
        wanted = getattr(text_config, "output_router_logits", False)
        return getattr(text_config, "router_aux_loss_coef", 0.0) if wanted else 0.0

    def batch(self, rows: TokenRows, chosen: list[int]) -> Batch:
        import numpy as np
        from torch.nn.functional import logsigmoid

        from snaketune.training.per_sequence import summed

        pairs = [rows[row] for row in chosen]
        units = [[_with_prompt_trained(better), worse] for better, worse in pairs]
        targets = sum(np.count_nonzero(better.trained) for better, _ in units)

        def loss(members: list[int], flat: torch.Tensor) -> torch.Tensor:
            marked, scored = ([each for index in members for each in some[index]] for some in (pairs, units))
            in_reply = np.concatenate([a.trained[b.trained != 0] for a, b in zip(marked, scored, strict=True)])
            totals, lengths = summed(marked, flat.index_select(0, self.run.tensor(np.flatnonzero(in_reply))))
            means = totals / lengths
            log_odds = means - (-means.clamp(max=SURE).expm1()).log()
            lead = log_odds[::2] - log_odds[1::2]
            likelihood = summed(scored, flat)[0][::2] * (len(pairs) / targets)
            self.note_pairs(self.args.beta * means, means)
            odds = {"log_odds_ratio": logsigmoid(lead), "log_odds_chosen": lead}
            self.run.note(len(members), odds | {"nll_loss": -likelihood})
            return -(likelihood + self.args.beta * odds["log_odds_ratio"]).sum() / len(pairs)

        return Batch(units, loss)


def _with_prompt_trained(sequence: Tokens) -> Tokens:
    """As in TRL, the likelihood covers the prompt too. An image's tokens are nothing to predict."""
    from snaketune.tokens import image_ids

    trained = sequence.trained.copy()
    trained[1 : trained.nonzero()[0][-1]] = 1
    trained[sequence.ids >= image_ids.IMAGE] = 0
    return sequence._replace(trained=trained)


METHOD = ORPO
