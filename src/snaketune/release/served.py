"""A model of the config as one folder for another project's server, with the weights that evaluation reads."""

from pathlib import Path
from typing import Any

import torch

from snaketune.models import adapters, hardware, loading, quantization, saving
from snaketune.models.resolved import ResolvedModel
from snaketune.release import export, folder, prompt
from snaketune.tokens.prepare import context_length


def write(model: ResolvedModel, tokenizer: Any, out: Path) -> None:
    """Write it with a release's template and decoding."""
    weights = (loading.trained_weights if model.spec.data else loading.starting_weights)(model)
    if model.spec.data and not weights.adapter:
        export.copy_files(model.folder, out, with_weights=True)
    else:
        loaded = loading.load(weights, hardware.detect(bf16=False), torch.float32)
        loaded = adapters.merged(loaded) if weights.adapter else loaded
        if quantization.are_in(loaded):  # a base that was published so
            quantization.expand(loaded, torch.float32)
        loaded.generation_config.eos_token_id = loading.stops_of(weights) or None
        saving.cast(loaded, hardware.for_evaluation().dtype, weights.folder)
        loading.save(loaded, out, source=weights.folder)
    tokenizer.save_pretrained(out)
    saving.copy_side_files(weights.folder, out)
    context = prompt.context_for(model, [], context_length(weights.folder))
    folder.finish(out, weights, prompt.defaults_of(prompt.training_rows(model)), context)
