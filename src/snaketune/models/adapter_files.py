"""Saves a LoRA adapter, and puts a saved one on a model, whole or not at all."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedModel

from snaketune.errors import UserError
from snaketune.models import vocabulary
from snaketune.models.loaded import LoadedModel
from snaketune.models.types import LanguageModel
from snaketune.tokens.loading import cannot_load

PREFIX = "base_model.model."


def save(model: LanguageModel, folder: Path, state: dict[str, Any]) -> None:
    """Save the adapter, so that PEFT's auto classes load it on the model's own class.

    They choose the class by the task, or without one take the class that the file names.
    """
    inner: PreTrainedModel = model.get_base_model()
    config = model.peft_config["default"]
    task, causal = config.task_type, MODEL_FOR_CAUSAL_LM_MAPPING
    is_causal = type(inner.config) in causal and isinstance(inner, causal[type(inner.config)])
    if task == "CAUSAL_LM" and not is_causal and not inner.is_remote_code():
        config.task_type = None
    try:
        model.save_pretrained(folder, state_dict=state, save_embedding_layers=False)
    finally:
        config.task_type = task
    inner.generation_config.save_pretrained(folder)
    (folder / "README.md").unlink(missing_ok=True)


def fits(folder: Path, model: LanguageModel) -> bool:
    """Return whether the layers that the adapter names lie where it says in this class."""
    modules = {name for name, _ in model.named_modules()}
    try:
        names = [name.removeprefix(PREFIX).partition(".lora_") for name in _tensors(folder, meta=True)]
    except Exception as error:
        raise cannot_load(f"the adapter in {folder}", error) from error
    return any(layer.replace(".base_layer", "") in modules for layer, is_lora, _ in names if is_lora)


def attach(base: LoadedModel, folder: Path, trainable: bool, new_head: bool, new_ids: Sequence[int]) -> LoadedModel:
    """Put a saved adapter on a model, which grows to the tokens that it holds. One that trains takes on `new_ids`."""
    from peft import PeftConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict

    model = base.model
    meta = model.device.type == "meta"
    try:
        config, saved = PeftConfig.from_pretrained(folder), _tensors(folder, meta)
        config.inference_mode = not trainable
        config.task_type = config.task_type or "CAUSAL_LM"
        if new_head:  # what the adapter holds for the output layer has no place in a reward model
            config.task_type = "SEQ_CLS"
            config.modules_to_save = [name for name in config.modules_to_save or [] if name != "lm_head"]
            if isinstance(config.trainable_token_indices, dict):
                config.trainable_token_indices = {
                    k: v for k, v in config.trainable_token_indices.items() if k != "lm_head"
                } or None
        vocabulary.grow(base, _rows(base, config, saved))
        before = vocabulary.size(model)
        vocabulary.grow(base, max(new_ids, default=0) + 1)
        if trainable and new_ids:
            config.trainable_token_indices = vocabulary.trained_rows(base, vars(config), new_ids, before)
        config.base_model_name_or_path = None  # PEFT puts the model's path there, and would warn of it
        with torch.device("meta" if meta else "cpu"):
            model = get_peft_model(model, config)
        for parameter in (each for each in model.parameters() if each.requires_grad and trainable):
            parameter.data = parameter.data.float()  # or saved copies of bf16 or fp16 layers would be rounded
        wanted = get_peft_model_state_dict(model, save_embedding_layers=False)
        begins = [".score."] * new_head + ["trainable_tokens_delta"] * bool(trainable and new_ids)
        if missing := [key for key in wanted if key not in saved and not any(part in key for part in begins)]:
            raise UserError(
                f"{folder}: the adapter lacks {missing[0]}. Give a whole one, or retrain with `snakemake -R`."
            )
        if not meta:
            for key in wanted.keys() & saved.keys() if new_ids else ():
                if ".lora_" not in key and len(saved[key]) < len(wanted[key]):  # the new tokens' rows come last
                    saved[key] = torch.cat((saved[key].to(wanted[key]), wanted[key][len(saved[key]) :]))
            set_peft_model_state_dict(model, wanted | saved)
    except (torch.OutOfMemoryError, UserError):
        raise
    except Exception as error:
        raise cannot_load(f"the adapter in {folder}", error) from error
    return replace(base, model=model)


def _tensors(folder: Path, meta: bool) -> dict[str, torch.Tensor]:
    from peft import load_peft_weights

    if not meta or not (file := folder / "adapter_model.safetensors").is_file():
        return load_peft_weights(str(folder), "cpu")
    with safe_open(file, "pt") as saved:
        return {name: torch.empty(saved.get_slice(name).get_shape(), device="meta") for name in saved.offset_keys()}


def _rows(base: LoadedModel, config: Any, saved: dict[str, torch.Tensor]) -> int:
    """Return how many tokens the adapter was trained with, as far as it shows."""
    indices = config.trainable_token_indices or []
    listed = [each for some in indices.values() for each in some] if isinstance(indices, dict) else indices
    copies = (f"{PREFIX}{name}{part}.weight" for name in vocabulary.tables(base) for part in ("", ".base_layer"))
    return max([max(listed, default=0) + 1, *(len(saved[key]) for key in copies if key in saved)])
