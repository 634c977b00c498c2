"""Finds the transformers class of a checkpoint, and builds it without weights. No code comes from the Hub."""

import copy
import logging
import os
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, PreTrainedConfig

from snaketune.errors import UserError
from snaketune.models import output_layers
from snaketune.models.types import LanguageModel
from snaketune.tokens.loading import cannot_load
from snaketune.upstream import transformers_models

# These are read while other libraries are imported, so they cannot wait for the first load. bitsandbytes asks for one
# kernel whatever the first says; sent to an empty place, it takes its own code, and its complaint is no news.
os.environ["USE_HUB_KERNELS"] = "NO"
os.environ.setdefault("LOCAL_KERNELS", f"kernels-community/quantization-bitsandbytes={os.devnull}")
logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(lambda record: "kernels-community" not in record.msg)

GENERATING = {
    transformers.AutoModelForCausalLM: transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    transformers.AutoModelForMultimodalLM: transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING,
    transformers.AutoModelForImageTextToText: transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    transformers.AutoModelForSeq2SeqLM: transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
}
"""Each auto class that may continue a text, with its class for each kind of config."""


def config_of(folder: Path, trust_remote_code: bool, **changes: Any) -> PreTrainedConfig:
    """Read the config, without the Hub kernels that it may name, and set to expand weights that only those can read."""
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code, **changes)
    except Exception as error:
        if "does not recognize this architecture" in str(error):
            raise UserError(
                f"{folder}: transformers {transformers.__version__} does not know its `model_type`. Use another base."
            ) from error
        raise cannot_load(f"the model in {folder}", error) from error
    transformers_models.forget_named_kernels(config)
    packing = getattr(config, "quantization_config", None)
    if packing and transformers_models.can_dequantize(packing.get("quant_method")):
        packing["dequantize"] = True
    return config


def choices(folder: Path, config: PreTrainedConfig) -> list[Any]:
    """Return the classes that can hold this checkpoint: its own first, and then any that holds its text alone."""
    own_code = getattr(config, "auto_map", None) or {}
    name = (config.architectures or [config.model_type])[0]
    if getattr(config, "is_encoder_decoder", False):  # a causal class would keep its decoder and drop the rest
        raise UserError(
            f"{folder}: {name} is not a model that continues a text: it is an encoder-decoder. "
            "Give a causal language model."
        )
    found: dict[Any, Any] = {}
    for auto, by_config in GENERATING.items():
        built_in = type(config) in by_config and by_config[type(config)]
        if built_in or auto.__name__ in own_code:
            found.setdefault(built_in or own_code[auto.__name__], auto)
    if not found:
        own = getattr(transformers, name, None)  # the auto classes know some only as a part of another model
        if getattr(own, "config_class", None) is type(config) and getattr(own, "can_generate", bool)():
            return [own]
        raise UserError(f"{folder}: {name} is not a model that continues a text. Give a causal language model.")
    # For a multimodal checkpoint, the causal class may be one that takes only the text's part of the config.
    parts = [each for each in config.sub_configs.values() if each is not type(config)]
    named = config.architectures or []

    def narrows(kind: Any) -> bool:
        return getattr(kind, "config_class", None) in parts and kind.__name__ not in named

    return [found[kind] for kind in sorted(found, key=narrows)]


def bare(
    auto: Any, config: PreTrainedConfig, trust_remote_code: bool, dtype: torch.dtype = torch.float32, **options: Any
) -> LanguageModel:
    """Build the model on the meta device, with plain layers where the checkpoint's are quantized."""
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        if hasattr(auto, "from_config"):
            model = auto.from_config(config, trust_remote_code=trust_remote_code, dtype=dtype, **options)
        else:
            model = transformers_models.from_config(auto, config, dtype=dtype, **options)
    return output_layers.expose_output_layer(model)
