"""A model that only scores and generates."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from snaketune.models import allocator, loading
from snaketune.models.hardware import Hardware


def load(weights: loading.Weights, hardware: Hardware) -> Any:
    model = loading.load(weights, hardware, hardware.dtype)
    if hardware.device.type == "cpu":
        allocator.keep_freed_memory()
        if torch.backends.mkldnn.is_available() and hardware.dtype == torch.float32 and _is_amd():
            for layer in model.modules():
                if type(layer) is torch.nn.Linear:
                    layer.forward = partial(_through_onednn, layer)  # type: ignore[method-assign]
    return model


def size(model: Any) -> int:
    """Its parameters. transformers' own count allows for 4-bit ones."""
    return loading.causal_model(model).num_parameters()


def _is_amd() -> bool:
    """PyTorch gives fp32 products to MKL, which keeps its widest kernels for Intel's processors."""
    info = Path("/proc/cpuinfo")
    return info.exists() and "AuthenticAMD" in info.read_text()


def _through_onednn(layer: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
    return torch.ops.mkldnn._linear_pointwise(inputs, layer.weight, layer.bias, "none", [], "")
