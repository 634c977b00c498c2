"""Finds out what a module computes. Its own weights are not used, since they may be all ones, or on another rank."""

import copy
from collections.abc import Callable
from typing import Any

import torch


def loud(*shape: int) -> torch.Tensor:
    """Large enough to meet any clamp."""
    return 30 * torch.arange(1, torch.Size(shape).numel() + 1, device="cpu").float().sin().view(shape)


def stand_in(module: Any, **parts: Any) -> Any:
    """A copy with other parameters or children, and with its class's forward pass."""
    twin = copy.copy(module)
    twin._parameters, twin._modules, twin.training = {}, dict(module._modules), False
    vars(twin).pop("forward", None)
    vars(twin).update(parts)
    return twin


def agree(theirs: Callable[[], torch.Tensor], ours: Callable[[], torch.Tensor]) -> bool:
    try:
        with torch.no_grad():
            expected, found = theirs(), ours()
            return expected.shape == found.shape and bool((found - expected).norm() <= 1e-6 * expected.norm())
    except (TypeError, AttributeError, ValueError, RuntimeError, IndexError):  # it takes or holds something more
        return False
