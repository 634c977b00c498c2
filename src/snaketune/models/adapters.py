"""Adds a LoRA adapter that reaches what it was asked to reach, and merges one back."""

import copy
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from transformers.pytorch_utils import Conv1D

from snaketune.errors import UserError, first_line
from snaketune.models import quantization, vocabulary
from snaketune.models.loaded import LoadedModel
from snaketune.models.types import LanguageModel
from snaketune.terminal import say
from snaketune.upstream import peft_targets

NOT_FOR_BARE_WEIGHTS = ("lora_dropout", "lora_bias", "use_dora", "fan_in_fan_out")
"""PEFT adapts experts as weights and not as layers, and these settings need a layer."""


def add(
    base: LoadedModel, settings: dict[str, Any], new_stop_id: int | None = None, new_ids: Sequence[int] = ()
) -> LoadedModel:
    """Add a LoRA adapter to the layers that text reaches.

    LoRA cannot reach a token's rows, so those of `new_ids` are trained themselves, as is that of `new_stop_id`, a stop
    token that the base does not end on.
    """
    model = base.model
    scores = hasattr(model, "score")
    head = model.score if scores else model.get_output_embeddings()
    settings = {"target_modules": "all-linear"} | settings
    kind = {"task_type": "SEQ_CLS" if scores else "CAUSAL_LM"}
    try:
        _check(base, head, settings)
        stops = (
            []
            if new_stop_id is None or settings.keys() & {"modules_to_save", "trainable_token_indices"}
            else [new_stop_id]
        )
        if new_ids:
            before = vocabulary.size(model)
            vocabulary.grow(base, max(new_ids) + 1)
            settings["trainable_token_indices"] = vocabulary.trained_rows(base, settings, [*new_ids, *stops], before)
        elif stops:
            tied = head.weight is model.get_input_embeddings().weight
            head_name = next(name for name, module in model.named_modules() if module is head)
            settings["trainable_token_indices"] = stops if tied else {head_name: stops}
        if whole := _without_linear_layers(base):
            settings["modules_to_save"] = [*settings.get("modules_to_save", ()), *whole]
        left_out = [name for name, _ in model.named_modules() if name in base.probe.unreached]
        if settings["target_modules"] == "all-linear" and (unfit := _unfit(base) + _tied(model)):
            say(f"LoRA cannot adapt this model's {', '.join(sorted({name.rpartition('.')[2] for name in unfit}))}")
            left_out += unfit
        if left_out:
            settings["exclude_modules"] = _excluding(left_out, settings.get("exclude_modules"), _namesakes(base))
        with torch.device("meta" if model.device.type == "meta" else "cpu"):
            adapted = get_peft_model(model, LoraConfig(**kind, **settings))
    except (ValueError, TypeError, re.error) as error:
        raise UserError(f"lora: PEFT refuses these settings: {first_line(error)}") from error
    if left_out and settings["target_modules"] == "all-linear":
        _name_targets(adapted, model)
    base.freeze_unreached()
    return replace(base, model=adapted)


def _without_linear_layers(base: LoadedModel) -> list[str]:
    """Name the projectors that are to train, and that LoRA cannot reach."""
    projectors = (name for name in base.sight.modules.projector if not base.probe.misses(name))
    layers = {name: base.model.get_submodule(name).modules() for name in projectors}
    return [name for name, own in layers.items() if not any(isinstance(each, torch.nn.Linear) for each in own)]


def _check(base: LoadedModel, head: torch.nn.Module, settings: dict[str, Any]) -> None:
    """Refuse settings that name no layer, or one that LoRA cannot adapt. PEFT would pass over most of them."""
    model = base.model
    modules = dict(model.named_modules())
    text = {name: module for name, module in modules.items() if not base.probe.misses(name)}
    linear = [name for name, m in text.items() if isinstance(m, torch.nn.Linear | Conv1D) and m is not head]
    unfit = {*_unfit(base), *_tied(model)}
    choices = ", ".join(sorted({name.rpartition(".")[2] for name in linear if name not in unfit}))
    converted = peft_targets.for_stacked_experts(LoraConfig(**copy.deepcopy(settings)), model)
    bare = sorted(converted.target_parameters or ())
    for key in ("target_modules", "exclude_modules", "modules_to_save"):
        wanted = settings.get(key) or []
        for pattern in [wanted] if isinstance(wanted, str) else wanted:
            rule = pattern if isinstance(wanted, str) else rf"(.*\.)?{re.escape(pattern)}"
            matched = [name for name in modules if re.fullmatch(rule, name)]
            taken = (
                converted.target_modules != wanted
                if isinstance(wanted, str)
                else pattern not in converted.target_modules
            )
            if not matched and pattern != "all-linear" and not (key == "target_modules" and bare and taken):
                raise UserError(f"lora.{key}: '{pattern}' matches no layer. List some of: {choices}.")
            if key == "target_modules" and any(modules[name] is head for name in matched):
                raise UserError(f"lora.{key}: '{pattern}' is the output layer. Put it in `modules_to_save` instead.")
            if key == "target_modules" and unfit.intersection(matched) and not settings.get("exclude_modules"):
                raise UserError(f"lora.{key}: '{pattern}' is a layer that LoRA cannot adapt. List some of: {choices}.")
            if key != "exclude_modules" and matched and not text.keys() & matched:
                say(f"warning: lora.{key}: '{pattern}' matches only layers that text never reaches, which do not train")
    weights = [name for name, _ in model.named_parameters()]
    adapted = [each for each in bare if any(f".{name}".endswith(f".{each}") for name in weights)]
    if adapted and (setting := next((name for name in NOT_FOR_BARE_WEIGHTS if settings.get(name)), None)):
        raise UserError(
            f"lora.{setting}: PEFT cannot apply it to this model's stacked weights ({', '.join(adapted)}). "
            f"Remove it, or set `target_modules` to some of: {choices}."
        )


@torch.no_grad()
def _unfit(base: LoadedModel) -> list[str]:
    """Return the linear layers that PEFT refuses, and those that do more than a product, such as some routers."""

    def fits(name: str, layer: torch.nn.Linear) -> bool:
        if peft_targets.refuses_layer(base.model, name):
            return False
        if type(layer).forward is torch.nn.Linear.forward or hasattr(layer.weight, "quant_state"):
            return True
        try:
            return layer(layer.weight.new_zeros(3, layer.in_features)).shape == (3, layer.out_features)
        except (ValueError, RuntimeError, AttributeError, TypeError):
            return False

    text = ((name, layer) for name, layer in base.model.named_modules() if not base.probe.misses(name))
    return [name for name, layer in text if isinstance(layer, torch.nn.Linear) and not fits(name, layer)]


def _tied(model: LanguageModel) -> list[str]:
    """Return the linear layers that share a weight, as in Zamba. Their adapters could not each be merged into it."""
    layers = {name: each for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)}
    owners = Counter(id(layer.weight) for layer in layers.values())
    return [name for name, layer in layers.items() if owners[id(layer.weight)] > 1]


def _namesakes(base: LoadedModel) -> list[str]:
    """Return patterns for the text's numbered blocks, where PEFT may shorten a vision encoder's `mlp.0` to `0`."""
    numbered = [(name, layer) for name, layer in base.model.named_modules() if name.rpartition(".")[2].isdigit()]
    if not any(isinstance(layer, torch.nn.Linear) and base.probe.misses(name) for name, layer in numbered):
        return []
    blocks = {name.rpartition(".")[0] for name, layer in numbered if any(layer.children())}
    return [rf"{re.escape(name)}\.\d+" for name in sorted(blocks) if not base.probe.misses(name)]


def _excluding(left_out: Sequence[str], given: str | list[str] | None, others: Sequence[str]) -> str:
    """Return one pattern for what the user excludes and what text does not reach."""
    theirs = [given] if isinstance(given, str) else [rf"(.*\.)?{re.escape(name)}" for name in given or ()]
    return "|".join([*theirs, *others, *(rf"{re.escape(part)}(\..*)?" for part in left_out)])


def _name_targets(adapted: PeftModel, model: LanguageModel) -> None:
    """List only the adapted layers in the adapter's config. A server refuses one that names a vision encoder's."""
    config, names = adapted.peft_config["default"], adapted.base_model.targeted_module_names
    short = copy.copy(config)
    short.target_modules = {name.rpartition(".")[2] for name in names}
    matched = {name for name, _ in model.named_modules() if peft_targets.is_target(short, name)}
    config.target_modules = short.target_modules if matched == set(names) else set(names)


def leave_casts_to_autocast(model: LanguageModel) -> None:
    """Stop PEFT from casting each layer's input to fp32. Autocast would cast it back, and keep a copy for each."""
    for module in model.modules():
        if hasattr(module, "cast_input_dtype_enabled"):
            vars(module)["cast_input_dtype_enabled"] = False


def merged(loaded: LoadedModel) -> LoadedModel:
    """Return a plain fp32 model that computes what the adapter does.

    A 4-bit layer is first expanded to the very weights that the adapter was trained on. Merging into the 4-bit
    weights would round the update away, and merging into the original base would fit it to other weights.
    """
    model = loaded.model
    if tied := [name for name in _tied(model.get_base_model()) if name.endswith(".base_layer")]:
        raise UserError(
            f"The adapter cannot be merged, since {tied[0].removesuffix('.base_layer')} shares its weight with another "
            "layer. Release it with `adapter: true`, or train it again without `lora.target_modules`."
        )
    if quantization.are_in(model.get_base_model()):
        config, state = model.peft_config["default"], get_peft_model_state_dict(model, save_embedding_layers=False)
        base = LoadedModel(model.unload(), loaded.probe)
        quantization.expand(base, torch.float32)
        model = get_peft_model(base.model, config)
        set_peft_model_state_dict(model, state)
    return replace(loaded, model=model.merge_and_unload(safe_merge=True))
