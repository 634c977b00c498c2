"""bitsandbytes' undocumented switches."""

import torch


def disable_cpu_repacking(model: torch.nn.Module) -> None:
    """Keep the 4-bit layers' layout. One pass in evaluation mode would repack them, and spoil every later gradient."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            vars(module)["support_avx512bf16_for_cpu"] = False
