"""Quicker products on a CPU, where no gradient is needed.

PyTorch gives fp32 products to MKL, which keeps its best kernels for Intel's processors. It gives bf16 ones to oneDNN,
which lays the weights out anew for each product; with a token for each reply, that takes as long as the product.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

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


def exact(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Of two fp32 matrices."""
    if left.is_cpu and _is_amd() and _is_wide():
        return torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return left @ right


def install(model: Any) -> dict[torch.nn.Linear, Any]:
    """Returns each changed layer with the forward pass that it had."""
    if not _is_amd() or torch.is_autocast_enabled("cpu"):
        return {}
    layers = [layer for layer in model.modules() if type(layer) is torch.nn.Linear]
    before = {layer: layer.forward for layer in layers if layer.weight.is_cpu and layer.weight.dtype == torch.float32}
    for layer in before:
        layer.forward = partial(_through_onednn if _is_wide() else _weights_first, layer)  # type: ignore[method-assign]
    return before


def _pack(model: Any) -> dict[torch.nn.Linear, Any]:
    """Like `install`, under bf16 autocast."""
    before, size = {}, 0
    for layer in model.modules() if torch.ops.mkldnn._is_mkldnn_bf16_supported() else ():
        if type(layer) is torch.nn.Linear and type(layer.weight) is torch.nn.Parameter and layer.weight.is_cpu:
            if (size := size + layer.weight.numel()) > MOST_PACKED:
                break
            before[layer] = layer.forward
            weight = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach().bfloat16(), FEW_ROWS)
            bias = None if layer.bias is None else layer.bias.detach().bfloat16()
            layer.forward = partial(_packed, layer.forward, weight, bias)  # type: ignore[method-assign]
    return before


def _packed(own: Callable[..., torch.Tensor], weight: torch.Tensor, bias: Any, inputs: torch.Tensor) -> torch.Tensor:
    if not torch.is_autocast_enabled("cpu"):  # as round a router that wants fp32
        return own(inputs)
    return torch.ops.mkldnn._linear_pointwise(inputs.bfloat16(), weight, bias, "none", [], "")


@contextmanager
def installed(model: Any) -> Iterator[None]:
    """For a model that trains before and after. Its weights must not change inside."""
    half = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16
    before = _pack(model) if half and torch.backends.mkldnn.is_available() else install(model)
    try:
        yield
    finally:
        for layer, forward in before.items():
            layer.forward = forward  # type: ignore[method-assign]


def _through_onednn(layer: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, layer.weight, layer.bias, "none", [], "")


def _weights_first(layer: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    rows = inputs.reshape(-1, inputs.shape[-1])
    if len(rows) > FEW_ROWS:
        return torch.nn.functional.linear(inputs, layer.weight, layer.bias)
    outputs = (layer.weight @ rows.T).T.contiguous().view(*inputs.shape[:-1], -1)
    return outputs if layer.bias is None else outputs + layer.bias
