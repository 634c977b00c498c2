"""Loads a model whole, or fails. Nothing is ever put in the place of a part that is missing."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, GenerationConfig

from snaketune.config import Config
from snaketune.errors import UserError
from snaketune.models.hardware import Hardware
from snaketune.stages import pins
from snaketune.stages.files import RESULTS, read_json
from snaketune.tokens.templates import cannot_load

MERGED_START = "base"
"""Inside a model's folder: its parent with the adapter merged in, where a new adapter was trained on top of that."""


@dataclass(frozen=True)
class Weights:
    folder: Path
    adapter: Path | None = None
    quantized: bool = False
    trust_remote_code: bool = False


def base_weights(config: Config, name: str, download: bool = True) -> Weights:
    """The base at the top of a model's lineage. Without `download`, the folder may hold no tensors."""
    return Weights(pins.base_folder(config.base_of(name), download), trust_remote_code=config.trusts_code(name))


def trained_weights(config: Config, name: str) -> Weights:
    folder, owner = RESULTS / "models" / name, config.adapter_owner(name)
    if owner is None:
        return Weights(folder, trust_remote_code=config.trusts_code(name))
    below = starting_weights(config, owner)
    frozen = RESULTS / "models" / owner / MERGED_START if below.adapter else below.folder
    return Weights(frozen, folder, config.quantized(name), config.trusts_code(name))


def starting_weights(config: Config, name: str) -> Weights:
    parent = config.models[name].parent
    weights = base_weights(config, name) if parent is None else trained_weights(config, parent)
    return replace(weights, trust_remote_code=config.trusts_code(name))


def load(weights: Weights, hardware: Hardware, dtype: torch.dtype, trainable_adapter: bool = False) -> Any:
    """In evaluation mode, with an empty generation config but for its stop tokens: only snaketune decides decoding."""
    options: dict[str, Any] = {}
    if weights.quantized:
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            weights.folder,
            dtype=dtype,
            device_map={"": hardware.device},
            trust_remote_code=weights.trust_remote_code,
            generation_config=GenerationConfig(),
            output_loading_info=True,
            **options,
        )
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise cannot_load(f"the model in {weights.folder}", error) from error
    if missing := sorted(report["missing_keys"]):
        raise UserError(
            f"{weights.folder}: lacks weights that would be left random: {', '.join(missing[:3])}"
            f"{', ...' if len(missing) > 3 else ''}. Give a whole causal language model."
        )
    model.generation_config = GenerationConfig(eos_token_id=stop_ids(weights.folder) or None)
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            # Otherwise one pass in evaluation mode repacks a 4-bit layer, and every later gradient is wrong.
            module.support_avx512bf16_for_cpu = False
    if weights.adapter:
        model = _with_adapter(model, weights.adapter, trainable_adapter)
    return model.eval()


def _with_adapter(model: Any, folder: Path, trainable: bool) -> Any:
    from peft import PeftConfig, get_peft_model

    try:
        config = PeftConfig.from_pretrained(folder)
        config.inference_mode = not trainable
        model = get_peft_model(model, config)
        report = model.load_adapter(folder, "default", is_trainable=trainable)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise cannot_load(f"the adapter in {folder}", error) from error
    if report.missing_keys:
        raise UserError(f"{folder}: the adapter lacks {report.missing_keys[0]}. Train it again with `snakemake -R`.")
    return model


def stop_ids(folder: Path) -> list[int]:
    """The tokens on which a saved model says that it stops."""
    found: list[int] = []
    for path in (folder / "generation_config.json", folder / "config.json"):
        ids = read_json(path).get("eos_token_id") if path.is_file() else None
        found += ids if isinstance(ids, list) else [] if ids is None else [ids]
    return list(dict.fromkeys(found))


def causal_model(model: Any) -> Any:
    """The transformers model, with any adapter's layers in it."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def save(model: Any, folder: Path, state: dict[str, Any] | None = None) -> None:
    """Save a whole model with a config that is true of it and holds no training-only setting."""
    model.config.use_cache = True
    head, embedding = model.get_output_embeddings().weight, model.get_input_embeddings().weight
    model.config.tie_word_embeddings = head is embedding
    model.save_pretrained(folder, state_dict=state)
