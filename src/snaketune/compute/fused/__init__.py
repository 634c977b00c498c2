"""Norms, rotary embeddings, gated MLPs and LoRA layers that launch fewer kernels and keep less for the backward pass.

A module is changed only if a copy of it, with made-up weights, gives the numbers of the formula here.
"""

import torch

from snaketune.compute.fused import experts, gate, lora, norm, rotary
from snaketune.compute.patching import Forwards

NAME = "fused operators"
OPERATORS = (norm, gate, lora, rotary, experts)
"""Each has `NAME`, and `replacement(module)`, which returns a fused `forward` or None."""


def forwards(model: torch.nn.Module) -> Forwards:
    """Return a fused `forward` for each of the model's modules that can take one."""
    found = {}
    for module in model.modules():
        if replacement := next(filter(None, (operator.replacement(module) for operator in OPERATORS)), None):
            found[module] = replacement
    return found
