"""Frozen weights held in 4 bits, and their way back to plain layers."""

from typing import Any

import torch
from transformers import BitsAndBytesConfig
from transformers.quantizers.base import get_keys_to_not_convert

from snaketune.models import probe


def settings(empty: Any, dtype: torch.dtype) -> Any:
    """Towers are left as they are, so that a release has them unrounded."""
    apart = probe.reach_of(empty).apart
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=[*get_keys_to_not_convert(empty), *apart] if apart else None,
    )


def are_in(model: Any) -> bool:
    return bool(getattr(model, "is_loaded_in_4bit", False))


def expand(model: Any, dtype: torch.dtype) -> None:
    """Puts plain layers, with the very values that the 4-bit ones compute with, in their place."""
    from bitsandbytes.functional import dequantize_4bit
    from bitsandbytes.nn import Linear4bit

    for name, module in list(model.named_modules()):
        if isinstance(module, Linear4bit):
            module.weight.quant_state.dtype = dtype  # or they are rounded to the type that they were packed from
            values = dequantize_4bit(module.weight.data, module.weight.quant_state)
            plain = torch.nn.Linear(module.in_features, module.out_features, bias=False, device="meta")
            plain.weight, plain.bias = torch.nn.Parameter(values), module.bias
            model.set_submodule(name, plain)
    del model.config.quantization_config, model.hf_quantizer, model.quantization_method
    model.is_quantized = model.is_loaded_in_4bit = False
    model._weight_conversions = None
    model.requires_grad_(True)
    probe.freeze(model)
