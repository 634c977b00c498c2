"""The model that a run trains: loaded, adapted, and saved in a form that plain transformers or PEFT loads."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from transformers import GenerationConfig, set_seed

from snaketune.config.hub import hub_model
from snaketune.errors import UserError
from snaketune.hub import pins
from snaketune.models import adapter_files, adapters, loading, quantization, saving
from snaketune.models.hardware import Hardware
from snaketune.models.loaded import LoadedModel
from snaketune.models.probe import within
from snaketune.models.resolved import MERGED_START, ResolvedModel
from snaketune.models.types import LanguageModel, unwrapped
from snaketune.system.files import discard, read_json
from snaketune.terminal import say
from snaketune.training import checkpoints, fsdp, train_only

SAMPLED = 1024
"""Values watched in each trainable tensor, to tell whether training moved it."""
START_SAMPLE = "start_sample.pt"
"""In a checkpoint: those values as the run began."""


class Trainee:
    """Where a run's model starts from, and how it is loaded and saved."""

    def __init__(self, resolved: ResolvedModel, stop_id: int, pad_id: int | None, work: Path) -> None:
        self.resolved, self.stop_id, self.work = resolved, stop_id, work
        self.name, self.owner = resolved.name, resolved.owner_name
        new_ids = read_json(resolved.tokens / "summary.json").get("added_token_ids", ())
        self.start = replace(loading.starting_weights(resolved), new_ids=tuple(new_ids))
        self.start = replace(self.start, processor=self.start.processor_files, trains_images=resolved.spec.images.train)
        self.stops = list(dict.fromkeys([stop_id, *loading.stops_of(self.start)]))
        self.merges_parent = self.owner == self.name and self.start.adapter is not None
        self.adapts = self.owner is not None or self.start.adapter is not None
        self.pad_id = pad_id
        if self.merges_parent and resolved.quantized:
            raise UserError(
                f"models.{self.name}.lora: the base's adapter would be rounded away in 4 bits. Remove `lora:`."
            )
        packing = read_json(self.start.folder / "config.json").get("quantization_config") or {}
        if (
            self.adapts
            and resolved.spec.resources.is_sharded
            and packing.get("load_in_4bit")
            and not self.merges_parent
        ):
            raise UserError(
                f"models.{self.name}.resources.strategy: FSDP cannot shard a base that was published in 4 bits. "
                "Name its original with `quantize: nf4`, or use ddp."
            )

    def merge_parent(self, hardware: Hardware) -> None:
        """Merge the parent's adapter into its weights, if a new adapter goes on top. They become part of the result."""
        if self.merges_parent and not (self.work / MERGED_START).exists():
            draft = self.work / "merging"
            discard(draft)
            parent = loading.load(replace(self.start, new_ids=()), hardware, torch.float32)
            saving.save(adapters.merged(parent).model, draft, source=self.start.folder)
            draft.rename(self.work / MERGED_START)

    def load(self, hardware: Hardware, checkpoint: Path | None) -> LoadedModel:
        """Load the model to train: from a checkpoint if that has the model's files, and else from its start.

        Weights that train are fp32, where small updates are not rounded away. Frozen ones need only bf16 or fp16.
        """
        scores, resumed = self.resolved.is_reward_model, checkpoint
        checkpoint = checkpoint if checkpoint and checkpoints.has_model(checkpoint) else None
        start = replace(self.start, reward_model=scores) if checkpoint else self.start
        head: dict[str, Any] = {"pad_token_id": self.pad_id} if scores and not start.reward_model else {}
        rounds = self.resolved.spec.stochastic_rounding and not self.adapts
        dtype = torch.bfloat16 if rounds else torch.float32
        set_seed(self.resolved.seed)
        if not self.adapts:
            loaded = loading.load(replace(start, folder=checkpoint or start.folder), hardware, dtype, **head)
            if quantization.are_in(loaded.model):  # a base that was published so
                quantization.expand(loaded, dtype)
            train_only.freeze_the_rest(loaded.model, self.resolved)
        else:
            weights = replace(start, quantized=self.resolved.quantized)
            if self.merges_parent:
                weights = replace(weights, folder=self.work / MERGED_START, adapter=None)
            adapter, continues = checkpoint or weights.adapter, weights.adapter and not checkpoint
            weights = replace(weights, adapter=adapter, new_ids=start.new_ids if continues else ())
            loaded = loading.load(weights, hardware, hardware.dtype, trainable_adapter=True, **head)
            if weights.adapter is None:
                known = scores or self.stop_id in loading.stop_ids(weights.folder)
                if not known:
                    say("the base never stops on this template's stop token, so that token's row trains too")
                set_seed(self.resolved.seed)
                lora = self.resolved.spec.lora or {}
                loaded = adapters.add(loaded, lora, None if known else self.stop_id, start.new_ids)
            self._name_base(loaded.model.peft_config["default"])
        model = loaded.model
        if resumed and (resumed / START_SAMPLE).is_file():
            _train_as_before(model, resumed)
        for parameter in trainable(model).values():
            parameter.data = parameter.data.to(dtype, copy=parameter.is_cpu)
        if scores:  # the layers below it may be frozen in bf16 or fp16
            unwrapped(model).score.register_forward_pre_hook(lambda _, inputs: inputs[0].to(dtype))
        if not trainable(model):
            raise UserError(f"models.{self.name}: no weight would be trained. Check `lora:`.")
        parts = loaded.sight.modules.trained(self.start.trains_images)
        if parts and not any(within(n, parts) and p.requires_grad for n, p in unwrapped(model).named_parameters()):
            raise UserError(
                f"models.{self.name}.images.train: the adapter reaches no layer of those parts. Leave out "
                "`lora.target_modules` or add theirs; to add to a continued adapter, give this model a `lora:`."
            )
        unwrapped(model).generation_config = GenerationConfig(eos_token_id=self.stops)
        return loaded

    def _name_base(self, adapter: Any) -> None:
        """Name the adapter's base as a user would, and not by its place in this machine's cache."""
        ref = hub_model(base := str(self.resolved.below_adapter()))
        adapter.base_model_name_or_path, adapter.revision = (ref.repo, pins.commit_of(ref)) if ref else (base, None)
        if isinstance(adapter.target_modules, set):
            adapter.target_modules = sorted(adapter.target_modules)

    def save(self, model: LanguageModel, folder: Path, writes: bool) -> None:
        """Save the model with its tokenizer. Every rank calls this, and the one that `writes` does so."""
        state = model.state_dict()
        for name, layer in model.named_modules() if self.adapts else ():  # these need not be gathered
            if isinstance(layer, LoraLayer) and not any(each.requires_grad for each in layer.base_layer.parameters()):
                state.pop(f"{name}.base_layer.weight", None)
        state = fsdp.whole(state)
        if not writes:
            return
        if not self.adapts:
            # A run that began in the class for text alone stays in it, since its checkpoints name weights by it.
            source = None if saving.is_text_part(model, self.start.folder) else self.start.folder
            saving.save(model, folder, state, source)
        else:
            adapter_files.save(model, folder, state)
        shutil.copytree(self.resolved.tokens / "tokenizer", folder, dirs_exist_ok=True)
        for source in filter(None, (self.start.adapter, self.start.folder)):
            saving.copy_side_files(source, folder)


def _train_as_before(model: LanguageModel, checkpoint: Path) -> None:
    """Train each weight that the run began with, as its saved optimizer expects. Earlier releases had more of them."""
    began_with = torch.load(checkpoint / START_SAMPLE, "meta")
    for name, parameter in model.named_parameters():
        if name in began_with:
            parameter.requires_grad_(True)


def trainable(model: LanguageModel) -> dict[str, torch.nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def sample(model: LanguageModel) -> dict[str, torch.Tensor]:
    """Copy a few evenly spaced values of each trainable tensor."""
    found = {}
    for name, parameter in trainable(model).items():
        values = (parameter.full_tensor() if hasattr(parameter, "full_tensor") else parameter).detach().flatten()
        found[name] = values[:: max(1, len(values) // SAMPLED) | 1].cpu().clone()
    return found


def share_changed(model: LanguageModel, before: dict[str, torch.Tensor]) -> float:
    """Estimate the share of trainable values that have moved since `sample` gave `before`."""
    sizes = {name: parameter.numel() for name, parameter in trainable(model).items()}
    moved = sum(sizes[name] * (now != before[name]).double().mean().item() for name, now in sample(model).items())
    return moved / sum(sizes.values())
