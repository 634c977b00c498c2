"""Chooses the learning rate, `lora_alpha`, warm-up and batch size where a config gives none.

docs/training.md has the rules and their evidence. None depends on the hardware, which never changes what is learnt.
"""

import math
from dataclasses import replace
from typing import Any

from snaketune.config.hub import ADAPTER_CONFIG
from snaketune.config.models import Model
from snaketune.config.training import BATCH, SCHEDULED_BY_LOSS
from snaketune.hub import pins
from snaketune.models import classes, shapes
from snaketune.models.resolved import ResolvedModel
from snaketune.system.files import read_json
from snaketune.tokens.order import Schedule
from snaketune.tokens.store import TokenRows

FULL_RATE, ADAPTER_RATE = 0.1, 1.0
"""SFT's rates, before they are divided by the model's hidden size."""
NARROWEST = 512
"""The rates grow no further below this hidden size."""
ALPHA, RS_ALPHA = 32, 8
"""Without and with `use_rslora`. At rank 16 they scale an update alike."""
STEPS_PER_WARMUP_STEP = 20
SMALL_BATCH, BATCH_SIZE, LARGER_BATCHES = 4, 8, (16, 32, 64)
FEW_STEPS, PLENTY_OF_STEPS = 50, 1500


def choose(model: ResolvedModel) -> dict[str, Any]:
    """Choose what the model's config leaves open. For `auto`, the rate is the one that is tried first."""
    spec, rows, chosen = model.spec, TokenRows(model.tokens, "train"), dict[str, Any]()
    if "learning_rate" not in spec.train or spec.tries_rates:
        chosen["learning_rate"] = learning_rate(model)
    if model.owner_name == model.name and "lora_alpha" not in (lora := spec.lora or {}):
        chosen["lora_alpha"] = _usual_alpha(lora)
    if spec.leaves_batch_open:
        # A padded pass holds one batch, so a larger step is made of several.
        size = _rows_per_step(int(rows.copies.sum()) * spec.setting("num_train_epochs"))
        chosen |= dict(zip(BATCH, (min(size, BATCH_SIZE), math.ceil(size / BATCH_SIZE)), strict=True))
    if "warmup_steps" not in spec.train:
        warms_up = spec.setting("lr_scheduler_type") not in ("constant", *SCHEDULED_BY_LOSS)
        steps = Schedule(rows, _filled(spec, chosen), model.seed).steps
        chosen["warmup_steps"] = steps // STEPS_PER_WARMUP_STEP if warms_up else 0
    return chosen


def with_chosen(model: ResolvedModel, chosen: dict[str, Any]) -> ResolvedModel:
    """Give the model as if its config held these values."""
    return replace(model, spec=_filled(model.spec, chosen), chosen=chosen)


def _filled(spec: Model, chosen: dict[str, Any]) -> Model:
    train = {name: value for name, value in chosen.items() if name != "lora_alpha"}
    lora = {"lora": (spec.lora or {}) | {"lora_alpha": chosen["lora_alpha"]}} if "lora_alpha" in chosen else {}
    return spec.model_copy(update={"train": spec.train | train} | lora)


def learning_rate(model: ResolvedModel) -> float:
    """Give the rate that suits the model's method, width and adapter, to one digit."""
    config = classes.config_of(pins.base_folder(model.base, weights=False), model.trusts_code)
    rate = model.spec.method_spec.rate_factor / max(NARROWEST, shapes.layers(config)[0].hidden)
    if (lora := _adapter(model)) is None:
        rate *= FULL_RATE
    else:
        rate *= ADAPTER_RATE * math.sqrt(_usual_alpha(lora) / lora.get("lora_alpha", _usual_alpha(lora)))
        rate /= math.sqrt(model.spec.loraplus_lr_ratio or 1)
    if "lion" in model.spec.setting("optim"):  # its updates are signs, and so larger than Adam's
        rate /= 3
    return float(f"{rate:.0e}")


def _adapter(model: ResolvedModel) -> dict[str, Any] | None:
    """Give the settings of the adapter that the model trains, which may be an ancestor's or its base."""
    if model.owner:
        return model.owner.spec.lora
    folder = pins.adapter_folder(model.base, weights=False)
    return read_json(folder / ADAPTER_CONFIG) if folder else None


def _usual_alpha(lora: dict[str, Any]) -> int:
    return RS_ALPHA if lora.get("use_rslora") else ALPHA


def _rows_per_step(rows_in_all_epochs: float) -> int:
    if rows_in_all_epochs < FEW_STEPS * BATCH_SIZE:
        return SMALL_BATCH
    return max((size for size in LARGER_BATCHES if rows_in_all_epochs >= PLENTY_OF_STEPS * size), default=BATCH_SIZE)
