"""Quantization-aware training: linear layers compute with rounded values, and their weights stay unrounded."""

from functools import partial

import torch
from torch.utils.checkpoint import checkpoint

from snaketune.compute import experts, patching
from snaketune.compute.fake_quantization import FORMATS, rounded
from snaketune.errors import UserError
from snaketune.models.loaded import LoadedModel
from snaketune.models.probe import within
from snaketune.models.resolved import ResolvedModel
from snaketune.terminal import count, say


class FakeQuantizer:
    """Rounds the language model's linear layers, but for the output layer."""

    def __init__(self, loaded: LoadedModel, resolved: ResolvedModel) -> None:
        """Raise if they cannot all be rounded. The model need not have weights."""
        assert resolved.spec.qat
        self.spec, self.at, model = resolved.spec.qat, f"models.{resolved.name}.qat", loaded.model
        if experts.has_experts(model.config):
            raise UserError(f"{self.at}: the weights of a mixture of experts are not rounded. Remove it.")
        output = model.score if resolved.is_reward_model and hasattr(model, "score") else model.get_output_embeddings()
        self.layers = {
            layer: name
            for name, layer in model.named_modules()
            if isinstance(layer, torch.nn.Linear) and layer is not output
            if not loaded.probe.misses(name) and not within(name, loaded.sight.modules.whole)
        }
        if not self.layers:
            raise UserError(f"{self.at}: the base has no plain linear layers to round. Remove it.")
        for layer, name in self.layers.items():
            self._require_fit(layer, name)
        self.unused: set[torch.nn.Linear] | None = None
        """The layers that have not yet computed with rounded values. None until the rounding begins."""

    def _require_fit(self, layer: torch.nn.Linear, name: str) -> None:
        if type(layer).forward is not torch.nn.Linear.forward:
            raise UserError(f"{self.at}: only plain linear layers are rounded, and {name} is none. Remove it.")
        if layer.in_features % (group := self.spec.group):
            fix = "Set a `group_size` that divides it" if self.spec.format == "w4a8" else "Remove it"
            raise UserError(f"{self.at}: the {layer.in_features} inputs of {name} make no groups of {group}. {fix}.")

    def begin_if_due(self, steps_made: int) -> None:
        """The backward pass rounds again, so that no rounded copy is kept."""
        if self.unused is None and steps_made >= self.spec.after_steps:
            self.unused = set(self.layers)
            again = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)
            patching.replace({layer: partial(again, self._product, layer) for layer in self.layers})
            say(f"rounding {count(len(self.layers), 'linear layer')} to {self.spec.format}")

    def _product(self, layer: torch.nn.Linear, inputs: torch.Tensor) -> torch.Tensor:
        if self.unused:
            self.unused.discard(layer)
        (weights, activations), group = FORMATS[self.spec.format], self.spec.group
        operands = rounded(inputs, activations, group), rounded(layer.weight, weights, group)
        return torch.nn.functional.linear(*operands, layer.bias)

    def require_used(self) -> None:
        """After a step's passes, stop if the model's code went round a layer and read its weight."""
        if self.unused:
            name = min(self.layers[layer] for layer in self.unused)
            raise UserError(f"{self.at}: this base computes {name} in a way that cannot be rounded. Remove it.")
