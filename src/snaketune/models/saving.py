"""Saves a whole model as its base was laid out, with what the base holds beyond the weights of its class."""

import copy
import math
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import AutoConfig

from snaketune.models.types import LanguageModel
from snaketune.system.files import read_json
from snaketune.upstream import transformers_models

SIDE_FILES = ("*processor*.json", "*_config.json", "*.model")
"""What prepares images and audio, and the vocabulary that converters read."""
OURS = ("tokenizer_config.json", "generation_config.json", "adapter_config.json")
PROCESSORS_TEMPLATE = "chat_template.json"
FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}


def is_tied(model: LanguageModel) -> bool:
    """Return whether the output layer and the embeddings are one weight."""
    return getattr(model.get_output_embeddings(), "weight", None) is model.get_input_embeddings().weight


def is_text_part(model: LanguageModel, source: Path) -> bool:
    """Return whether the model is in a class that holds only the text's part of the checkpoint in `source`."""
    saved = read_json(source / "config.json")
    return "text_config" in saved and model.config.get_text_config() is model.config


def save(model: LanguageModel, folder: Path, state: dict[str, Any] | None = None, source: Path | None = None) -> None:
    """Save a whole model, with a config that is true of it and holds no training-only setting.

    `source` is the checkpoint that it came from. Those of its tensors that the model's class has no place for, such as
    a head that drafts tokens, are kept.
    """
    tied = is_tied(model)
    for config in (model.config, model.config.get_text_config()):
        config.use_cache, config.tie_word_embeddings = True, tied
    state = model.state_dict() if state is None else state
    find = model.get_parameter_or_buffer
    twins = {name for name, first in model.all_tied_weights_keys.items() if name in state and find(name) is find(first)}
    state = {name: value for name, value in state.items() if name not in twins}
    places = _places(source) if source and not hasattr(model, "score") else {}
    spare = _spare(model, places, source) if source and places else []
    if not source or not spare:
        model.save_pretrained(folder, state_dict=state)
        return
    published = transformers_models.in_checkpoint_layout(model, state)
    published = {name: value.contiguous() for name, value in published.items()}
    if (narrowed := is_text_part(model, source)) and not published.keys() <= places.keys():
        model.save_pretrained(folder, state_dict=state)
        return
    kept = {name: _read(places[name], name) for name in spare if name not in published}
    model.save_pretrained(folder, state_dict=published | kept, save_original_format=False)
    if narrowed:
        outer = AutoConfig.from_pretrained(source, dtype=model.dtype, tie_word_embeddings=tied)
        outer.text_config = copy.deepcopy(model.config)
        outer.text_config.architectures = None
        outer.save_pretrained(folder)


def _places(folder: Path) -> dict[str, Path]:
    """Return the file of each tensor of the checkpoint that transformers reads from this folder."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (file := folder / name).is_file():
            if file.suffix == ".bin":
                return dict.fromkeys(torch.load(file, "meta", weights_only=True), file)
            with safe_open(file, "pt") as tensors:
                return dict.fromkeys(tensors.keys(), file)
        if (index := folder / f"{name}.index.json").is_file():
            return {tensor: folder / part for tensor, part in read_json(index)["weight_map"].items()}
    return {}


def _floats(folder: Path) -> dict[str, tuple[int, torch.dtype]]:
    """Return the size and type of each tensor that is neither quantized nor whole numbers."""
    found: dict[str, tuple[int, Any]] = {}
    for file in sorted(set(_places(folder).values())):
        if file.suffix == ".bin":
            found |= {n: (t.numel(), t.dtype) for n, t in torch.load(file, "meta", weights_only=True).items()}
            continue
        with safe_open(file, "pt") as tensors:
            parts = {name: tensors.get_slice(name) for name in tensors.offset_keys()}
            found |= {n: (math.prod(t.get_shape()), FLOATS.get(t.get_dtype())) for n, t in parts.items()}
    return {name: each for name, each in found.items() if each[1] in FLOATS.values()}


def dtype_of(folder: Path) -> torch.dtype:
    """Return the dtype of most of a checkpoint's values. Its config may name none, or another."""
    tensors = _floats(folder).values()
    return max(FLOATS.values(), key=lambda dtype: sum(size for size, own in tensors if own == dtype))


def cast(model: LanguageModel, dtype: torch.dtype, base: Path) -> None:
    """Cast the model to `dtype`. What a bf16 or fp16 base keeps in fp32, such as a router's bias, stays so."""
    rename, half, draw = (
        transformers_models.tensor_renamer(model),
        dtype_of(base) != torch.float32,
        torch.Generator().manual_seed(0),
    )
    exact = {rename(name) for name, (_, own) in _floats(base).items() if half and own == torch.float32}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and name not in exact and tensor.dtype != dtype:
            by_chance = half and dtype != torch.float32
            tensor.data = _rounded(tensor.data, dtype, draw) if by_chance else tensor.data.to(dtype)
    for config in (model.config, *(getattr(model.config, name, None) for name in model.config.sub_configs)):
        if config is not None:
            config.dtype = dtype


def _rounded(values: torch.Tensor, dtype: torch.dtype, draw: torch.Generator) -> torch.Tensor:
    """Round stochastically. Nearest to a weight that moved a little is the base's own value."""
    parts = []
    for part in values.flatten().split(2**22):
        near = part.to(dtype)
        error = part - near
        far = torch.nextafter(near, torch.full_like(near, torch.inf).copysign(error.to(dtype)))
        chance = error / (far.float() - near.float())
        parts.append(torch.where(torch.rand(len(part), generator=draw) < chance, far, near))
    return torch.cat(parts).view(values.shape)


def _read(file: Path, name: str) -> torch.Tensor:
    if file.suffix == ".bin":
        return torch.load(file, "cpu", weights_only=True, mmap=True)[name].clone()
    with safe_open(file, "pt") as tensors:
        return tensors.get_tensor(name)


def _spare(model: LanguageModel, places: dict[str, Path], source: Path) -> list[str]:
    """Return the names that transformers' own renaming leads to no weight of the model."""
    state, rename = model.state_dict().keys(), transformers_models.tensor_renamer(model)
    # The scales of a quantized checkpoint lie beside its weights, and were used up in expanding those.
    packed = bool(read_json(source / "config.json").get("quantization_config"))
    layers = tuple({name.rpartition(".")[0] + "." for name in state}) if packed else ()

    def has_place(name: str) -> bool:
        renamed = rename(name)
        return name in state or renamed in state or renamed.startswith(layers)

    return [name for name in places if not has_place(name)]


def copy_side_files(source: Path, folder: Path) -> None:
    """Copy the processors' files and the like into a folder that already has its tokenizer. Nothing is replaced."""
    files = {file for pattern in SIDE_FILES for file in source.glob(pattern) if file.name not in OURS}
    files = {file for file in files if file.is_file() and "quant" not in file.name and not file.name.startswith(".")}
    if any(b'"auto_map"' in file.read_bytes() for file in files if file.suffix == ".json"):
        files |= set(source.glob("*.py"))
    # A processor prefers this file to the tokenizer's template, and so would undo a change of template.
    if (source / PROCESSORS_TEMPLATE).is_file() and _template(source) == _template(folder):
        files.add(source / PROCESSORS_TEMPLATE)
    for file in files:
        if not (folder / file.name).exists():
            shutil.copyfile(file, folder / file.name)


def _template(folder: Path) -> Any:
    if (file := folder / "chat_template.jinja").is_file():
        return file.read_text("utf-8")
    return read_json(file).get("chat_template") if (file := folder / OURS[0]).is_file() else None
