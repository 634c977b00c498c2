"""A model that only scores and generates."""

from typing import Any

from snaketune.models import allocator, loading, products
from snaketune.models.hardware import Hardware


def load(weights: loading.Weights, hardware: Hardware) -> Any:
    model = loading.load(weights, hardware, hardware.dtype)
    if hardware.device.type == "cpu":
        allocator.keep_freed_memory()
        products.install(model)
    return model


def size(model: Any) -> int:
    """Its parameters. transformers' own count allows for 4-bit ones."""
    return loading.causal_model(model).num_parameters()
