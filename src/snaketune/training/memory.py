"""Estimates a run's peak memory from the model's shape, and chooses the settings that fit. It loads no weights.

docs/performance.md states the method and how close it comes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from snaketune.compute import batching, divergence, head, self_check
from snaketune.config.hub import ADAPTER_CONFIG
from snaketune.config.resources import GpuResources
from snaketune.errors import UserError
from snaketune.hub import pins
from snaketune.models import loading, shapes
from snaketune.models.hardware import Hardware
from snaketune.models.resolved import ResolvedModel
from snaketune.system.files import read_json
from snaketune.terminal import size
from snaketune.tokens import tree
from snaketune.tokens.order import Schedule
from snaketune.tokens.store import TokenRows
from snaketune.training import model_size, teachers
from snaketune.training.activations import Load, PassShape
from snaketune.training.method import method_class
from snaketune.training.model_size import NF4_BYTES, ModelSize

RUNTIME = 0.8e9
"""Python and the libraries; on a GPU, its context and the kernels' workspaces."""
PASS_SIZES = {"cpu": (768, 512, 256), "cuda": (16384, 8192, 4096, 2048, 1024, 512)}
"""Tried in turn. On a CPU, passes beyond the first size are no faster."""
EXPERTS_PASS_SIZES = (3072, 1536)
"""Tried before those on a CPU: a pass reads every expert, and each sees only a few of its tokens."""
USABLE = 0.92


@dataclass(frozen=True)
class Estimate:
    """The peak memory of a run on one GPU, or on the CPU, under some settings."""

    shape: ModelSize
    hardware: Hardware
    quantized: bool
    optimizer: str
    shards: int
    longest: int
    padded_rows: int
    """Rows in a padded batch, or 0 for trees."""
    step_tokens: int
    tokens_per_pass: int = 0
    checkpointing: bool = False
    half_weights: bool = False
    """Trained weights and gradients are bf16, with stochastic rounding."""
    others: float = 0
    """Bytes of a reference model, reward models and the cache for generating."""
    replicas: int = 1
    """Copies of the model. DDP keeps a second set of gradients to send."""
    dropout: bool = False
    known_load: Load | None = None
    """Where the run's own steps were read."""
    teacher: ModelSize | None = None
    teacher_quantized: bool = False
    trains_encoder: bool = False
    takes_adapter: bool = True
    """False where a setting is for full fine-tuning alone."""

    @property
    def adapter(self) -> bool:
        return self.shape.has_adapter

    @property
    def parts(self) -> dict[str, float]:
        shape, half, on_gpu = self.shape, self.hardware.dtype.itemsize, self.hardware.device.type == "cuda"
        frozen = shape.frozen_bytes(half, self.quantized) if self.adapter else 0
        if self.quantized and not on_gpu:  # the file that was quantized stays mapped into memory
            frozen += 2 * shape.in_linear_layers
        trained = 2 if self.half_weights else 4
        frozen += 0 if self.adapter else trained * (shape.parameters - shape.trainable)
        cast = min(shape.trainable + shape.frozen_by_name, shape.in_linear_layers)
        copies: float = 0 if half == trained else half * cast
        if self.shards > 1:  # the embeddings and two layers are gathered at a time
            gathered = shape.parameters - shape.in_linear_layers
            copies = half * (gathered + 2 * shape.in_linear_layers / len(shapes.layers(shape.config)))
            copies += (NF4_BYTES - 0.5) * shape.in_linear_layers * self.quantized  # the scales are not sharded
        # An embedding's optimizer state stays in fp32, and a rounded update needs the largest tensor twice.
        optimizer = (
            6 * shape.largest * ("8bit" in self.optimizer and not self.adapter) + 8 * shape.largest * self.half_weights
        )
        activations, gradients = self._activations(), trained * shape.trainable / self.shards
        sent = gradients * (self.replicas > 1 and self.shards == 1)
        if on_gpu and self._is_one_pass:
            gradients = max(0, gradients - 0.9 * activations)  # they take the place of the activations, as those go
        return {
            "weights": (frozen + trained * shape.trainable) / self.shards + copies,
            # A tied embedding gets two gradients in each pass before they are added to the step's.
            "gradients": gradients + sent + (0 if self.adapter else 2 * trained * shape.largest),
            "optimizer": _optimizer_bytes(self.optimizer) * shape.trainable / self.shards + optimizer,
            "activations": activations,
            **({"vision encoder": self._vision()} if shape.vision.parameters else {}),
            **({"other models and cache": self.others} if self.others else {}),
            **({"teacher": self._teacher(self.teacher)} if self.teacher else {}),
            "runtime": RUNTIME,
        }

    @property
    def total(self) -> float:
        return sum(self.parts.values())

    @property
    def fits(self) -> bool:
        return self.total <= USABLE * self.hardware.memory

    @property
    def _limit(self) -> int:
        return tree.pass_limit(self.tokens_per_pass, self.longest)

    @property
    def _load(self) -> Load:
        return self.known_load or Load(*[self.step_tokens] * 3)

    @property
    def _is_one_pass(self) -> bool:
        if self.padded_rows:
            return self.step_tokens <= self.padded_rows * self.longest
        if batching.rules_for(self.shape.config).padded:
            return self.step_tokens <= self._limit
        return self._load.nodes <= self._limit and self._load.tokens <= tree.REACH * self._limit

    def _activations(self) -> float:
        half = self.hardware.dtype.itemsize
        held = PassShape(
            self.shape.config,
            on_gpu=self.hardware.device.type == "cuda",
            half=half,
            residual=half if self.adapter or self.half_weights else 4,
            adapter=self.adapter,
            dropout=self.dropout,
            norms=self.shape.norms,
            head_norms=self.shape.head_norms,
            flash=self.hardware.dtype == torch.bfloat16,
            checkpointing=self.checkpointing,
        )
        if self.padded_rows:
            return held.padded(self.padded_rows, self.longest, self._load)
        return held.on_a_tree(self._limit, self._load)

    def _vision(self) -> float:
        """Its activations, for one row's images or in training a pass's; and its weights where they are held again."""
        vision, half = self.shape.vision, self.hardware.dtype.itemsize
        in_a_pass = self.padded_rows * self.longest or min(self._limit, self._load.nodes)
        tokens = in_a_pass if self.trains_encoder else self.longest
        again = 4 if self.shards > 1 else half * (not self.adapter and not self.trains_encoder)
        return vision.bytes(tokens, half, self.trains_encoder, self.checkpointing) + again * vision.parameters

    def _teacher(self, shape: ModelSize) -> float:
        """Its weights, whole on each GPU; what it leaves for the student's pass; the slices that are compared.

        Its own pass keeps a layer at a time, and ends before the student's begins.
        """
        half, words, layers = self.hardware.dtype.itemsize, shape.config.vocab_size, shapes.layers(shape.config)
        tokens = self.padded_rows * self.longest or min(self._limit, self._load.nodes)
        targets = min(self._load.targets, tokens if self.padded_rows else tree.REACH * tokens)
        layer = max(4 * each.hidden + 2 * each.queries + 2 * each.keys + 3 * each.inner for each in layers)
        passing = half * tokens * (layer + words * bool(self.padded_rows))
        left = targets * (4 * words if self.padded_rows else half * layers[-1].hidden)
        compared = 4 * divergence.SLICES_HELD * min(targets * words, head.LOGITS_AT_ONCE)
        weights = shape.frozen_bytes(half, self.teacher_quantized)
        return weights + left + compared + max(0, passing - self._activations())

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {size(amount)}" for name, amount in self.parts.items())
        return f"about {size(self.total)} of {size(self.hardware.memory)} ({parts})"

    def layout(self, resources: GpuResources) -> str:
        """Say how the run's processes hold the model."""
        ranks = f"{resources.processes} processes" + (f" on {resources.nodes} nodes" if resources.nodes > 1 else "")
        if self.shards == 1:
            return f"{ranks}, each with a copy of the model"
        return f"{ranks}, with the model in {self.shards} shards" + " on each node" * (self.replicas > 1)

    def remedies(self) -> str:
        """Name the least drastic settings that would fit, each added to those before it."""
        adapted = replace(self.shape, trainable=self.shape.in_linear_layers // 100, has_adapter=True)
        shorter = max(256, 1 << (self.longest - 1).bit_length() - 1)
        roundable = not (self.adapter or self.half_weights or self.shards > 1) and self.hardware.dtype == torch.bfloat16
        takes_8_bits = not (self.adapter or "8bit" in self.optimizer or self.shards > 1)
        options: list[tuple[str, bool, dict[str, Any]]] = [
            ("train.activation_checkpointing: true", not self.checkpointing, {"checkpointing": True}),
            ("tokens_per_pass: 512", self.tokens_per_pass > 512 and not self.padded_rows, {"tokens_per_pass": 512}),
            ("train.per_device_train_batch_size: 1", self.padded_rows > 1, {"padded_rows": 1}),
            ("train.optim: adamw_8bit", takes_8_bits, {"optimizer": "8bit"}),
            ("stochastic_rounding: true", roundable, {"half_weights": True}),
            ("lora: {r: 16}", self.takes_adapter and not self.adapter, {"shape": adapted, "half_weights": False}),
            ("quantize: nf4", self.takes_adapter and not self.quantized, {"quantized": True}),
            (f"train.max_length: {shorter}", shorter < self.longest, {"longest": shorter}),
        ]
        trial, needed = self, []
        for words, applies, change in options:
            if applies:
                trial = replace(trial, **change)
                needed.append(f"`{words}`")
                # If the estimate said that it fits and it did not, ask for a quarter less.
                if trial.fits and (not self.fits or trial.total < 0.75 * self.total):
                    return f"With {' and '.join(needed)} it needs about {size(trial.total)}."
        return (
            f"Even with {', '.join(needed) or 'these settings'} it needs {size(trial.total)}: use more or larger GPUs."
        )


def _optimizer_bytes(name: str) -> float:
    states = (
        0 if name in ("sgd", "adafactor") else 1 if any(part in name for part in ("lion", "rmsprop", "adagrad")) else 2
    )
    return states * (1.02 if "8bit" in name else 4)


def estimate_run(
    resolved: ResolvedModel, rows: TokenRows, hardware: Hardware, share: bool = True, shards: int | None = None
) -> Estimate:
    """Estimate a run on its own rows. Unless `shards` is given, FSDP shards within a node if that fits well."""
    model, base = resolved.spec, loading.base_weights(resolved, download=False).folder
    if model.stochastic_rounding and hardware.dtype == torch.float16:
        raise UserError(
            f"models.{resolved.name}.stochastic_rounding: needs bf16, which {hardware.name} lacks. Remove it."
        )
    if resolved.teacher:
        teachers.require_room(resolved, resolved.teacher)
    method = method_class(model)
    # On a CPU every pass is full.
    load = method.heaviest_step(Schedule(rows, model, resolved.seed)) if hardware.device.type == "cuda" else None
    longest, per_row, asked = method.longest_unit(model, rows), method.units_per_row(rows), model.resources
    with_shards = partial(estimate, resolved, base, longest, hardware, per_row, share, load)
    if shards or not asked.is_sharded:
        return with_shards(shards or 1)
    # Only gradients then cross the network, but that is not worth computing activations twice.
    if asked.nodes > 1 and asked.gpu > 1 and (within := with_shards(asked.gpu)).fits:
        return within if within.checkpointing <= (across := with_shards(asked.processes)).checkpointing else across
    return with_shards(asked.processes)


def estimate(
    resolved: ResolvedModel,
    base: Path,
    longest: int,
    hardware: Hardware,
    per_row: int = 1,
    share: bool = True,
    load: Load | None = None,
    shards: int = 1,
) -> Estimate:
    """Estimate a run with the largest passes that fit, and activation checkpointing only if none does.

    It depends on the device's whole memory, never on what is free, so that a resumed run repeats the same arithmetic.
    """
    model, lora = resolved.spec, resolved.owner.spec.lora if resolved.owner else None
    if lora is None and (given := pins.adapter_folder(resolved.base, weights=False)):
        lora = {
            key: value for key, value in read_json(given / ADAPTER_CONFIG).items() if key in ("r", "target_modules")
        }
    if lora and model.method_spec.has_score_head:  # the shape is a language model's, and a score layer is always saved
        lora = lora | {"modules_to_save": [each for each in lora.get("modules_to_save", []) if each != "score"]}
    has_images = (resolved.tokens / "train.images").exists()
    if model.images.train != "none" and not has_images:
        raise UserError(f"models.{resolved.name}.images.train: no training row has an image. Remove it.")
    shape = model_size.measure(base, lora, resolved.trusts_code, model.images.train if has_images else None, resolved)
    teacher = resolved.teacher
    teaching = model_size.measure_frozen(teacher) if teacher else None
    obstacles = (self_check.obstacle(each.config) for each in (shape, teaching) if each)
    padded = not (share and model.share_prefixes) or any(obstacles)
    start = Estimate(
        shape,
        hardware,
        quantized=resolved.quantized,
        optimizer=model.setting("optim"),
        shards=shards,
        replicas=model.resources.processes // shards,
        dropout=bool(lora and lora.get("lora_dropout")),
        # Rows with other rotary frequencies share nothing with the rest.
        known_load=None if batching.rules_for(shape.config).long_above else load,
        longest=longest,
        padded_rows=model.setting("per_device_train_batch_size") if padded else 0,
        step_tokens=longest * model.batch * per_row,
        half_weights=model.stochastic_rounding and lora is None,
        others=method_class(model).extra_bytes(resolved, shape, longest, hardware, shards),
        teacher=teaching,
        trains_encoder=model.images.train == "all",
        teacher_quantized=bool(teacher and teacher.quantized),
        takes_adapter=not (model.qat or model.train_only),
    )
    sizes = [model.tokens_per_pass] if model.tokens_per_pass else PASS_SIZES[hardware.device.type]
    if hardware.device.type == "cpu" and not model.tokens_per_pass and shapes.layers(shape.config)[0].experts:
        sizes = (*EXPERTS_PASS_SIZES, *sizes)
    return fitted(start, sizes, model.setting("activation_checkpointing"))


def fitted(start: Estimate, sizes: Sequence[int], asked: bool | None = None) -> Estimate:
    """Try the sizes of pass in turn, for the first that fits. `asked` is the setting for activation checkpointing."""
    trials = [
        replace(start, checkpointing=checkpointing, tokens_per_pass=tokens)
        for checkpointing in ([False, True] if asked is None else [asked])
        for tokens in sizes
    ]
    return next((trial for trial in trials if trial.fits), trials[-1])
