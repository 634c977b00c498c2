"""Entropy-adaptive fine-tuning: SFT in which a token counts for less the surer the model is of what comes there."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from snaketune.training.methods.sft import SFT

if TYPE_CHECKING:
    import torch

    from snaketune.compute.forward import ForwardOutput
    from snaketune.compute.head import Logits
    from snaketune.config.document import Problem
    from snaketune.training.passes import Pass


class EAFT(SFT):
    """The held-out loss stays SFT's, since the weighted one also falls where a model grows sure of wrong tokens."""

    own_fields = {"eaft_alpha": {"kinds": ["float"], "default": 1.0}, "eaft_k": {"kinds": ["int"], "default": 20}}

    @classmethod
    def check_settings(cls, train: dict[str, Any]) -> Iterator[Problem]:
        if train.get("eaft_alpha", 1) <= 0:
            yield ("eaft_alpha",), f"should be above 0, not {train['eaft_alpha']}. At 0 this is `method: sft`."
        if train.get("eaft_k", 2) < 2:
            yield ("eaft_k",), f"should be 2 or more, not {train['eaft_k']}."

    def forward(self, model: torch.nn.Module, part: Pass) -> ForwardOutput:
        import torch

        from snaketune.compute import forward, head

        alpha, count = self.run.spec.setting("eaft_alpha"), self.run.spec.setting("eaft_k")

        def weighted(logits: Logits, targets: torch.Tensor) -> torch.Tensor:
            entropy = torch.special.entr(head.highest(logits, count).softmax(1)).sum(1)
            return head.log_probs(logits, targets) * (entropy / math.log(count)) ** alpha

        return forward.log_probs(self.run.runner, part.sequences, bool(self.balance), 1.0, part.tree, weighted, model)


METHOD = EAFT
