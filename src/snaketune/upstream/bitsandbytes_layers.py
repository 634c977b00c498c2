"""bitsandbytes' undocumented switches, and the inside of its 4-bit layers."""

from typing import Any

import torch


def disable_cpu_repacking(model: torch.nn.Module) -> None:
    """Keep the 4-bit layers' layout. One pass in evaluation mode would repack them, and spoil every later gradient."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False


def four_bit_layers(model: torch.nn.Module) -> list[torch.nn.Module]:
    return [module for module in model.modules() if "quant_state" in vars(module)]


def scales_of(layer: Any) -> dict[str, Any]:
    """Return all that a 4-bit layer needs to unpack its weight."""
    return layer.weight.quant_state.as_dict()


def set_packed(layer: Any, packed: torch.Tensor, scales: dict[str, Any], device: torch.device) -> None:
    """Give a 4-bit layer its bytes as a plain parameter. Each forward pass joins them with the layer's own scales."""
    from bitsandbytes.functional import QuantState

    layer.weight = torch.nn.Parameter(packed, requires_grad=False)
    layer.quant_state = QuantState.from_dict(scales, device)
