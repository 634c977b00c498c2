"""The optimizer and the learning-rate scheduler that `train:` asks for, from transformers' factories."""

from typing import Any

import torch
from transformers import Trainer, TrainingArguments, get_scheduler

from snaketune.models.types import LanguageModel
from snaketune.training.start import trainable
from snaketune.upstream import trainer_parts


def make_optimizer(
    model: LanguageModel, args: TrainingArguments, lora_plus: float | None = None
) -> torch.optim.Optimizer:
    """Make the optimizer. Saved states are matched by position, so its groups and their order must never change.

    `lora_plus` multiplies the rate of an adapter's B matrices and, as in PEFT, of any vector that trains with them.
    """
    decayed, weights = trainer_parts.decayed_names(model), trainable(model)

    def by_decay(names: list[str], **rate: float) -> list[dict[str, Any]]:
        return [
            {"params": [weights[name] for name in names if name in decayed], "weight_decay": args.weight_decay} | rate,
            {"params": [weights[name] for name in names if name not in decayed], "weight_decay": 0.0} | rate,
        ]

    faster = [name for name in weights if lora_plus and (".lora_B." in name or weights[name].ndim == 1)]
    groups = by_decay([name for name in weights if name not in faster])
    if lora_plus:
        groups += by_decay(faster, lr=args.learning_rate * lora_plus)
    optimizer_class, options = Trainer.get_optimizer_cls_and_kwargs(args, model)
    for key in ("params", "model", "optimizer_dict"):  # GaLore, LOMO and such bring their own first argument
        if lora_plus and key in options:
            raise ValueError(
                "this `optim` has one rate for all weights. Choose another, or remove `loraplus_lr_ratio`."
            )
        groups = options.pop(key, groups)
    optimizer = optimizer_class(groups, **options)
    if any("rank" in group for group in optimizer.param_groups):  # transformers leaves these out for GaLore and APOLLO
        for group in optimizer.param_groups:
            group["weight_decay"] = args.weight_decay if "rank" in group else 0.0
            if "betas" in group:
                group.update(betas=(args.adam_beta1, args.adam_beta2), eps=args.adam_epsilon)
    if optimizer_class.__module__.startswith("bitsandbytes") and options.get("optim_bits") == 8:
        from bitsandbytes.optim import GlobalOptimManager

        # An embedding's gradients are too uneven for 8 bits.
        for module in model.modules():
            if isinstance(module, torch.nn.Embedding):
                GlobalOptimManager.get_instance().register_module_override(module, "weight", {"optim_bits": 32})
    return optimizer


def make_scheduler(optimizer: torch.optim.Optimizer, args: TrainingArguments) -> Any:
    """Make the scheduler. Those in `SCHEDULED_BY_LOSS` take a loss at each `step`."""
    warmup = args.get_warmup_steps(args.max_steps)
    return get_scheduler(args.lr_scheduler_type, optimizer, warmup, args.max_steps, args.lr_scheduler_kwargs)
