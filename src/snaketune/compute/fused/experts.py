"""Experts that multiply in autocast's precision. PyTorch's grouped product ignores autocast, and is slow in fp32."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from snaketune.compute import fast_paths
from snaketune.models.hardware import product_dtype

NAME = "experts in half precision"
"""As training.json has always spelt it."""


def replacement(module: Any) -> Callable[..., torch.Tensor] | None:
    weights = dict(module.named_parameters(recurse=False))
    stacked = hasattr(module, "has_gate") and "down_proj" in weights and weights["down_proj"].ndim == 3
    return partial(_experts, module) if stacked else None


def _experts(module: Any, *arguments: Any, **keywords: Any) -> torch.Tensor:
    cast = {
        name: weight.to(product_dtype(weight))
        for name, weight in module.named_parameters(recurse=False)
        if weight.dtype == torch.float32 != product_dtype(weight)
    }
    twin = module
    if cast and not hasattr(module, "parametrizations"):
        fast_paths.taken[NAME] += 1
        twin = copy.copy(module)
        vars(twin).update(cast)
    return type(module).forward(twin, *arguments, **keywords)
