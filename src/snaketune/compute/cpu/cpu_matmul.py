"""Quicker products on a CPU, where no gradient is needed.

PyTorch gives fp32 products to MKL, which keeps its best kernels for Intel's processors. It gives bf16 ones to oneDNN,
which lays the weights out anew for each product; with a token for each reply, that takes as long as the product.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from snaketune.compute import patching
from snaketune.upstream import torch_cpu

FEW_ROWS = 128
"""Up to here, MKL on Zen 3 is quicker with the weights on the left: 1.6 times at 16 rows."""
MOST_PACKED = 2**29
"""Of weights, whose copy then takes 1 GiB. The layers beyond go without one."""


@cache
def _is_amd() -> bool:
    info = Path("/proc/cpuinfo")
    return info.exists() and "AuthenticAMD" in info.read_text()


def _is_wide() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def install(model: torch.nn.Module) -> None:
    """Speed up the fp32 linear layers of a model that never trains."""
    patching.replace(_in_fp32(model))


def installed(model: torch.nn.Module) -> AbstractContextManager[None]:
    """Speed up the linear layers of a model that trains before and after. Its weights must not change inside."""
    bf16 = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16
    return patching.replaced(_in_bf16(model) if bf16 else _in_fp32(model))


def _in_fp32(model: torch.nn.Module) -> patching.Forwards:
    if not _is_amd() or torch.is_autocast_enabled("cpu"):
        return {}
    return {
        layer: partial(_through_onednn if _is_wide() else _weights_first, layer)
        for layer in model.modules()
        if type(layer) is torch.nn.Linear and layer.weight.is_cpu and layer.weight.dtype == torch.float32
    }


def _in_bf16(model: torch.nn.Module) -> patching.Forwards:
    forwards: patching.Forwards = {}
    size = 0
    for layer in model.modules() if torch_cpu.onednn_has_bf16() else ():
        if type(layer) is torch.nn.Linear and type(layer.weight) is torch.nn.Parameter and layer.weight.is_cpu:
            if (size := size + layer.weight.numel()) > MOST_PACKED:
                break
            weight = torch_cpu.onednn_packed(layer.weight.detach().bfloat16(), FEW_ROWS)
            bias = None if layer.bias is None else layer.bias.detach().bfloat16()
            forwards[layer] = partial(_packed, layer.forward, weight, bias)
    return forwards


def _packed(own: Callable[..., torch.Tensor], weight: torch.Tensor, bias: Any, inputs: torch.Tensor) -> torch.Tensor:
    if not torch.is_autocast_enabled("cpu"):  # as round a router that wants fp32
        return own(inputs)
    return torch_cpu.onednn_linear(inputs.bfloat16(), weight, bias)


def _through_onednn(layer: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    return torch_cpu.onednn_linear(inputs, layer.weight, layer.bias)


def _weights_first(layer: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    rows = inputs.reshape(-1, inputs.shape[-1])
    if len(rows) > FEW_ROWS:
        return torch.nn.functional.linear(inputs, layer.weight, layer.bias)
    outputs = (layer.weight @ rows.T).T.contiguous().view(*inputs.shape[:-1], -1)
    return outputs if layer.bias is None else outputs + layer.bias
