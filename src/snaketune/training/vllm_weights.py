"""The weights that TRL sends to vLLM, with an adapter's trained token rows written into their tables.

TRL merges LoRA's layers only. It would send those rows under PEFT's own names, which no model of vLLM has.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from snaketune.errors import UserError
from snaketune.models import classes, vocabulary
from snaketune.models.loading import Weights

PART = ".token_adapter"
Named = tuple[str, torch.Tensor]


def require_rows(name: str, model: Any, start: Weights) -> None:
    """vLLM builds its model from the base's files."""
    if vocabulary.size(model) > classes.config_of(start.folder, start.trust_remote_code).get_text_config().vocab_size:
        raise UserError(
            f"models.{name}.train.use_vllm: the model has more tokens than the weights that vLLM starts from. "
            "Remove this, or add the tokens in a parent that trains without `lora:`."
        )


def install(generation: Any) -> None:
    """`generation` is the trainer's `VLLMGeneration`."""
    sent = generation._iter_named_params
    generation._iter_named_params = lambda: _with_rows(sent(), generation.model)


def _with_rows(sent: Iterable[Named], model: Any) -> Iterator[Named]:
    """A table comes just before its rows."""
    adapters = {name.removeprefix("base_model.model."): each for name, each in model.named_modules() if PART in name}
    tables = {}
    for name, tensor in sent:
        layer, found, rest = name.partition(PART)
        if not found:
            yield name, tensor
        elif rest == ".weight":
            tables[layer] = tensor
        elif rest == ".trainable_tokens_delta.default":
            table, ids = tables.pop(layer), torch.tensor(adapters[layer + PART].token_indices["default"])
            yield f"{layer}.weight", table.index_copy(0, ids.to(table.device), tensor.to(table))
        elif not rest.startswith(".trainable_tokens_"):
            yield layer + rest, tensor
