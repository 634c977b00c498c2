"""Loads a model whole, or fails. Nothing is ever put in the place of a part that is missing."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    GenerationConfig,
    PreTrainedConfig,
)

from snaketune.config.images import ImageParts
from snaketune.errors import UserError, first_line
from snaketune.hub import pins
from snaketune.models import adapter_files, classes, image_parts, output_layers, probe, quantization, vocabulary
from snaketune.models.hardware import Hardware
from snaketune.models.loaded import LoadedModel, Sight
from snaketune.models.resolved import MERGED_START, ResolvedModel
from snaketune.models.types import LanguageModel
from snaketune.system.files import read_json
from snaketune.terminal import say
from snaketune.tokens.image_processor import ProcessorFiles
from snaketune.tokens.loading import cannot_load, load_tokenizer
from snaketune.upstream import bitsandbytes_layers

_PROBED: dict[tuple[type, str], probe.ProbeResult] = {}
"""By a model's class and config."""


@dataclass(frozen=True)
class Weights:
    """Where a model's files are, and how to load them."""

    folder: Path
    adapter: Path | None = None
    quantized: bool = False
    trust_remote_code: bool = False
    reward_model: bool = False
    new_ids: tuple[int, ...] = ()
    """Tokens that the weights may lack. They get rows, which an adapter that trains then holds."""
    processor: ProcessorFiles | None = None
    """In place of the one that lies with the weights."""
    trains_images: ImageParts = "none"
    """These parts are not frozen."""
    tuned_projector: bool = False
    """Other models have its vision encoder, and a projector of their own."""

    @property
    def processor_files(self) -> ProcessorFiles:
        return self.processor or ProcessorFiles(self.folder, self.adapter, None, self.trust_remote_code)


def base_weights(model: ResolvedModel, download: bool = True) -> Weights:
    """Locate the base at the top of a model's line of parents. Without `download`, the folder may hold no tensors."""
    folder, adapter = pins.base_folder(model.base, download), pins.adapter_folder(model.base, download)
    return Weights(folder, adapter, False, model.trusts_code, processor=_resized(model))


def _resized(model: ResolvedModel) -> ProcessorFiles | None:
    return model.processor_files() if model.max_image_tokens else None


def trained_weights(model: ResolvedModel) -> Weights:
    """Locate the result of a model's training, and the weights that its adapter lies on."""
    own = Weights(model.folder, None, model.quantized, model.trusts_code, model.is_reward_model)
    own = replace(own, tuned_projector=model.spec.images.train == "projector")
    if model.owner is None:
        return replace(own, folder=base_weights(model).folder, adapter=model.folder) if pins.below(model.base) else own
    below = _start_of(model.owner)
    return replace(
        own, folder=model.owner.folder / MERGED_START if below.adapter else below.folder, adapter=model.folder
    )


def starting_weights(model: ResolvedModel) -> Weights:
    """Locate what a model's training starts from: its parent's result, or its base."""
    return replace(_start_of(model), trust_remote_code=model.trusts_code, processor=_resized(model))


def _start_of(model: ResolvedModel) -> Weights:
    return trained_weights(model.parent) if model.parent else base_weights(model)


def empty(folder: Path, trust_remote_code: bool, trains_images: ImageParts = "none") -> LoadedModel:
    """Build what `load` would give, on the meta device and from the config alone."""
    config = classes.config_of(folder, trust_remote_code)
    shape = _empty(folder, classes.choices(folder, config)[0], config, trust_remote_code)
    loaded = _seeing(shape.model.requires_grad_(True), shape.probe, Weights(folder, trains_images=trains_images))
    loaded.freeze_unreached()
    return loaded


def _seeing(model: LanguageModel, probed: probe.ProbeResult, weights: Weights) -> LoadedModel:
    """Add how the model reads images. The parts that are to train count as reached."""
    modules, parts = image_parts.find(model, probed), weights.trains_images
    if parts != "none" and not modules.trained(parts):
        lacks = "projector that is known by its name" if modules.whole else "vision encoder"
        raise UserError(f"images.train: {type(model).__name__} has no {lacks}. Remove this, or choose other parts.")
    changing = "projector" if parts == "none" and weights.tuned_projector else parts
    sight = Sight(weights.processor_files, modules, changing)
    return LoadedModel(model, probed.reaching(model, modules.trained(parts)), sight)


def _empty(
    folder: Path, auto: Any, config: PreTrainedConfig, trust_remote_code: bool, dtype: torch.dtype = torch.float32
) -> LoadedModel:
    build = partial(classes.bare, auto, config, trust_remote_code)
    try:
        model = build(dtype)
    except Exception as error:
        if "trust_remote_code" in str(error) or isinstance(error, OSError):
            raise cannot_load(f"the model in {folder}", error) from error
        fix = "Install what it names" if isinstance(error, ImportError) else "Mend that file, or use another base"
        cause = first_line(error)[:200].rstrip(".:")
        raise UserError(f"cannot build the model that {folder / 'config.json'} describes: {cause}. {fix}.") from error
    if (key := (type(model), config.to_json_string())) not in _PROBED:
        try:
            _PROBED[key] = probe.find(build)
        except probe.Unfit as error:
            raise UserError(f"{folder}: {type(model).__name__} {error}. Give a causal language model.") from error
        except Exception as error:
            cause = first_line(error)[:200].rstrip(".")
            if auto not in (AutoModelForCausalLM, AutoModelForSequenceClassification):
                raise UserError(
                    f"{folder}: {type(model).__name__} does not run on text alone ({cause}). Use another base."
                ) from error
            say(f"{type(model).__name__} fails a trial without weights ({cause}), so all of it is taken to read text")
            _PROBED[key] = probe.ProbeResult()
    if attention := _PROBED[key].attention:
        model = build(dtype, attn_implementation=attention)
    loaded = LoadedModel(model, _PROBED[key])
    loaded.freeze_unreached()
    return loaded


def load(
    weights: Weights, hardware: Hardware, dtype: torch.dtype, trainable_adapter: bool = False, **head: Any
) -> LoadedModel:
    """Load a model in evaluation mode, with what text does not reach frozen.

    Its generation config is empty but for its stop tokens: only snaketune decides decoding. On the meta device no
    weight is read, and buffers have no values either.
    `head`, a `pad_token_id`, makes a language model a reward model, whose score layer starts at random.
    """
    config, autos = _config_and_classes(weights, head)
    scores = weights.reward_model or bool(head)
    excused = "score." if scores and (head or weights.adapter) else "\0"
    for auto in autos:
        shape = _empty(weights.folder, auto, config, weights.trust_remote_code, dtype)
        last = auto is autos[-1]
        if not last and weights.adapter and not adapter_files.fits(weights.adapter, shape.model):
            continue  # it was made for the class that holds the text alone
        model, missing = _read(weights, auto, config, shape, hardware, dtype)
        missing = sorted(key for key in missing if not key.startswith(excused))
        if last or not missing or not all(map(shape.probe.misses, missing)):
            break
        say(f"{weights.folder} lacks its vision or audio encoder's weights, so it is loaded as a model of text alone")
    if scores and not hasattr(model, "score"):
        raise UserError(f"{weights.folder}: {type(model).__name__} has no `score` layer. Use another base for rewards.")
    if missing:
        raise UserError(
            f"{weights.folder}: lacks weights that would be left random: {', '.join(missing[:3])}"
            f"{', ...' if len(missing) > 3 else ''}. Give a whole causal language model."
        )
    model.generation_config = GenerationConfig(eos_token_id=stop_ids(weights.folder) or None)
    bitsandbytes_layers.disable_cpu_repacking(model)
    loaded = _seeing(model, shape.probe, weights)
    if weights.adapter:
        loaded = adapter_files.attach(loaded, weights.adapter, trainable_adapter, bool(head), weights.new_ids)
    else:
        vocabulary.grow(loaded, max(weights.new_ids, default=0) + 1)
    loaded.freeze_unreached()
    loaded.model.eval()
    return loaded


def _config_and_classes(weights: Weights, head: dict[str, Any]) -> tuple[PreTrainedConfig, list[Any]]:
    if not weights.reward_model and not head:
        config = classes.config_of(weights.folder, weights.trust_remote_code)
        return config, classes.choices(weights.folder, config)
    if weights.reward_model and weights.adapter:  # the model below may name no padding token, or another
        head = {"pad_token_id": load_tokenizer(weights.adapter, weights.trust_remote_code).pad_token_id}
    config = classes.config_of(weights.folder, weights.trust_remote_code, num_labels=1)
    for part in (config, config.get_text_config()):
        part.update(head)
    auto = AutoModelForSequenceClassification
    own_code = getattr(config, "auto_map", None) or {}
    if type(config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING and auto.__name__ not in own_code:
        raise UserError(
            f"{weights.folder}: transformers has no class that scores with a '{config.model_type}' model. "
            "Use another base for rewards."
        )
    return config, [auto]


def _read(
    weights: Weights, auto: Any, config: PreTrainedConfig, shape: LoadedModel, hardware: Hardware, dtype: torch.dtype
) -> tuple[LanguageModel, list[str]]:
    """Return the model, and the names of the weights that its files lack."""
    packing = getattr(config, "quantization_config", None)
    if packing and hardware.device.type == "meta":  # unpacking needs the values, and gives these plain layers
        return shape.model, []
    options: dict[str, Any] = {"generation_config": GenerationConfig()} if shape.model.can_generate() else {}
    if packing and packing.get("load_in_4bit"):
        config.quantization_config = packing | {"bnb_4bit_compute_dtype": str(dtype).removeprefix("torch.")}
    elif packing and weights.quantized:
        raise UserError(f"{weights.folder}: is already quantized, as {packing.get('quant_method')}. Remove `quantize`.")
    elif weights.quantized:
        options["quantization_config"] = quantization.settings(shape, dtype)
    try:
        model, report = auto.from_pretrained(
            weights.folder,
            config=config,
            dtype=dtype,
            device_map={"": hardware.device},
            trust_remote_code=weights.trust_remote_code,
            use_kernels=False,
            attn_implementation=shape.probe.attention,
            output_loading_info=True,
            **options,
        )
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise cannot_load(f"the model in {weights.folder}", error) from error
    for parameter in model.parameters() if packing else ():  # a quantized checkpoint's come in the type of its files
        if parameter.dtype in (torch.bfloat16, torch.float16) and not hasattr(parameter, "quant_state"):
            parameter.data = parameter.data.to(dtype)
    return output_layers.expose_output_layer(model), report["missing_keys"]


def stop_ids(folder: Path) -> list[int]:
    """Return the tokens on which a saved model says that it stops."""
    found: list[int] = []
    for path in (folder / "generation_config.json", folder / "config.json"):
        ids = read_json(path).get("eos_token_id") if path.is_file() else None
        found += ids if isinstance(ids, list) else [] if ids is None else [ids]
    return list(dict.fromkeys(found))


def stops_of(weights: Weights) -> list[int]:
    """Return the stop tokens of these weights. An adapter that names none has its base's."""
    return (stop_ids(weights.adapter) if weights.adapter else []) or stop_ids(weights.folder)
