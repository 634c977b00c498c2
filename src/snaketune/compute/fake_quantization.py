"""Rounds values to a quantized format and back, in groups along the last dimension, each group with its own scale."""

from collections.abc import Callable
from typing import NamedTuple

import torch

Rounding = Callable[[torch.Tensor], torch.Tensor]
"""From fp32 groups to the values that they would be read back as."""
FP4_MAX, FP8_MIN, FP8_MAX = 6.0, 2.0**-6, 448.0
TINY = torch.finfo(torch.float32).tiny


def _peak(groups: torch.Tensor) -> torch.Tensor:
    return groups.abs().amax(-1, keepdim=True).clamp(min=TINY)


def _fp4(values: torch.Tensor) -> torch.Tensor:
    """Round to E2M1: halves up to 2, whole numbers up to 4, and then 6."""
    step = torch.where(values.abs() < 2, 0.5, torch.where(values.abs() < 4, 1.0, 2.0))
    return ((values / step).round() * step).clamp(-FP4_MAX, FP4_MAX)


def _q4_0(groups: torch.Tensor) -> torch.Tensor:
    """The value that is largest in size, with its sign, becomes -8. The scale is stored in fp16."""
    scale = groups.gather(-1, groups.abs().argmax(-1, keepdim=True)) / -8
    steps = groups * torch.where(scale == 0, 0, 1 / scale)
    return ((steps + 8.5).floor().clamp(max=15) - 8) * scale.half().float()


def _int4(groups: torch.Tensor) -> torch.Tensor:
    scale = _peak(groups) / 7.5
    return (groups * (1 / scale).clamp(max=1 / TINY)).round().clamp(-8, 7) * scale


def _int8(groups: torch.Tensor) -> torch.Tensor:
    """Asymmetric, with one scale for all of a token's groups."""
    low, high = groups.amin((-2, -1), keepdim=True).clamp(max=0), groups.amax((-2, -1), keepdim=True).clamp(min=0)
    scale = ((high - low) / 255).clamp(min=torch.finfo(torch.float32).eps)
    zero = (-128 - (low / scale).round()).clamp(-128, 127)
    return (((groups * (1 / scale)).round() + zero).clamp(-128, 127) - zero) * scale


def _mxfp4(groups: torch.Tensor) -> torch.Tensor:
    """The scale is the lowest power of two under which nothing overflows."""
    scale = (_peak(groups) / FP4_MAX).log2().ceil().clamp(min=-126).exp2()
    return _fp4(groups / scale) * scale


def _nvfp4(groups: torch.Tensor, peak: torch.Tensor) -> torch.Tensor:
    """A group's scale is an FP8 multiple of a second one, which follows from `peak`."""
    outer = (peak / (FP4_MAX * FP8_MAX)).clamp(min=TINY / FP8_MIN)
    scale = (_peak(groups) / FP4_MAX / outer).clamp(FP8_MIN, FP8_MAX).to(torch.float8_e4m3fn).float() * outer
    return _fp4(groups / scale) * scale


class Format(NamedTuple):
    weights: Rounding
    activations: Rounding | None
    """No token's rounding depends on another's, so a step is the same however it is cut into passes."""


FORMATS = {
    "q4_0": Format(_q4_0, None),
    "w4a8": Format(_int4, _int8),
    "mxfp4": Format(_mxfp4, _mxfp4),
    "nvfp4": Format(
        lambda groups: _nvfp4(groups, groups.abs().max()),
        lambda groups: _nvfp4(groups, groups.abs().amax((-2, -1), keepdim=True)),
    ),
}


def rounded(values: torch.Tensor, rounding: Rounding | None, group: int) -> torch.Tensor:
    """Round the values. Their gradient passes straight through."""
    if rounding is None:
        return values
    exact = values.detach()
    return rounding(exact.float().unflatten(-1, (-1, group))).flatten(-2).to(values.dtype) + (values - exact)
