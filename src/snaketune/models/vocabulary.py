"""Adds rows to the embeddings and the output layer, for tokens that the base did not have."""

from collections.abc import Sequence
from typing import Any

import torch

from snaketune.errors import UserError
from snaketune.models.loaded import LoadedModel
from snaketune.models.types import LanguageModel

SPREAD = 0.1
"""A new row's distance from the mean row, as a share of the old rows' own: enough to tell new tokens apart."""


def size(model: LanguageModel) -> int:
    """Return the number of tokens that the model has rows for."""
    return len(model.get_input_embeddings().weight)


def tables(loaded: LoadedModel) -> dict[str, torch.nn.Module]:
    """Return each layer that holds a row for every token. Some models have a second embedding, for inner layers."""
    model = loaded.model
    head, rows = model.get_output_embeddings(), size(model)
    return {
        name: module
        for name, module in model.named_modules()
        if module is head or (isinstance(module, torch.nn.Embedding) and module.num_embeddings == rows)
        if not loaded.probe.misses(name) and "position" not in name
    }


@torch.no_grad()
def grow(loaded: LoadedModel, rows: int) -> None:
    """Give the tables at least so many rows.

    New rows start near the mean one, so that no new token is likely and the old ones keep their probabilities. They
    depend on the weights alone: every process, resume and reference model gets the same.
    """
    model = loaded.model
    if rows <= (before := size(model)):
        return
    grown, device = tables(loaded), model.get_input_embeddings().weight.device
    with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        model.resize_token_embeddings(rows, mean_resizing=False)
    weights = {id(each): each for name in grown for each in model.get_submodule(name).parameters(recurse=False)}
    draw = torch.Generator().manual_seed(0)
    for weight in (each for each in weights.values() if not each.is_meta):
        known = weight[: before : max(1, before // 4096)].float().cpu()
        noise = torch.randn(len(weight) - before, *weight.shape[1:], generator=draw) * (weight.dim() > 1)
        weight[before:] = (known.mean(0) + SPREAD * known.std(0) * noise).to(weight)


def trained_rows(loaded: LoadedModel, lora: dict[str, Any], ids: Sequence[int], before: int) -> Any:
    """Return PEFT's `trainable_token_indices`: those of `lora`, then `ids`, in each table that it does not save whole.

    Every row grown since the model had `before` is among them, or it would be random wherever the adapter is loaded.
    """
    model = loaded.model
    layers, given, embedding = tables(loaded), lora.get("trainable_token_indices") or {}, model.get_input_embeddings()
    first = next(name for name, layer in layers.items() if layer is embedding)
    given = dict(given) if isinstance(given, dict) else {first: given}
    whole = {name for name in layers if name.endswith(tuple(lora.get("modules_to_save") or ()))}
    followers = {name for name, layer in layers.items() if name != first and layer.weight is embedding.weight}
    if followers and whole & {first, *followers}:
        if not lora.get("ensure_weight_tying") and not whole >= {first, *followers}:
            raise UserError(
                "lora.modules_to_save: the embedding and the output layer are tied, and new tokens need both trained. "
                "List both of them, or neither."
            )
        whole |= {first, *followers}
    new = sorted({*ids, *range(before, size(model))})
    for name in [name for name in layers if name not in whole | followers]:  # PEFT itself ties the rows of a follower
        key = next((key for key in given if name.endswith(key)), _short(name, model))
        given[key] = list(dict.fromkeys([*given.get(key, ()), *new]))
    return given or None


def _short(name: str, model: LanguageModel) -> str:
    """Return the shortest ending that names this layer alone."""
    parts, others = name.split("."), [other for other, _ in model.named_modules() if other != name]
    endings = (".".join(parts[start:]) for start in reversed(range(len(parts))))
    return next((ending for ending in endings if not any(other.endswith(ending) for other in others)), name)
