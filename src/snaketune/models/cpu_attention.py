"""`kernels.cpu_blocks`, for programs that hold their tensors heads first."""

import torch

from snaketune.models.kernels import cpu_blocks
from snaketune.models.kernels.terms import Branches, Call

BLOCK = cpu_blocks.BLOCK

Segments = list[tuple[int, int]]


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, segments: Segments, paths: torch.Tensor, scale: float
) -> torch.Tensor:
    """Takes (1, heads, tokens, width) and returns (1, tokens, heads, width)."""
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    with torch.autocast("cpu", enabled=False):
        return cpu_blocks.attend(query, key, value, Branches(segments, paths), Call(scale))[None]
