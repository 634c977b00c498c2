"""Stochastic rounding, so that bf16 weights keep small updates on average. Rounding to the nearest would drop them.

The optimizer steps one tensor at a time, on an fp32 copy, so any optimizer works and its state stays as it would be.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch

AT_ONCE = 1 << 24


def round_into(target: torch.Tensor, exact: torch.Tensor, generator: torch.Generator) -> None:
    """Round fp32 values into a bf16 tensor, up or down at random.

    bf16 is the upper half of fp32. Noise added to the lower half carries into it as often as that half is large.
    """
    for low, part in zip(target.view(-1).split(AT_ONCE), exact.view(-1).split(AT_ONCE), strict=True):
        noise = torch.randint(1 << 16, part.shape, generator=generator, dtype=torch.int32, device=part.device)
        low.copy_(noise.add_(part.view(torch.int32)).bitwise_and_(-(1 << 16)).view(torch.float32))


def install(optimizer: Any, seed: Callable[[], int]) -> None:
    """Make an optimizer round its updates at random.

    `seed` gives each step's seed. It is the same on every rank and after a resume, so their weights are too.
    """
    own_step, own_load = optimizer.step, optimizer.load_state_dict
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]

    def step(_: Any, closure: Any = None) -> None:
        generator = torch.Generator(parameters[0].device).manual_seed(seed())
        gradients = [parameter.grad for parameter in parameters]
        optimizer.zero_grad(set_to_none=True)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            if gradient is not None:
                rounded = parameter.data
                parameter.data = rounded.float()
                parameter.grad = gradient.float()
                own_step()
                parameter.grad = None
                round_into(rounded, parameter.data, generator)
                parameter.data = rounded

    def load_state_dict(state: dict[str, Any]) -> None:
        """Load the state in fp32. PyTorch would cast it to each parameter's own precision."""
        rounded = [parameter.data for parameter in parameters]
        for parameter in parameters:
            parameter.data = parameter.new_zeros((), dtype=torch.float32).expand(parameter.shape)
        own_load(state)
        for parameter, data in zip(parameters, rounded, strict=True):
            parameter.data = data

    optimizer.step, optimizer.load_state_dict = MethodType(step, optimizer), load_state_dict
