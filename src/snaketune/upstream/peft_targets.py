"""PEFT's private and undocumented names for choosing the layers that LoRA adapts."""

import copy

from peft import LoraConfig
from peft.tuners.tuners_utils import _check_lora_target_modules_mamba, check_target_module_exists
from peft.utils.transformers_weight_conversion import convert_peft_config_for_transformers
from transformers import PreTrainedModel


def refuses_layer(model: PreTrainedModel, name: str) -> bool:
    """Return whether PEFT would refuse to adapt this linear layer, as it does Mamba's `out_proj`."""
    try:
        _check_lora_target_modules_mamba(LoraConfig(), model, name.rpartition(".")[2])
    except ValueError:
        return True
    return False


def is_target(config: LoraConfig, name: str) -> bool:
    return bool(check_target_module_exists(config, name))


def for_stacked_experts(config: LoraConfig, model: PreTrainedModel) -> LoraConfig:
    """Return a copy in which the names that experts have in a checkpoint have become `target_parameters`."""
    converted = copy.deepcopy(config)
    convert_peft_config_for_transformers(converted, model, None)
    return converted
