"""Direct preference optimization, with TRL's choice of losses. A pair's prompt is computed once."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn.functional import logsigmoid
from trl import DPOTrainer

from snaketune.tokens.store import TokenRows
from snaketune.training.loop import Batch
from snaketune.training.reference import ReferenceLogProbs, summed

DIVERGENCES: dict[str, Callable[[torch.Tensor, float], torch.Tensor]] = {
    "reverse_kl": lambda x, _: x,
    "forward_kl": lambda x, _: -(-x).expm1(),
    "js_divergence": lambda x, _: logsigmoid(x) + math.log(2),
    "alpha_divergence": lambda x, a: x if abs(a - 1) < 1e-6 else ((a - 1) * x).clamp(max=80).expm1() / (a - 1),
}
"""A reply's score from its log-ratio to the reference."""
UNPAIRED = {"nca_pair", "bco_pair", "sppo_hard", "apo_zero", "apo_down"}
"""Losses of each reply's own log-ratio, which no other divergence has."""


class Trainer(ReferenceLogProbs, DPOTrainer):
    trl = DPOTrainer

    def start_trl(self, model: Any, settings: Any, tokenizer: Any) -> None:
        if settings.f_divergence_type != "reverse_kl" and (unpaired := UNPAIRED & set(settings.loss_type)):
            self.refuse("f_divergence_type", f"the loss {min(unpaired)} has only reverse_kl. Remove this.")
        if "udpo" in settings.loss_type and not 0 <= settings.label_smoothing < 0.5:
            self.refuse("label_smoothing", "udpo takes it as the share of wrong labels. Give 0 or more, below 0.5.")
        super().start_trl(model, settings, tokenizer)

    def batch(self, rows: TokenRows, chosen: list[int]) -> Batch:
        pairs = [rows[row] for row in chosen]
        mean_length = float(np.mean([np.count_nonzero(better.trained) for better, _ in pairs]))
        kinds = self.args.loss_type
        weights = self.args.loss_weights or [1.0] * len(kinds)

        def loss(members: list[int], flat: torch.Tensor) -> torch.Tensor:
            sequences = [sequence for index in members for sequence in pairs[index]]
            log_probs, lengths = summed(sequences, flat)
            ratios = log_probs - self.reference(sequences)
            losses = _losses(self.args, ratios, lengths) | {"sft": lambda: -log_probs[::2] / mean_length}
            good, bad = (self.args.beta * ratios).view(-1, 2).T
            rewards = {"chosen": good, "rejected": bad, "accuracies": good > bad, "margins": good - bad}
            self.note(len(members), {f"rewards/{name}": values for name, values in rewards.items()})
            self.note(len(members), {"logps/chosen": log_probs[::2], "logps/rejected": log_probs[1::2]})
            parts = [weight * losses[kind]() for kind, weight in zip(kinds, weights, strict=True)]
            return torch.cat(parts).sum() / len(pairs)

        return Batch(pairs, loss)


def _losses(settings: Any, ratios: torch.Tensor, lengths: torch.Tensor) -> dict[str, Callable[[], torch.Tensor]]:
    """Each pair's loss, by `loss_type`. The arguments hold a chosen reply, its rejected one, and so on."""
    beta, flipped = settings.beta, settings.label_smoothing
    scores = DIVERGENCES[settings.f_divergence_type](ratios, settings.f_alpha_divergence_coef)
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
        "discopop": lambda: torch.lerp(-right, (-lead).exp(), (lead / settings.discopop_tau).sigmoid()),
        "udpo": udpo,
        "nca_pair": lambda: -logsigmoid(good) - (logsigmoid(-good) + logsigmoid(-bad)) / 2,
        "bco_pair": lambda: -logsigmoid(good) - logsigmoid(-bad),
        "sppo_hard": lambda: ((good - 0.5).square() + (bad + 0.5).square()) / beta**2,
        "apo_zero": lambda: (-good).sigmoid() + bad.sigmoid(),
        "apo_down": lambda: good.sigmoid() + (bad - good).sigmoid(),
    }
