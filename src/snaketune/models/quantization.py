"""Holds frozen weights in 4 bits, and expands them to plain layers again."""

import torch
from transformers import BitsAndBytesConfig

from snaketune.models.loaded import LoadedModel
from snaketune.models.types import LanguageModel
from snaketune.upstream import transformers_models


def settings(empty: LoadedModel, dtype: torch.dtype) -> BitsAndBytesConfig:
    """Return the settings for NF4. Vision and audio encoders are left out, so that a release has them unrounded."""
    unreached = empty.probe.unreached
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=[*transformers_models.never_quantized(empty.model), *unreached] if unreached else None,
    )


def are_in(model: LanguageModel) -> bool:
    """Return whether the model has 4-bit layers."""
    return bool(getattr(model, "is_loaded_in_4bit", False))


def expand(loaded: LoadedModel, dtype: torch.dtype) -> None:
    """Replace the 4-bit layers by plain ones that hold the very values which those compute with."""
    from bitsandbytes.functional import dequantize_4bit
    from bitsandbytes.nn import Linear4bit

    model = loaded.model
    for name, module in list(model.named_modules()):
        if isinstance(module, Linear4bit):
            module.weight.quant_state.dtype = dtype  # or they are rounded to the type that they were packed from
            values = dequantize_4bit(module.weight.data, module.weight.quant_state)
            plain = torch.nn.Linear(module.in_features, module.out_features, bias=False, device="meta")
            plain.weight, plain.bias = torch.nn.Parameter(values), module.bias
            model.set_submodule(name, plain)
    transformers_models.forget_quantization(model)
    model.requires_grad_(True)
    loaded.freeze_unreached()
