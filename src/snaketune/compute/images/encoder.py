"""Gives each image's features, and runs no part of the model on it twice while that part is frozen.

With all frozen, the features are cached. Where the projector changes, its inputs are, and it alone runs again.
Each image is encoded by itself and in the precision of the products, so its entry is the same whoever made it.
"""

import hashlib
import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any

import torch

from snaketune.compute.images import features
from snaketune.compute.images.cache import EncodingCache
from snaketune.compute.images.features import Features
from snaketune.data.images import files, pixels
from snaketune.errors import UserError
from snaketune.models.hardware import product_dtype
from snaketune.models.loaded import Sight
from snaketune.models.probe import within
from snaketune.models.types import LanguageModel
from snaketune.system import hashes
from snaketune.terminal import say
from snaketune.tokens.image_processor import ImageProcessor

GRID = "image_grid_thw"
"""The processor's output from which positions in three dimensions are made."""

Entry = dict[str, Any]
"""An image's `features`, its `GRID`, and for a projector that changes its `calls` and the `sources` of the features."""


class ImageEncoder:
    def __init__(self, model: LanguageModel, sight: Sight, processor: ImageProcessor) -> None:
        self.model, self.modules, self.processor, self.changing = model, sight.modules, processor, sight.changing
        self.owner: Any = model if hasattr(model, "get_image_features") else model.base_model
        self.caches: dict[torch.dtype, EncodingCache] = {}
        self.latest: dict[str, Entry] = {}
        """Of the images that are in no dataset, those of the last pass."""

    @property
    def device(self) -> torch.device:
        return self.model.get_input_embeddings().weight.device

    def encode(self, names: list[str]) -> dict[str, Entry]:
        """Return the entry of each distinct image, on the device. What trains gets gradients through the features."""
        names, dtype = list(dict.fromkeys(names)), product_dtype(self.model.get_input_embeddings().weight)
        if self.changing == "all":
            return {name: self._run(name) for name in names}
        if dtype not in self.caches:
            self.caches[dtype] = EncodingCache(self._key(dtype))
        cache, passing = self.caches[dtype], set(filter(files.is_passing, names))
        found = {name: entry for name in names if (entry := self.latest.get(name) or cache.get(name))}
        if missing := [name for name in names if name not in found]:
            with self._frozen_in(dtype):
                for name in missing:
                    found[name] = features.mapped(self._recorded(name), lambda each: each.to("cpu", copy=True))
                    if name not in passing:
                        cache.put(name, found[name])
        self.latest = {name: found[name] for name in passing}
        if self.changing == "projector" and not all(entry["sources"] for entry in found.values()):
            say("this model's projector cannot run apart from its encoder, so images are encoded at each use")
            self.changing = "all"
            return self.encode(names)
        # A projector's inputs were made under autocast, in which a GPU's norms give fp32 whatever the weights are in.
        with self._autocast(dtype):
            return {name: self._restored(found[name]) for name in names}

    def inputs(self, images: list[list[str]]) -> dict[str, Any]:
        """Return the processor's tensors for some rows' images, on the device."""
        made = self.processor.tensors([[pixels.decoded(files.read(name)) for name in row] for row in images])
        if any(
            not torch.equal(made[name] == 1, made["input_ids"] == self.processor.token_id) for name in self._types(made)
        ):
            raise UserError(
                f"{type(self.model).__name__} marks an image's tokens in a way of its own. Use another base."
            )
        text = ("input_ids", "attention_mask", *(name for name in made if name.endswith("token_type_ids")))
        return {name: features.mapped(made[name], self._moved) for name in made if name not in text}

    def _types(self, made: dict[str, Any]) -> list[str]:
        taken = inspect.signature(self.model.forward).parameters
        return [name for name in made if name.endswith("token_type_ids") and name in taken]

    def _moved(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.pin_memory().to(self.device, non_blocking=True) if self.device.type == "cuda" else tensor

    def _run(self, name: str) -> Entry:
        inputs, taken = self.inputs([[name]]), inspect.signature(self.owner.get_image_features).parameters
        output = self.owner.get_image_features(**{key: inputs[key] for key in inputs if key in taken}, return_dict=True)
        return {"features": features.taken(output)} | ({GRID: inputs[GRID].cpu()} if GRID in inputs else {})

    def _recorded(self, name: str) -> Entry:
        """Encode an image, and note what each projector was given and which of the features it made."""
        calls, outputs = list[Any](), list[Any]()

        def note(projector: str, _: Any, arguments: Any, keywords: Any, output: Any) -> None:
            calls.append([projector, arguments, keywords])
            outputs.append(output.flatten() if isinstance(output, torch.Tensor) else None)

        def refuse(layer: str, *_: Any) -> None:
            raise UserError(
                f"{type(self.model).__name__} encodes an image with {layer}, which reads text too. Use another base."
            )

        with ExitStack() as hooks:
            for path, module in self.model.named_modules():
                if path in self._projectors and self.changing == "projector":
                    hooks.enter_context(module.register_forward_hook(partial(note, path), with_kwargs=True))
                elif not within(path, self.modules.whole) and any(True for _ in module.parameters(recurse=False)):
                    hooks.enter_context(module.register_forward_pre_hook(partial(refuse, path)))
            entry = self._run(name)
        if self.changing != "projector":
            return entry
        sources = [
            next((n for n, made in enumerate(outputs) if made is not None and torch.equal(made, each.flatten())), None)
            for each in features.tensors(entry["features"])
        ]
        return entry | ({"sources": []} if None in sources else {"sources": sources, "calls": calls})

    @cached_property
    def _projectors(self) -> list[str]:
        """The modules that are called, where a projector is a list of them."""
        modules = {name: self.model.get_submodule(name) for name in self.modules.projector}
        lists = {name: len(each) for name, each in modules.items() if isinstance(each, torch.nn.ModuleList)}
        return [*(modules.keys() - lists), *(f"{name}.{at}" for name, count in lists.items() for at in range(count))]

    def _restored(self, entry: Entry) -> Entry:
        if self.changing != "projector":
            return entry | {"features": features.mapped(entry["features"], self._moved)}
        calls = features.mapped(entry["calls"], self._moved)
        outputs = [self.model.get_submodule(path)(*arguments, **keywords) for path, arguments, keywords in calls]
        sources = iter(entry["sources"])
        made: Features = features.mapped(entry["features"], lambda like: outputs[next(sources)].reshape(like.shape))
        return entry | {"features": made}

    def _frozen(self) -> dict[str, torch.nn.Parameter]:
        changing = self.modules.trained(self.changing)
        weights = self.model.named_parameters()
        return {name: each for name, each in weights if within(name, self.modules.whole) and not within(name, changing)}

    def _key(self, dtype: torch.dtype) -> str:
        digest = hashlib.sha256()
        buffers = [each for name, each in self.model.named_buffers() if within(name, self.modules.whole)]
        for weight in (*self._frozen().values(), *buffers):
            digest.update(weight.detach().to("cpu", dtype).flatten().view(torch.uint8).numpy().data)
        config = self.model.config.to_dict()
        settings = {name: value for name, value in config.items() if "vision" in name or "projector" in name}
        vision = {name: value for name, value in settings.pop("vision_config", {}).items() if name != "dtype"}
        parts = [type(self.model).__name__, settings, vision, self.processor.key, self.changing]
        return hashes.of_value([digest.hexdigest(), str(dtype), self.device.type, *parts])[:32]

    def _autocast(self, dtype: torch.dtype, cache: bool | None = None) -> torch.autocast:
        is_half = dtype != torch.float32
        return torch.autocast(self.device.type, dtype if is_half else None, is_half, cache_enabled=cache)

    @contextmanager
    def _frozen_in(self, dtype: torch.dtype) -> Iterator[None]:
        """Run in evaluation mode, with the frozen weights in `dtype`."""
        floats = filter(torch.is_floating_point, self._frozen().values())  # the others are packed in 4 bits
        weights = {each: each.data for each in floats if each.dtype != dtype}
        training = [module for module in self.model.modules() if module.training]
        try:
            for weight, values in weights.items():
                weight.data = values.to(dtype)
            self.model.eval()
            # Autocast would keep its copy of a projector's weight, which has no gradient here, for the passes to come.
            with torch.no_grad(), self._autocast(dtype, cache=False):
                yield
        finally:
            for weight, values in weights.items():
                weight.data = values
            for module in training:
                module.training = True
