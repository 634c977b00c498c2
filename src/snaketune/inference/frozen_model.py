"""Loads a model that only scores and generates."""

from snaketune.compute.cpu import allocator, cpu_matmul
from snaketune.compute.runner import ModelRunner
from snaketune.models import loading
from snaketune.models.hardware import Hardware


def load(weights: loading.Weights, hardware: Hardware) -> ModelRunner:
    """Load a model in the hardware's precision. It takes its own forward pass until the self-check has run."""
    runner = ModelRunner(loading.load(weights, hardware, hardware.dtype))
    if hardware.device.type == "cpu":
        allocator.keep_freed_memory()
        cpu_matmul.install(runner.model)
    return runner
