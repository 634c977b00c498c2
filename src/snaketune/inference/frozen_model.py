"""A model that only scores and generates."""

from typing import Any

from snaketune.compute.cpu import allocator, cpu_matmul
from snaketune.models import loading
from snaketune.models.hardware import Hardware


def load(weights: loading.Weights, hardware: Hardware) -> Any:
    model = loading.load(weights, hardware, hardware.dtype)
    if hardware.device.type == "cpu":
        allocator.keep_freed_memory()
        cpu_matmul.install(model)
    return model


def size(model: Any) -> int:
    """Its parameters. transformers' own count allows for 4-bit ones."""
    return loading.causal_model(model).num_parameters()
