"""A model of the config as one folder for a server, with the weights that evaluation reads."""

from pathlib import Path
from typing import Any

import torch

from snaketune.models import adapters, four_bits, hardware, loading, saving
from snaketune.release import export, folder
from snaketune.stages.lineage import Lineage


def write(model: Lineage, tokenizer: Any, out: Path) -> None:
    """It samples unless a request says `temperature: 0`, and is then greedy, with no penalty of the base's."""
    weights = (loading.trained_weights if model.spec.data else loading.starting_weights)(model)
    if model.spec.data and not weights.adapter:
        export.copy_files(model.folder, out, with_weights=True)
    else:
        loaded = loading.load(weights, hardware.detect(bf16=False), torch.float32)
        loaded = adapters.merged(loaded) if weights.adapter else loaded
        if four_bits.are_in(loaded):  # a base that was published so
            four_bits.expand(loaded, torch.float32)
        loaded.generation_config.eos_token_id = loading.stops_of(weights) or None
        saving.cast(loaded, hardware.for_evaluation().dtype, weights.folder)
        loading.save(loaded, out, source=weights.folder)
    tokenizer.save_pretrained(out)
    saving.copy_side_files(weights.folder, out)
    defaults = folder.sampling_defaults(loading.base_weights(model)) | {"do_sample": True, "repetition_penalty": 1.0}
    folder.finish(out, weights, defaults)
