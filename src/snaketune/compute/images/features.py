"""What a model's `get_image_features` returns: tensors in lists that nest as each family likes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

LAYERED = "deepstack_features"
"""Qwen3-VL's further features, a list for each layer that gets some."""
FIELDS = ("pooler_output", LAYERED)

Features = dict[str, Any]


def taken(output: Any) -> Features:
    """Take from an encoder's output what the language model reads."""
    return {name: value for name in FIELDS if (value := getattr(output, name, None)) is not None}


def tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from tensors(each)


def mapped(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Change each of the `tensors`, in their order."""
    if isinstance(value, dict):
        return {key: mapped(each, change) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [mapped(each, change) for each in value]
    return change(value) if isinstance(value, torch.Tensor) else value


def joined(images: Sequence[Features]) -> Any:
    """Return the output that the encoder would give for all these images at once."""
    from transformers.modeling_outputs import BaseModelOutputWithPooling

    output = BaseModelOutputWithPooling(pooler_output=_one_after_another([each["pooler_output"] for each in images]))
    if LAYERED in images[0]:
        layers = zip(*(each[LAYERED] for each in images), strict=True)
        setattr(output, LAYERED, list(map(_one_after_another, layers)))
    return output


def _one_after_another(parts: Sequence[Any]) -> Any:
    return torch.cat(list(parts)) if isinstance(parts[0], torch.Tensor) else [each for part in parts for each in part]
