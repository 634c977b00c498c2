"""Turns ids that have images into a model's own inputs: for a padded batch, and for a tree."""

import inspect
from typing import Any

import numpy as np
import torch

from snaketune.compute.images import features
from snaketune.compute.images.encoder import GRID, Entry, ImageEncoder
from snaketune.errors import UserError
from snaketune.models import output_layers
from snaketune.models.hardware import to_device
from snaketune.models.loaded import Sight
from snaketune.models.types import LanguageModel
from snaketune.tokens import image_ids
from snaketune.tokens.image_processor import ImageProcessor
from snaketune.tokens.tree import Tree

ENCODED = "mm_encoder_outputs"
"""The argument by which transformers' models take features in place of pixels."""


def require_support(model: LanguageModel) -> None:
    """Stop unless the model's class takes encoded images, in the places of its image tokens."""
    if ENCODED not in inspect.signature(type(model).forward).parameters:
        raise UserError(f"{type(model).__name__} takes no encoded images in place of its tokens. Use another base.")


class ImageInputs:
    """One model's inputs for sequences with images."""

    def __init__(self, model: LanguageModel, sight: Sight) -> None:
        require_support(model)
        assert sight.processor
        self.processor, self.decoder = ImageProcessor(sight.processor), output_layers.decoder(model)
        self.encoder = ImageEncoder(model, sight, self.processor)
        self.taken = inspect.signature(type(model).forward).parameters
        self.rope_index: Any = getattr(self.decoder, "get_rope_index", None)
        self.grids: dict[str, torch.Tensor] = {}
        """Of the last tree's images, where positions have several axes."""
        self.neutral = getattr(model.config.get_text_config(), "pad_token_id", None) or 0

    def for_batch(self, ids: np.ndarray, as_pixels: bool = False) -> dict[str, Any]:
        """Return the inputs for rows of ids. `as_pixels` leaves all to the model, as a trial's reference does."""
        types = [name for name in self.taken if name.endswith("token_type_ids")]
        arrays = {"input_ids": self._own_ids(ids)} | dict.fromkeys(types, (ids >= image_ids.IMAGE).astype(np.int64))
        inputs = {name: to_device(values, self.encoder.device) for name, values in arrays.items()}
        if as_pixels:
            return inputs | self.encoder.inputs(list(map(image_ids.names_in, ids)))
        entries = self._entries(ids)
        if GRID in entries[0]:
            inputs[GRID] = torch.cat([entry[GRID] for entry in entries]).to(self.encoder.device)
        return inputs | _encoded(entries)

    def for_tree(self, tree: Tree) -> dict[str, Any]:
        """Return the decoder's inputs for a tree. Each image in it is whole, and has one entry for all its rows."""
        entries, positions = self._entries(tree.ids), tree.positions[None]
        if self.rope_index and GRID in entries[0]:
            self.grids = {name: each[GRID] for name, each in zip(image_ids.names_in(tree.ids), entries, strict=True)}
            paths = np.split(tree.paths, np.cumsum([length for _, length in tree.segments])[:-1])
            along = (self._positions(tree.ids[path]) for path in paths)
            own = [each[..., -count:] for each, (count, _) in zip(along, tree.segments, strict=True)]
            axes = max(map(len, own))
            positions = np.concatenate([np.broadcast_to(each, (axes, *each.shape[1:])) for each in own], -1)
        inputs = {"input_ids": self._own_ids(tree.ids)[None], "position_ids": positions}
        return {name: to_device(values, self.encoder.device) for name, values in inputs.items()} | _encoded(entries)

    def shift(self, prompt: np.ndarray) -> int:
        """Return by how much the positions after a prompt of the last tree exceed its length. Images may take fewer."""
        return int(self._positions(prompt).max()) + 1 - len(prompt) if self.grids else 0

    def _entries(self, ids: np.ndarray) -> list[Entry]:
        found = self.encoder.encode(names := image_ids.names_in(ids))
        return [found[name] for name in names]

    def _own_ids(self, ids: np.ndarray) -> np.ndarray:
        """An image token that the model has written itself has no features, and so is read as padding."""
        token = self.processor.token_id
        return np.where(ids >= image_ids.IMAGE, token, np.where(ids == token, self.neutral, ids)).astype(np.int64)

    def _positions(self, ids: np.ndarray) -> np.ndarray:
        """Return a sequence's positions as (axes, 1, tokens), by the model's own rule."""
        if not (names := image_ids.names_in(ids)):
            return np.arange(len(ids))[None, None]
        given = {
            "input_ids": torch.from_numpy(self._own_ids(ids))[None],
            "mm_token_type_ids": torch.from_numpy(ids >= image_ids.IMAGE).long()[None],
            GRID: torch.cat([self.grids[name] for name in names]),
        }
        taken = inspect.signature(self.rope_index).parameters
        return self.rope_index(**{name: value for name, value in given.items() if name in taken})[0].numpy()


def _encoded(entries: list[Entry]) -> dict[str, Any]:
    return {ENCODED: {"image": features.joined([entry["features"] for entry in entries])}}
