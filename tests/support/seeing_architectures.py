"""A tiny model of each image-text class, with its family's processor at the defaults and a tokenizer to suit it."""

import inspect
import re
from pathlib import Path

import architectures
import numpy as np
import tiny
import transformers
from transformers.models.auto import image_processing_auto, modeling_auto, processing_auto

from snaketune.system.files import read_json, write_json
from snaketune.upstream import transformers_processors

NAMES = sorted(set(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values()))
KIN = {"glm4v_moe": "glm4v", "glm_ocr": "glm4v", "qwen3_vl_moe": "qwen3_vl", "cosmos3_omni": "qwen3_vl"}
"""Types that the Hub's models give another's processor."""
SMALL = {"shortest_edge": 56 * 56, "longest_edge": 112 * 112}
"""Areas, for the processors that scale by them."""


def save(folder, name):
    """Return the processor too. It raises whatever keeps transformers from building one of them."""
    config, folder = architectures.config_of(name), Path(folder)
    sizes = (getattr(getattr(config, "vision_config", None), each, None) for each in ("patch_size", "image_size"))
    if all(isinstance(each, int) for each in sizes) and not hasattr(config, "image_grid_pinpoints"):
        config.vision_config.image_size = config.vision_config.patch_size * 16  # which any pooling divides
    kind = KIN.get(config.model_type, config.model_type)
    if not (part := image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES[kind].get("pil")):
        raise ImportError("its image processor needs torchvision")
    model = architectures.model(name, config)
    whole = transformers_processors.processor_class(processing_auto.PROCESSOR_MAPPING_NAMES[kind])
    source = "".join(inspect.getsource(each) for each in whole.__mro__[:-3] or [whole])
    roles = set(re.findall(r"tokenizer\.(\w+_token)(?:_id)?\b", source)) - {"eos_token", "bos_token", "pad_token"}
    roles |= set(re.findall(r"""getattr\(tokenizer, ["'](\w+_token)["']""", source))
    named = {role: f"<{role}>" for role in sorted(roles)}
    spelt = dict.fromkeys(re.findall(r"""["'](<[\w|/-]+>|\[[A-Z_]+\])["']""", source))
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([*named.values(), *spelt], special_tokens=True)
    tokenizer.save_pretrained(folder)
    saved = read_json(folder / "tokenizer_config.json")
    write_json(folder / "tokenizer_config.json", saved | named | {"model_specific_special_tokens": named})

    write_json(
        folder / "preprocessor_config.json",
        _sizes(getattr(transformers, part), config) | {"image_processor_type": part.removesuffix("Pil")},
    )
    write_json(folder / "processor_config.json", _settings(whole, config) | {"processor_class": whole.__name__})
    parts = (each.from_pretrained(folder) for each in (transformers.AutoImageProcessor, transformers.AutoTokenizer))
    processor = transformers_processors.for_images_alone(whole, folder, *parts)
    _name_tokens(model, processor)
    model.save_pretrained(folder)
    return processor


def _sizes(part, config):
    """Those that must agree with the encoder."""
    eye, usual = getattr(config, "vision_config", None), getattr(part, "size", None) or {}
    edge, found = getattr(eye, "image_size", None), {}
    if isinstance(patch := getattr(eye, "patch_size", None), int) and isinstance(getattr(part, "patch_size", 0), int):
        found |= {"patch_size": patch} if hasattr(part, "patch_size") else {}
    if hasattr(part, "merge_size") and usual.keys() == SMALL.keys():
        return found | {"size": SMALL}
    if isinstance(edge, int) and hasattr(part, "max_image_size"):
        return {"size": {"longest_edge": edge}, "max_image_size": {"longest_edge": edge}, "do_image_splitting": False}
    if isinstance(edge, int) and usual.keys() in ({"height", "width"}, {"shortest_edge"}):
        found["size"] = dict.fromkeys(usual, edge)
        found |= {"crop_size": {"height": edge, "width": edge}} if getattr(part, "crop_size", None) else {}
    return found


def _settings(whole, config):
    eye, taken = getattr(config, "vision_config", None), inspect.signature(whole.__init__).parameters
    edge, patch = getattr(eye, "image_size", None), getattr(eye, "patch_size", None)
    merged = getattr(config, "scale_factor", None)
    shuffled = (ratio := getattr(config, "downsample_ratio", None)) and int(
        np.ravel(edge)[0] // np.ravel(patch)[0] * ratio
    ) ** 2
    values = {
        "patch_size": patch,
        "spatial_merge_size": getattr(config, "spatial_merge_size", None),
        "vision_feature_select_strategy": getattr(config, "vision_feature_select_strategy", None),
        "num_additional_image_tokens": int(getattr(eye, "model_type", "") == "clip_vision_model"),
        "image_seq_length": getattr(config, "mm_tokens_per_image", None) or shuffled,
        "num_image_tokens": isinstance(edge, int) and isinstance(patch, int) and (edge // patch) ** 2 or None,
        "image_seq_len": merged and (edge // patch // merged) ** 2,
    }
    return {name: value for name, value in values.items() if name in taken and value is not None}


def _name_tokens(model, processor):
    """Give the config the ids that the processor writes."""
    config, tokenizer = model.config, processor.tokenizer
    for key in [key for key in config.to_dict() if re.fullmatch(r".*_token_(id|index)", key)]:
        role = re.sub("_(id|index)$", "", key)
        if role not in ("eos_token", "bos_token", "pad_token") and (token := getattr(processor, role, None)):
            setattr(config, key, tokenizer.convert_tokens_to_ids(str(token)))
