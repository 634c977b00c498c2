"""A model's `train:` as TRL's own settings."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from snaketune.config import library_table, training
from snaketune.config.models import Model
from snaketune.errors import UserError, first_line
from snaketune.models.resolved import ResolvedModel
from snaketune.tokens.order import Schedule

if TYPE_CHECKING:
    from transformers import TrainingArguments


def asks_for_checkpoints(train: dict[str, Any]) -> bool:
    """Say whether `train:` wants checkpoints of its own, which are kept after the run."""
    return train.get("save_strategy") != "no" and any(name.startswith("save_") for name in train)


def steps_between_checks(spec: Model, schedule: Schedule) -> int:
    """Give the interval of early stopping."""
    every = spec.checks_every
    if isinstance(every, int | float):
        return math.ceil(every * schedule.steps if every < 1 else every)
    return schedule.steps_per_epoch if every else min(schedule.steps_per_epoch, math.ceil(schedule.steps / 10))


def training_args(model: ResolvedModel, work: Path, test_rows: int, **decided: Any) -> "TrainingArguments":
    """Make an instance of the method's settings class. `decided` holds what follows from the hardware and the rows."""
    name, spec, method = model.name, model.spec, model.spec.method_spec
    train = {key: value for key, value in spec.train.items() if key not in method.own_fields}
    if not test_rows and (train.get("eval_strategy") or train.get("eval_on_start")):
        raise UserError(f"models.{name}.train: asks for a test loss, but its data has no test rows. Set `split.test`.")
    if not test_rows and spec.early_stopping and spec.early_stopping.metric == "loss":
        shape = f" of a shape that {spec.method} has a loss on"
        raise UserError(f"models.{name}.early_stopping: its data has no held-out rows{shape}. Set `split.validation`.")
    if spec.qat and (steps := decided["max_steps"]) <= spec.qat.after_steps:
        raise UserError(f"models.{name}.qat.after_steps: the run ends at step {steps}, so none is rounded. Lower it.")
    if not test_rows and model.is_trial:
        raise UserError(
            f"models.{name}.train.learning_rate: `auto` needs held-out rows of a shape that {spec.method} has a loss "
            "on. Set its data's `split.validation`."
        )
    if train.get("metric_for_best_model", "loss") not in ("loss", "eval_loss"):
        raise UserError(
            f"models.{name}.train.metric_for_best_model: takes only `loss`. For another metric, see `early_stopping`."
        )
    if train.get("save_strategy") == "best" and not (
        training.steered_by_test_loss(train) and train.get("eval_strategy")
    ):
        raise UserError(
            f"models.{name}.train.save_strategy: `best` needs `metric_for_best_model: loss` and an `eval_strategy`. "
            "Add them."
        )
    checkpointing = train.get("activation_checkpointing_kwargs")
    if isinstance(checkpointing, dict) and checkpointing.get("selective") and checkpointing.get("use_reentrant"):
        raise UserError(
            f"models.{name}.train.activation_checkpointing_kwargs: `selective` does not go with `use_reentrant`. "
            "Remove one."
        )
    ours = {
        "output_dir": str(work),
        "seed": model.seed,
        # A step is one batch however it is cut into passes, and snaketune chooses where autocast is on.
        "per_device_train_batch_size": spec.batch,
        "gradient_accumulation_steps": 1,
        "bf16": False,
    }
    defaults: dict[str, Any] = {"run_name": name, "ddp_find_unused_parameters": False, "ddp_broadcast_buffers": False}
    defaults |= method.defaults
    if spec.images.train != "none":  # a pass may have no image
        defaults["ddp_find_unused_parameters"] = True
    if train.get("report_to") and "logging_steps" not in train:
        defaults["logging_steps"] = 1
    if model.is_trial:  # each would be a run of its own, under the model's name
        ours["report_to"] = "none"
    if not train.get("trackio_static_space_id"):  # or a Space is made public, and gets a public copy at the end
        ours |= {"hub_private_repo": True, "trackio_static_space_id": False}
    if not asks_for_checkpoints(train) and not training.steered_by_test_loss(train):
        train = train | {"save_strategy": "no"}
    try:
        return library_table.import_class(method.settings_class)(**(defaults | train | ours | decided))
    except (ValueError, TypeError, ImportError) as error:
        raise UserError(f"models.{name}.train: TRL refuses these settings: {first_line(error)}") from error
