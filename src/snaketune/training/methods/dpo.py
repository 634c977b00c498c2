"""Direct preference optimization, with TRL's choice of losses. A pair's prompt is computed once."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from statistics import fmean
from typing import TYPE_CHECKING, Any

from snaketune.config import refusals
from snaketune.training.method import Batch, PairMethod

if TYPE_CHECKING:
    import torch

    from snaketune.compute.runner import ModelRunner
    from snaketune.config.document import Problem
    from snaketune.tokens.store import TokenRows

UNPAIRED = {"nca_pair", "bco_pair", "sppo_hard", "apo_zero", "apo_down"}
"""Losses of each reply's own log-ratio, which no other divergence has."""


class DPO(PairMethod):
    settings_class = "trl.DPOConfig"
    usual_for = ("preference",)
    rate_factor = 0.05
    refused = PairMethod.refused | refusals.SCORED_ONCE | {"ld_alpha use_weighting": refusals.PLAIN_FORWARD}
    choices = {
        # TRL's `aot` sorts a padded batch, which a step here is not.
        "loss_type": "sigmoid sigmoid_norm hinge ipo robust discopop udpo sft "
        "exo_pair nca_pair bco_pair sppo_hard apo_zero apo_down",
        "f_divergence_type": "reverse_kl forward_kl js_divergence alpha_divergence",
    }
    has_reference = True

    @classmethod
    def check_settings(cls, train: dict[str, Any]) -> Iterator[Problem]:
        losses, smoothing = set(train.get("loss_type", ())), train.get("label_smoothing", 0)
        if "exo_pair" in losses and not smoothing:
            yield ("loss_type",), "exo_pair needs `label_smoothing` above 0, such as 0.001. Add that."
        if "udpo" in losses and not 0 <= smoothing < 0.5:
            yield ("label_smoothing",), "udpo takes it as the share of wrong labels. Give 0 or more, below 0.5."
        if "f_divergence_type" in train and losses & UNPAIRED:
            yield ("f_divergence_type",), f"the loss {min(losses & UNPAIRED)} has only reverse_kl. Remove this."

    def prepare(self, as_it_started: Callable[[], ModelRunner]) -> None:
        from snaketune.training.reference import ReferenceLogProbs

        self.reference = ReferenceLogProbs(self.run, as_it_started)

    def batch(self, rows: TokenRows, chosen: list[int]) -> Batch:
        import torch

        from snaketune.training.per_sequence import summed

        pairs = [rows[row] for row in chosen]
        mean_length = fmean(int(better.trained.sum()) for better, _ in pairs)
        kinds = self.args.loss_type
        weights = self.args.loss_weights or [1.0] * len(kinds)

        def loss(members: list[int], flat: torch.Tensor) -> torch.Tensor:
            sequences = [sequence for index in members for sequence in pairs[index]]
            log_probs, lengths = summed(sequences, flat)
            ratios = log_probs - self.reference.totals(sequences)
            self.note_pairs(self.args.beta * ratios, log_probs)
            losses = self._losses(ratios, lengths) | {"sft": lambda: -log_probs[::2] / mean_length}
            parts = [weight * losses[kind]() for kind, weight in zip(kinds, weights, strict=True)]
            return torch.cat(parts).sum() / len(pairs)

        return Batch(pairs, loss)

    def _scores(self, ratios: torch.Tensor) -> torch.Tensor:
        """Each reply's score from its log-ratio to the reference, by `f_divergence_type`."""
        from torch.nn.functional import logsigmoid

        divergence, power = self.args.f_divergence_type, self.args.f_alpha_divergence_coef - 1
        if divergence == "forward_kl":
            return -(-ratios).expm1()
        if divergence == "js_divergence":
            return logsigmoid(ratios) + math.log(2)
        if divergence == "alpha_divergence" and abs(power) >= 1e-6:
            return (power * ratios).clamp(max=80).expm1() / power
        return ratios

    def _losses(self, ratios: torch.Tensor, lengths: torch.Tensor) -> dict[str, Callable[[], torch.Tensor]]:
        """Each pair's loss, by `loss_type`. The arguments hold a chosen reply, its rejected one, and so on."""
        import numpy as np
        from torch.nn.functional import logsigmoid

        beta, flipped, scores = self.args.beta, self.args.label_smoothing, self._scores(ratios)
        good, bad = (beta * ratios).view(-1, 2).T
        lead, lead_a_token = (each[::2] - each[1::2] for each in (beta * scores, scores / lengths))
        right, wrong = logsigmoid(lead), logsigmoid(-lead)

        def udpo() -> torch.Tensor:
            odds = flipped / (1 - flipped)
            return (odds**0.5 + 1) / (odds**0.5 - 1) * ((odds + (1 - odds) * right.exp()).log() if odds else right)

        return {
            "sigmoid": lambda: -right,
            "sigmoid_norm": lambda: -logsigmoid(beta * lead_a_token),
            "hinge": lambda: (1 - lead).relu(),
            "ipo": lambda: (lead_a_token - 0.5 / beta).square(),
            "robust": lambda: (flipped * wrong - (1 - flipped) * right) / (1 - 2 * flipped),
            "exo_pair": lambda: right.exp() * (right - np.log1p(-flipped)) + wrong.exp() * (wrong - np.log(flipped)),
            "discopop": lambda: (-right).lerp((-lead).exp(), (lead / self.args.discopop_tau).sigmoid()),
            "udpo": udpo,
            "nca_pair": lambda: -logsigmoid(good) - (logsigmoid(-good) + logsigmoid(-bad)) / 2,
            "bco_pair": lambda: -logsigmoid(good) - logsigmoid(-bad),
            "sppo_hard": lambda: ((good - 0.5).square() + (bad + 0.5).square()) / beta**2,
            "apo_zero": lambda: (-good).sigmoid() + bad.sigmoid(),
            "apo_down": lambda: good.sigmoid() + (bad - good).sigmoid(),
        }


METHOD = DPO
