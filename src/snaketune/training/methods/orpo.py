"""ORPO: the chosen conversation's likelihood, and the odds of its reply against the rejected one's. No reference."""

from typing import Any

import numpy as np
import torch
import transformers
from datasets import Dataset
from torch.nn.functional import logsigmoid
from trl.trainer.utils import disable_dropout_in_model

from snaketune.models.hardware import to_device
from snaketune.tokens.store import TokenRows, Tokens
from snaketune.training.loop import Batch, TrainLoop
from snaketune.training.reference import require_one_gpu, summed

SURE = -1e-7
"""A mean log-probability above this is rounding, and at 0 the odds would be infinite."""


class Trainer(TrainLoop, transformers.Trainer):
    """TRL's ORPOTrainer adds only its tokenizing and its loss to this loop, and both are snaketune's."""

    def start_trl(self, model: Any, settings: Any, tokenizer: Any) -> None:
        require_one_gpu(settings)
        text = model.config.get_text_config()
        self.aux_loss_enabled = getattr(text, "output_router_logits", False)
        self.router_aux_loss_coef = getattr(text, "router_aux_loss_coef", 0.0)
        if settings.disable_dropout:
            disable_dropout_in_model(model)
        nothing = Dataset.from_dict({"prompt": [""]})
        transformers.Trainer.__init__(self, model, settings, train_dataset=nothing, eval_dataset=nothing)

    def batch(self, rows: TokenRows, chosen: list[int]) -> Batch:
        pairs = [rows[row] for row in chosen]
        units = [[_whole(better), worse] for better, worse in pairs]
        targets = sum(np.count_nonzero(better.trained) for better, _ in units)

        def loss(members: list[int], flat: torch.Tensor) -> torch.Tensor:
            marked, scored = ([each for index in members for each in some[index]] for some in (pairs, units))
            in_reply = np.concatenate([a.trained[b.trained != 0] for a, b in zip(marked, scored, strict=True)])
            totals, lengths = summed(marked, flat.index_select(0, to_device(np.flatnonzero(in_reply), flat.device)))
            means = totals / lengths
            log_odds = means - (-means.clamp(max=SURE).expm1()).log()
            lead = log_odds[::2] - log_odds[1::2]
            likelihood = summed(scored, flat)[0][::2] * (len(pairs) / targets)
            good, bad = (self.args.beta * means).view(-1, 2).T
            rewards = {"chosen": good, "rejected": bad, "accuracies": good > bad, "margins": good - bad}
            self.note(len(members), {f"rewards/{name}": values for name, values in rewards.items()})
            self.note(len(members), {"logps/chosen": means[::2], "logps/rejected": means[1::2]})
            odds = {"log_odds_ratio": logsigmoid(lead), "log_odds_chosen": lead}
            self.note(len(members), odds | {"nll_loss": -likelihood})
            return -(likelihood + self.args.beta * odds["log_odds_ratio"]).sum() / len(pairs)

        return Batch(units, loss)


def _whole(sequence: Tokens) -> Tokens:
    """As in TRL, the likelihood covers the prompt too."""
    trained = np.zeros_like(sequence.trained)
    trained[1 : np.flatnonzero(sequence.trained)[-1] + 1] = 1
    return Tokens(sequence.ids, trained)
