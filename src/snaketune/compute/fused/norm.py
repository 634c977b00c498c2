"""RMS norms that multiply by a weight, by one plus a weight, or by nothing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from snaketune.compute import fast_paths
from snaketune.compute.compiled_regions import Region, as_rows, shaped
from snaketune.compute.fused import trial
from snaketune.models.hardware import product_dtype
from snaketune.upstream import torch_modules

NAME = "fused norms"


def replacement(module: Any) -> Callable[[torch.Tensor], torch.Tensor] | None:
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not type(module).__name__.endswith("RMSNorm") or not isinstance(epsilon, float) or list(module.children()):
        return None
    weight = getattr(module, "weight", None)
    if weight is not None and weight.ndim != 1:
        return None
    width = 16 if weight is None else len(weight)
    twin = torch_modules.stand_in(module, **({} if weight is None else {"weight": trial.loud(width) / 30}))
    hidden = trial.loud(1, 2, width) * torch.tensor([[1], [epsilon**0.5 / 30]])  # in the second row epsilon counts
    for offset in (0.0, 1.0):
        formula = partial(normalize.plain, hidden[0], getattr(twin, "weight", None), epsilon, offset, hidden.dtype)
        if trial.agree(lambda: twin.forward(hidden)[0], lambda: formula()[0]):  # noqa: B023
            return partial(_norm, module, epsilon, offset)
    return None


def _norm(module: Any, epsilon: float, offset: float, hidden_states: torch.Tensor) -> torch.Tensor:
    fast_paths.taken[NAME] += 1
    weight = getattr(module, "weight", None)
    # Matrix products follow, and under autocast each of them would make and keep its own copy in bf16 or fp16.
    return _Norm.apply(hidden_states, weight, epsilon, offset, product_dtype(hidden_states))


@Region
def normalize(
    hidden: torch.Tensor, weight: torch.Tensor | None, epsilon: float, offset: float, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the normalized rows, and each one's scale."""
    length = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True, dtype=torch.float32)
    scale = (length.square() / hidden.shape[-1] + epsilon).rsqrt()
    unit = hidden * scale
    return (unit if weight is None else unit.mul_(weight.float() + offset if offset else weight)).to(dtype), scale


@Region
def _backward(
    upstream: torch.Tensor,
    hidden: torch.Tensor,
    weight: torch.Tensor | None,
    scale: torch.Tensor,
    offset: float,
    trains: bool,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    unit, gradient = hidden * scale, upstream.to(torch.float32, copy=True)
    product, to_weight = gradient * unit, None
    if weight is not None:
        to_weight, factor = product.sum(0).to(weight.dtype) if trains else None, weight.float() + offset
        product, gradient = product.mul_(factor), gradient.mul_(factor)
    return gradient.addcmul_(unit, -product.mean(-1, keepdim=True)).mul_(scale).to(hidden.dtype), to_weight


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: torch.Tensor, weight: torch.Tensor | None, epsilon: float, offset: float, dtype: torch.dtype
    ) -> torch.Tensor:
        output, scale = normalize(as_rows(hidden), weight, epsilon, offset, dtype)
        ctx.save_for_backward(hidden, weight, scale)
        ctx.offset = offset
        return shaped(output, hidden)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden, *others = ctx.saved_tensors
        found = _backward(as_rows(upstream), as_rows(hidden), *others, ctx.offset, ctx.needs_input_grad[1])
        return found[0].view_as(hidden), found[1], None, None, None
