"""Norms, rotary embeddings, gated MLPs and LoRA layers that launch fewer kernels and keep less for the backward pass.

A module is changed only if a copy of it, with made-up weights, gives the numbers of the formula here.
"""

from typing import Any

from snaketune.compute.fused import experts, gate, lora, norm, rotary

NAME = "fused operators"
REPLACED = "forward_before_fusing"


def install(model: Any) -> None:
    for module in list(model.modules()):
        found = (part.replacement(module) for part in (norm, gate, lora, rotary, experts))
        if REPLACED not in vars(module) and (replacement := next(filter(None, found), None)):
            vars(module).update({REPLACED: module.forward, "forward": replacement})


def remove(model: Any) -> None:
    for module in model.modules():
        if REPLACED in vars(module):
            module.forward = vars(module).pop(REPLACED)
