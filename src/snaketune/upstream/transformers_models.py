"""transformers' private and undocumented names for building, loading and saving a model."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key, revert_weight_conversion
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING
from transformers.quantizers.base import get_keys_to_not_convert


def attention_implementation(config: PreTrainedConfig) -> str | None:
    return config._attn_implementation


def set_attention_implementation(config: PreTrainedConfig, name: str | None) -> None:
    """Switch the attention of the layers that read this config. The public setter checks a whole model each time."""
    config._attn_implementation = name


def can_replace_attention(model: PreTrainedModel) -> bool:
    """Return whether the model's layers look their attention up in `AttentionInterface`."""
    return model._can_set_attn_implementation()


def forget_named_kernels(config: PreTrainedConfig) -> None:
    """Return to the default attention and experts, whatever `config.json` named."""
    config._attn_implementation = config._experts_implementation = None


def from_config(model_class: type[PreTrainedModel], config: PreTrainedConfig, **options: Any) -> PreTrainedModel:
    """Build a model as an auto class's `from_config` does, for a class that no auto class knows."""
    return model_class._from_config(config, **options)


def layer_classes(model: PreTrainedModel) -> set[str]:
    """Return the names of the classes of the model's blocks, which must not be split over devices."""
    return set(model._no_split_modules or ())


def can_dequantize(method: str | None) -> bool:
    """Return whether a checkpoint that is quantized by this method can be expanded as it loads."""
    settings: Any = AUTO_QUANTIZATION_CONFIG_MAPPING.get(method)
    return hasattr(settings, "get_loading_attributes") and "dequantize" in settings.__init__.__code__.co_varnames


def never_quantized(model: PreTrainedModel) -> list[str]:
    """Return the layers that transformers leaves unquantized unless it is given a list of its own."""
    return get_keys_to_not_convert(model)


def forget_quantization(model: PreTrainedModel) -> None:
    """Make a model whose 4-bit layers were replaced count, and be saved, as a plain one."""
    del model.config.quantization_config, model.hf_quantizer, model.quantization_method
    model.is_quantized = model.is_loaded_in_4bit = False
    model._weight_conversions = None


def tensor_renamer(model: PreTrainedModel) -> Callable[[str], str]:
    """Return the function from a tensor's name in a checkpoint to its name in the model."""
    state, rules = dict.fromkeys(model.state_dict(), True), get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
    return lambda name: rename_source_key(name, renamings, converters, model.base_model_prefix, state)[0]


def in_checkpoint_layout(model: PreTrainedModel, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return the model's tensors under the names, and in the shapes, that its checkpoint had."""
    return revert_weight_conversion(model, state)
