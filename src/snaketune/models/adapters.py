"""Adds a LoRA adapter that reaches what it was asked to reach, and merges one back."""

import re
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers.pytorch_utils import Conv1D

from snaketune.errors import UserError, first_line


def add(model: Any, settings: dict[str, Any], new_stop_id: int | None = None) -> Any:
    """`new_stop_id` is a stop token that the base does not end on. LoRA cannot reach its row, so that is trained."""
    scores = hasattr(model, "score")
    head = model.score if scores else model.get_output_embeddings()
    modules = dict(model.named_modules())
    linear = [name for name, m in modules.items() if isinstance(m, torch.nn.Linear | Conv1D) and m is not head]
    choices = ", ".join(sorted({name.rpartition(".")[2] for name in linear}))
    settings = {"target_modules": "all-linear"} | settings
    for key in ("target_modules", "exclude_modules", "modules_to_save"):
        wanted = settings.get(key) or []
        for pattern in [wanted] if isinstance(wanted, str) else wanted:
            rule = pattern if isinstance(wanted, str) else rf"(.*\.)?{re.escape(pattern)}"
            matched = [module for name, module in modules.items() if re.fullmatch(rule, name)]
            if not matched and pattern != "all-linear":
                raise UserError(f"lora.{key}: '{pattern}' matches no layer. List some of: {choices}.")
            if key == "target_modules" and head in matched:
                raise UserError(f"lora.{key}: '{pattern}' is the output layer. Put it in `modules_to_save` instead.")
    if new_stop_id is not None and not settings.keys() & {"modules_to_save", "trainable_token_indices"}:
        tied = head.weight is model.get_input_embeddings().weight
        head_name = next(name for name, module in modules.items() if module is head)
        settings["trainable_token_indices"] = [new_stop_id] if tied else {head_name: [new_stop_id]}
    try:
        adapted = get_peft_model(model, LoraConfig(task_type="SEQ_CLS" if scores else "CAUSAL_LM", **settings))
    except (ValueError, TypeError) as error:
        raise UserError(f"lora: PEFT refuses these settings: {first_line(error)}") from error
    return adapted


def leave_casts_to_autocast(model: Any) -> None:
    """PEFT casts each layer's input to fp32, which autocast would cast back, keeping a copy for every layer."""
    for module in model.modules():
        if hasattr(module, "cast_input_dtype_enabled"):
            module.cast_input_dtype_enabled = False


def merged(model: Any) -> Any:
    """A plain fp32 model that computes what the adapter does.

    A 4-bit layer is first expanded to the very weights that the adapter was trained on. Merging into the 4-bit
    weights would round the update away, and merging into the original base would fit it to other weights.
    """
    from bitsandbytes.functional import dequantize_4bit
    from bitsandbytes.nn import Linear4bit

    inner = model.get_base_model()
    if not any(isinstance(module, Linear4bit) for module in inner.modules()):
        return model.merge_and_unload(safe_merge=True)
    from peft import get_peft_model_state_dict, set_peft_model_state_dict

    config, state = model.peft_config["default"], get_peft_model_state_dict(model, save_embedding_layers=False)
    inner = model.unload()
    for name, module in list(inner.named_modules()):
        if isinstance(module, Linear4bit):
            plain = torch.nn.Linear(module.in_features, module.out_features, bias=False, device="meta")
            plain.weight = torch.nn.Parameter(dequantize_4bit(module.weight.data, module.weight.quant_state).float())
            plain.bias = module.bias
            inner.set_submodule(name, plain)
    del inner.config.quantization_config, inner.hf_quantizer, inner.quantization_method
    inner.is_quantized = inner.is_loaded_in_4bit = False
    inner._weight_conversions = None
    model = get_peft_model(inner, config)
    set_peft_model_state_dict(model, state)
    return model.merge_and_unload(safe_merge=True)
