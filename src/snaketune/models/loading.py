"""Loads a model whole, or fails. Nothing is ever put in the place of a part that is missing."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, BitsAndBytesConfig, GenerationConfig

from snaketune.config import Config
from snaketune.errors import UserError
from snaketune.models.hardware import Hardware
from snaketune.stages import pins
from snaketune.stages.files import RESULTS, read_json
from snaketune.tokens.templates import cannot_load, load_tokenizer

MERGED_START = "base"
"""Inside a model's folder: its parent with the adapter merged in, where a new adapter was trained on top of that."""


@dataclass(frozen=True)
class Weights:
    folder: Path
    adapter: Path | None = None
    quantized: bool = False
    trust_remote_code: bool = False
    reward_model: bool = False


def base_weights(config: Config, name: str, download: bool = True) -> Weights:
    """The base at the top of a model's lineage. Without `download`, the folder may hold no tensors."""
    base = config.base_of(name)
    return Weights(
        pins.base_folder(base, download), pins.adapter_folder(base, download), False, config.trusts_code(name)
    )


def trained_weights(config: Config, name: str) -> Weights:
    folder, owner = RESULTS / "models" / name, config.adapter_owner(name)
    own = Weights(folder, None, config.quantized(name), config.trusts_code(name), config.is_reward_model(name))
    if owner is None:
        continues = pins.below(config.base_of(name))
        return replace(own, folder=base_weights(config, name).folder, adapter=folder) if continues else own
    below = starting_weights(config, owner)
    return replace(
        own, folder=RESULTS / "models" / owner / MERGED_START if below.adapter else below.folder, adapter=folder
    )


def starting_weights(config: Config, name: str) -> Weights:
    parent = config.models[name].parent
    weights = base_weights(config, name) if parent is None else trained_weights(config, parent)
    return replace(weights, trust_remote_code=config.trusts_code(name))


def load(weights: Weights, hardware: Hardware, dtype: torch.dtype, trainable_adapter: bool = False, **head: Any) -> Any:
    """In evaluation mode, with an empty generation config but for its stop tokens: only snaketune decides decoding.

    `head`, a `pad_token_id`, makes a language model a reward model, whose score layer starts at random.
    """
    scores = weights.reward_model or bool(head)
    options: dict[str, Any] = {"num_labels": 1, **head} if scores else {"generation_config": GenerationConfig()}
    if weights.reward_model and weights.adapter:  # the model below may name no padding token, or another
        options["pad_token_id"] = load_tokenizer(weights.adapter, weights.trust_remote_code).pad_token_id
    if weights.quantized:
        options["quantization_config"] = BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
        )
    try:
        model, report = (AutoModelForSequenceClassification if scores else AutoModelForCausalLM).from_pretrained(
            weights.folder,
            dtype=dtype,
            device_map={"": hardware.device},
            trust_remote_code=weights.trust_remote_code,
            output_loading_info=True,
            **options,
        )
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise cannot_load(f"the model in {weights.folder}", error) from error
    if scores and not hasattr(model, "score"):
        raise UserError(f"{weights.folder}: {type(model).__name__} has no `score` layer. Use another base for rewards.")
    excused = "score." if scores and (head or weights.adapter) else "\0"
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(excused)):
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
        model = _with_adapter(model, weights.adapter, trainable_adapter, new_head=bool(head))
    return model.eval()


def _with_adapter(model: Any, folder: Path, trainable: bool, new_head: bool) -> Any:
    from peft import PeftConfig, get_peft_model, get_peft_model_state_dict, load_peft_weights, set_peft_model_state_dict

    try:
        config = PeftConfig.from_pretrained(folder)
        config.inference_mode = not trainable
        if new_head:  # what the adapter holds for the output layer has no place in a reward model
            config.task_type = "SEQ_CLS"
            config.modules_to_save = [name for name in config.modules_to_save or [] if name != "lm_head"]
            if isinstance(config.trainable_token_indices, dict):
                config.trainable_token_indices = {
                    k: v for k, v in config.trainable_token_indices.items() if k != "lm_head"
                } or None
        model = get_peft_model(model, config)
        for parameter in (each for each in model.parameters() if each.requires_grad and trainable):
            parameter.data = parameter.data.float()  # or saved copies of half-precision layers would be rounded
        saved, wanted = (
            load_peft_weights(str(folder), "cpu"),
            get_peft_model_state_dict(model, save_embedding_layers=False),
        )
        if missing := [key for key in wanted if key not in saved and not (new_head and ".score." in key)]:
            raise UserError(
                f"{folder}: the adapter lacks {missing[0]}. Give a whole one, or retrain with `snakemake -R`."
            )
        set_peft_model_state_dict(model, wanted | saved)
    except (torch.OutOfMemoryError, UserError):
        raise
    except Exception as error:
        raise cannot_load(f"the adapter in {folder}", error) from error
    return model


def stop_ids(folder: Path) -> list[int]:
    """The tokens on which a saved model says that it stops."""
    found: list[int] = []
    for path in (folder / "generation_config.json", folder / "config.json"):
        ids = read_json(path).get("eos_token_id") if path.is_file() else None
        found += ids if isinstance(ids, list) else [] if ids is None else [ids]
    return list(dict.fromkeys(found))


def stops_of(weights: Weights) -> list[int]:
    """An adapter that names no stop tokens has its base's."""
    return (stop_ids(weights.adapter) if weights.adapter else []) or stop_ids(weights.folder)


def causal_model(model: Any) -> Any:
    """The transformers model, with any adapter's layers in it."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def is_reward_model(model: Any) -> bool:
    return hasattr(causal_model(model), "score")


def is_tied(model: Any) -> bool:
    return getattr(model.get_output_embeddings(), "weight", None) is model.get_input_embeddings().weight


def save(model: Any, folder: Path, state: dict[str, Any] | None = None) -> None:
    """Save a whole model with a config that is true of it and holds no training-only setting."""
    model.config.use_cache = True
    model.config.tie_word_embeddings = is_tied(model)
    model.save_pretrained(folder, state_dict=state)
