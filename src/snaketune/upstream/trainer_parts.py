"""The undocumented parts of transformers' `Trainer` that the training loop uses without one."""

from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback
from transformers.integrations import get_reporting_integration_callbacks
from transformers.trainer_pt_utils import safe_globals
from transformers.trainer_utils import TrainerMemoryTracker, validate_quantization_for_training


def decayed_names(model: torch.nn.Module) -> set[str]:
    """Name the parameters that get weight decay: all but biases and norms."""
    return set(Trainer.get_decay_parameter_names(None, model))


def trackers(report_to: list[str]) -> list[type[TrainerCallback]]:
    """Give the callback of each tracker."""
    return get_reporting_integration_callbacks(report_to)


def memory_tracker(skip: bool) -> Any:
    """Make what measures memory for `skip_memory_metrics: false`. It names figures by the function that calls it."""
    tracker = TrainerMemoryTracker(skip)
    tracker.init_reported = True  # or it would look for the figures of a `Trainer`'s constructor
    return tracker


def why_untrainable(model: torch.nn.Module) -> str | None:
    """Give the reason if the model is quantized in a way that has no gradients."""
    try:
        validate_quantization_for_training(model)
    except ValueError as error:
        return str(error).partition(" Please ")[0]
    return None


def load_rng_states(file: Path) -> dict[str, Any]:
    """Read a checkpoint's random states. numpy's are pickled arrays, which torch takes only from a list of names."""
    with safe_globals():
        return torch.load(file, weights_only=True)
