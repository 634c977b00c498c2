"""Finds out what a module computes. Its own weights are not used, since they may be all ones, or on another rank."""

from collections.abc import Callable

import torch


def loud(*shape: int) -> torch.Tensor:
    """Return values that are large enough to meet any clamp."""
    return 30 * torch.arange(1, torch.Size(shape).numel() + 1, device="cpu").float().sin().view(shape)


def agree(theirs: Callable[[], torch.Tensor], ours: Callable[[], torch.Tensor]) -> bool:
    """Return whether the module's own code runs, and gives the formula's result."""
    try:
        with torch.no_grad():
            expected, found = theirs(), ours()
            return expected.shape == found.shape and bool((found - expected).norm() <= 1e-6 * expected.norm())
    except (TypeError, AttributeError, ValueError, RuntimeError, IndexError):  # it takes or holds something more
        return False
