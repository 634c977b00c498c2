"""Counts a model's parameters from its config, for the memory estimate. It loads no weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from snaketune.compute.images.inputs import require_support
from snaketune.config.images import ImageParts
from snaketune.config.references import NOT_FOR_ADAPTERS, ONLY_FOR_ADAPTERS, QAT_NOT_FOR_ADAPTERS
from snaketune.errors import UserError
from snaketune.hub import pins
from snaketune.models import adapters, loading
from snaketune.models.probe import within
from snaketune.models.resolved import ResolvedModel
from snaketune.training import train_only, vision_size
from snaketune.training.qat import FakeQuantizer
from snaketune.training.vision_size import VisionSize

NF4_BYTES = 0.516


@dataclass(frozen=True)
class ModelSize:
    config: Any
    """Of its text part."""
    parameters: int
    in_linear_layers: int
    trainable: int
    largest: int
    has_adapter: bool
    norms: int
    """In a layer, over the hidden size."""
    head_norms: bool
    vision: VisionSize = VisionSize()
    frozen_by_name: int = 0
    """Those that would train but for `train_only`."""

    def frozen_bytes(self, itemsize: int, quantized: bool) -> float:
        """Count the bytes of all its weights, where those that are not in 4 bits have `itemsize`."""
        packed = self.in_linear_layers if quantized else 0
        return (self.parameters - packed) * itemsize + packed * NF4_BYTES


def measure(
    base: Path,
    lora: dict[str, Any] | None,
    trust_remote_code: bool,
    images: ImageParts | None = None,
    trained: ResolvedModel | None = None,
) -> ModelSize:
    """Build the model without tensors and count. That also proves that the adapter's settings reach its layers.

    `images` says what trains, where the rows have any. The settings of the model that is `trained` are proved too.
    """
    empty = loading.empty(base, trust_remote_code, images or "none")
    model, whole, vision = empty.model, empty.sight.modules.whole, VisionSize()
    if images:
        require_support(model)
        own = sum(each.numel() for name, each in model.named_parameters() if within(name, whole))
        vision = vision_size.measure(model.config, own)
    config, sizes = model.config.get_text_config(), [parameter.numel() for parameter in model.parameters()]
    ends = {
        id(layer.weight): layer.weight.numel()
        for layer in (*model.modules(), model.get_output_embeddings())
        if isinstance(layer, torch.nn.Embedding)
        or (layer is model.get_output_embeddings() and hasattr(layer, "weight"))
    }
    text = [name for name, _ in model.named_modules() if not empty.probe.misses(name) and not within(name, whole)]
    norms = [name for name in text if name.endswith("norm") and ".layers.0." in name]
    of_heads = [name for name in norms if name.endswith(("q_norm", "k_norm", "v_norm"))]
    if lora is not None:
        model = adapters.add(empty, lora | {"init_lora_weights": False}).model
    unrestricted = _trainable(model)
    if trained:
        _require_fitting_adapter(model, trained, lora is not None)
        train_only.freeze_the_rest(model, trained)
        if trained.spec.qat:
            FakeQuantizer(empty, trained)
    counts = sum(sizes), sum(sizes) - sum(ends.values()), _trainable(model), max(sizes)
    of_norms = max(2, len(norms) - len(of_heads)), bool(of_heads)
    return ModelSize(config, *counts, lora is not None, *of_norms, vision, unrestricted - _trainable(model))


def _trainable(model: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)


def _require_fitting_adapter(model: torch.nn.Module, trained: ResolvedModel, has_adapter: bool) -> None:
    """Refuse what the config alone cannot, since a base may be an adapter."""
    spec, at = trained.spec, f"models.{trained.name}"
    if spec.train_only and has_adapter:
        raise UserError(f"{at}.train_only: {NOT_FOR_ADAPTERS}")
    if spec.qat and has_adapter:
        raise UserError(f"{at}.qat: {QAT_NOT_FOR_ADAPTERS}")
    if spec.loraplus_lr_ratio and not has_adapter:
        raise UserError(f"{at}.loraplus_lr_ratio: {ONLY_FOR_ADAPTERS}")
    if spec.loraplus_lr_ratio and any(".lora_embedding_" in name for name, _ in model.named_parameters()):
        raise UserError(
            f"{at}.loraplus_lr_ratio: has no rate for LoRA on embeddings. "
            "Take them out of `lora.target_modules`, or remove it."
        )


def measure_frozen(model: ResolvedModel) -> ModelSize:
    """Measure a teacher, a reward model or a judge by its base."""
    return measure(pins.base_folder(model.base, weights=False), None, model.trusts_code)
