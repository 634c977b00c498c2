"""LoRA whose second product adds itself, scaled, to the base's result; and LoRA merged, for generating."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer

from snaketune.compute import fast_paths
from snaketune.upstream import torch_modules

NAME = "fused LoRA"
ADAPTER = "default"


def _is_plain(module: Any) -> bool:
    """Return whether this is a linear LoRA layer: not DoRA or another variant, and with no bias of its own."""
    if not isinstance(module, LoraLayer) or not isinstance(module.base_layer, torch.nn.Linear):
        return False
    return list(module.lora_A) == [ADAPTER] and not module.lora_variant and module.lora_B[ADAPTER].bias is None


def replacement(module: Any) -> Callable[[torch.Tensor], torch.Tensor] | None:
    return partial(_adapted, module) if _is_plain(module) else None


def _adapted(module: Any, inputs: torch.Tensor) -> torch.Tensor:
    if module.disable_adapters or module.merged:
        return type(module).forward(module, inputs)
    fast_paths.taken[NAME] += 1
    rows, down = inputs.flatten(0, -2), module.lora_A[ADAPTER]
    result = module.base_layer(rows)
    cast = rows.to(down.weight.dtype) if module.cast_input_dtype_enabled else rows
    narrow = down(module.lora_dropout[ADAPTER](cast))
    if torch_modules.is_view(result):  # autograd forbids changing a view that a 4-bit layer has made
        result = result.clone()
    widening = module.lora_B[ADAPTER].weight.to(result.dtype).T
    result.addmm_(narrow.to(result.dtype), widening, alpha=module.scaling[ADAPTER])
    return result if inputs.ndim == 2 else result.view(*inputs.shape[:-1], -1)


def mergeable(model: torch.nn.Module) -> list[LoraLayer]:
    """Return the LoRA layers that can be merged. Merging into 4-bit weights would round the adapter away."""
    return [module for module in model.modules() if _is_plain(module) and type(module.base_layer) is torch.nn.Linear]


@torch.no_grad()
def merged_weight(layer: LoraLayer) -> torch.Tensor:
    """Merge the adapter into a copy. Unmerging would not give the same bf16 weights back."""
    base = layer.base_layer
    with torch.autocast(base.weight.device.type, enabled=False):
        factors = (part[ADAPTER].weight.float() for part in (layer.lora_B, layer.lora_A))
        return base.weight.float().addmm(*factors, alpha=layer.scaling[ADAPTER]).to(base.weight.dtype)


def merged_forward(layer: LoraLayer) -> Callable[[torch.Tensor], torch.Tensor]:
    return partial(torch.nn.functional.linear, weight=merged_weight(layer), bias=layer.base_layer.bias)
