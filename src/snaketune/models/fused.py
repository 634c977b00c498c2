"""RMS norms and gated MLPs that keep less for the backward pass, so that a pass holds more tokens.

A module is changed only if it gives the same numbers as the formula here on a trial input.
"""

from functools import partial
from typing import Any

import torch
from torch.nn.functional import silu


def install(model: Any) -> None:
    verdicts: dict[type, bool] = {}
    for module in list(model.modules()):
        if type(module).__name__.endswith("RMSNorm") and hasattr(module, "variance_epsilon"):
            replacement, width = partial(_norm, module), len(module.weight)
        elif all(hasattr(module, part) for part in ("gate_proj", "up_proj", "down_proj", "act_fn")):
            replacement, width = partial(_mlp, module), getattr(module.gate_proj, "in_features", 0)
        else:
            continue
        if type(module) not in verdicts:
            verdicts[type(module)] = bool(width) and _agree(module, replacement, width, model)
        if verdicts[type(module)]:
            module.forward = replacement


@torch.no_grad()
def _agree(module: Any, replacement: Any, width: int, model: Any) -> bool:
    like, was_training = model.get_input_embeddings().weight, module.training
    trial = (8 * torch.arange(2 * width, device=like.device).sin()).view(1, 2, width).to(like.dtype)
    module.eval()
    try:
        theirs, ours = module(trial), replacement(trial)
    except TypeError:  # it takes further arguments, such as a gate
        return False
    finally:
        module.train(was_training)
    return bool((ours - theirs).float().norm() <= 4 * torch.finfo(like.dtype).eps * theirs.float().norm())


def _norm(module: Any, hidden: torch.Tensor) -> torch.Tensor:
    kind = hidden.device.type
    # Matrix products follow, and under autocast each of them would make and keep its own half-precision copy.
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else hidden.dtype
    with torch.autocast(kind, enabled=False):
        return _Norm.apply(hidden, module.weight, module.variance_epsilon, dtype)


def _mlp(module: Any, hidden: torch.Tensor) -> torch.Tensor:
    return module.down_proj(_Gate.apply(module.gate_proj(hidden), module.up_proj(hidden)))


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: torch.Tensor, weight: torch.Tensor, epsilon: float, dtype: torch.dtype
    ) -> torch.Tensor:
        length = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=torch.float32)
        scale = length.square_().div_(hidden.shape[-1]).add_(epsilon).rsqrt_()
        ctx.save_for_backward(hidden, weight, scale)
        return (hidden * scale).mul_(weight).to(dtype)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden, weight, scale = ctx.saved_tensors
        unit, gradient = hidden * scale, upstream.to(torch.float32, copy=True)
        product = gradient * unit
        to_weight = product.flatten(0, -2).sum(0).to(weight.dtype) if ctx.needs_input_grad[1] else None
        along = (product @ weight.float())[..., None] / hidden.shape[-1]
        to_hidden = gradient.mul_(weight).addcmul_(unit, along, value=-1).mul_(scale)
        return to_hidden.to(hidden.dtype), to_weight, None, None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(gate, up)
        return silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(upstream * up, gate), silu(gate).mul_(upstream)
