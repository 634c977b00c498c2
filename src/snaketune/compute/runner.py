"""A model, with all that snaketune knows about running it. None of that is kept on the model itself."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from transformers import PreTrainedConfig

from snaketune.compute import fast_paths, fused, mixers, patching, rope_scaling
from snaketune.compute.attention import layouts
from snaketune.compute.cpu import in_place
from snaketune.compute.images.inputs import ImageInputs
from snaketune.models import output_layers
from snaketune.models.hardware import to_device
from snaketune.models.loaded import LoadedModel
from snaketune.models.probe import within
from snaketune.models.types import unwrapped
from snaketune.upstream import transformers_models


class PassInputs(NamedTuple):
    """What hooks inside the model need to know of the latest pass. It lasts through that pass's backward pass."""

    laid_out: bool = False
    """Attention goes through a layout of snaketune's, and not through the model's own."""
    positions: torch.Tensor | None = None
    long: torch.Tensor | None = None
    """The tokens of rows that are long enough for other rotary frequencies."""
    paths: mixers.Paths | None = None


class ModelRunner:
    """Holds a model for `forward`, `no_grad` and the generation engine. Make one for a model, once it has its adapter.

    It begins on the model's own forward pass. `self_check.enable_fast_paths` turns on what is right for the model.
    """

    def __init__(self, loaded: LoadedModel) -> None:
        self.model, self.probe, self.output_head = loaded.model, loaded.probe, loaded.output_head
        self.sight = loaded.sight
        self.inner = unwrapped(self.model)
        """The transformers model, inside any wrapper of PEFT's."""
        self.decoder = output_layers.decoder(self.inner)
        self.shares_prefixes = False
        self.pads = True
        """False for a model whose numbers change with the padding after a row."""
        self.mixers: list[torch.nn.Module] | None = None
        """Its recurrent and convolution layers. None until `forward.enable_trees` has prepared the model."""
        self.buffers: in_place.Buffers | None = None
        self.verdicts: dict[str, bool] = {}
        """Of the fast paths that `proved` has tried."""
        self.latest = PassInputs()
        self._unfused: patching.Forwards = {}
        self.tree_obstacle: str | None = None
        """Why it cannot take a tree, as only its images have shown."""
        holders = {name: each.config for name, each in self.inner.named_modules() if hasattr(each, "config")}
        configs = {id(config): config for config in holders.values()}
        of_text = {id(each) for name, each in holders.items() if not within(name, self.sight.modules.whole)}
        self._own_attention = [
            (config, transformers_models.attention_implementation(config), id(config) in of_text)
            for config in configs.values()
            if isinstance(config, PreTrainedConfig)
        ]
        if above := rope_scaling.threshold(self.inner.config):
            rope_scaling.install(self.inner, above, lambda: self.latest.long)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Keep the model in evaluation mode within this block."""
        was_training = self.model.training
        self.model.eval()
        try:
            yield
        finally:
            self.model.train(was_training)

    @cached_property
    def images(self) -> ImageInputs:
        return ImageInputs(self.inner, self.sight)

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def is_sharded(self) -> bool:
        """Whether FSDP holds the model's weights."""
        return hasattr(self.model, "reshard")

    def on_device(self, values: np.ndarray) -> torch.Tensor:
        """Copy an array to the model's device, without waiting for work that is queued there."""
        return to_device(values, self.device)

    def begin_pass(self, inputs: PassInputs) -> None:
        """Tell the hooks of the next pass, and switch the model's attention if it takes the other kind."""
        if inputs.laid_out != self.latest.laid_out:
            for config, own, reads_text in self._own_attention:
                name = layouts.NAME if inputs.laid_out and reads_text else own
                transformers_models.set_attention_implementation(config, name)
        self.latest = inputs

    @contextmanager
    def running(self, inputs: PassInputs) -> Iterator[None]:
        """Begin a pass, and afterwards leave the rotary frequencies to transformers again, as `generate` needs."""
        self.begin_pass(inputs)
        try:
            yield
        finally:
            self.latest = self.latest._replace(long=None)

    @property
    def is_fused(self) -> bool:
        return bool(self._unfused)

    def fuse(self, wanted: bool = True) -> None:
        """Put the fused operators in, or take them out."""
        if wanted and not self.is_fused:
            self._unfused = patching.replace(fused.forwards(self.model))
        elif not wanted:
            patching.replace(self._unfused)
            self._unfused = {}

    def proved(self, name: str, trial: Callable[[], None]) -> bool:
        """Return whether a fast path is right for this model. The trial runs once, and a failure is reported."""
        if name not in self.verdicts:
            if reason := fast_paths.failure(trial):
                fast_paths.drop(name, reason)
                fast_paths.taken.pop(name, None)
            self.verdicts[name] = not reason
        return self.verdicts[name]
