"""Which class of transformers a checkpoint is, and that class built without weights. No code comes from the Hub."""

import copy
import logging
import os
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMultimodalLM,
    AutoModelForSeq2SeqLM,
)
from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING

from snaketune.errors import UserError
from snaketune.models import output_layers
from snaketune.tokens.templates import cannot_load

# These are read while other libraries are imported, so they cannot wait for the first load. bitsandbytes asks for one
# kernel whatever the first says; sent to an empty place, it takes its own code, and its complaint is no news.
os.environ["USE_HUB_KERNELS"] = "NO"
os.environ.setdefault("LOCAL_KERNELS", f"kernels-community/quantization-bitsandbytes={os.devnull}")
logging.getLogger("bitsandbytes.backends.cpu.ops").addFilter(lambda record: "kernels-community" not in record.msg)


def config_of(folder: Path, trust_remote_code: bool, **changes: Any) -> Any:
    """Without the kernels that the file may name, and set to expand weights that only such kernels can read."""
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code, **changes)
    except Exception as error:
        if "does not recognize this architecture" in str(error):
            raise UserError(
                f"{folder}: transformers {transformers.__version__} does not know its `model_type`. Use another base."
            ) from error
        raise cannot_load(f"the model in {folder}", error) from error
    config._attn_implementation = config._experts_implementation = None
    if packing := getattr(config, "quantization_config", None):
        settings = AUTO_QUANTIZATION_CONFIG_MAPPING.get(packing.get("quant_method"))
        if hasattr(settings, "get_loading_attributes") and "dequantize" in settings.__init__.__code__.co_varnames:
            packing["dequantize"] = True
    return config


def choices(folder: Path, config: Any) -> list[Any]:
    """The classes that can hold this checkpoint: its own first, and then any that holds its text alone."""
    own_code = getattr(config, "auto_map", None) or {}
    name = (config.architectures or [config.model_type])[0]
    if getattr(config, "is_encoder_decoder", False):  # a causal class would keep its decoder and drop the rest
        raise UserError(
            f"{folder}: {name} is not a model that continues a text: it is an encoder-decoder. "
            "Give a causal language model."
        )
    autos = (AutoModelForCausalLM, AutoModelForMultimodalLM, AutoModelForImageTextToText, AutoModelForSeq2SeqLM)
    found: dict[Any, Any] = {}
    for auto in autos:
        built_in = type(config) in auto._model_mapping and auto._model_mapping[type(config)]
        if built_in or auto.__name__ in own_code:
            found.setdefault(built_in or own_code[auto.__name__], auto)
    if not found:
        own = getattr(transformers, name, None)  # the auto classes know some only as a part of another model
        if getattr(own, "config_class", None) is type(config) and getattr(own, "can_generate", bool)():
            return [own]
        raise UserError(f"{folder}: {name} is not a model that continues a text. Give a causal language model.")
    # For a checkpoint with towers, the causal class may be one that takes only the text's part of the config.
    parts = [each for each in config.sub_configs.values() if each is not type(config)]
    named = config.architectures or []

    def narrows(kind: Any) -> bool:
        return getattr(kind, "config_class", None) in parts and kind.__name__ not in named

    return [found[kind] for kind in sorted(found, key=narrows)]


def bare(auto: Any, config: Any, trust_remote_code: bool, dtype: torch.dtype = torch.float32, **options: Any) -> Any:
    """On the meta device, with plain layers where the checkpoint's are quantized."""
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        if not hasattr(auto, "from_config"):
            return output_layers.expose_output_layer(auto._from_config(config, dtype=dtype, **options))
        return output_layers.expose_output_layer(
            auto.from_config(config, trust_remote_code=trust_remote_code, dtype=dtype, **options)
        )
