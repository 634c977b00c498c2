"""What snaketune adds to any of TRL's trainers: whole checkpoints, saving by the clock or on request, and guards."""

import math
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PrinterCallback, ProgressCallback, TrainerCallback

from snaketune.errors import Interrupted, UserError
from snaketune.models.hardware import to_device
from snaketune.system import signals
from snaketune.system.files import discard
from snaketune.terminal import Progress, say
from snaketune.training import checkpoints, sharding, start

START_SAMPLE = "start_sample.pt"
FP16_OVERFLOWS = 20
"""Steps running. Each halves the loss scale, which starts at 2 ** 16."""


@dataclass
class History:
    """It is saved with each checkpoint, so it covers the whole run however often that was resumed."""

    loss: list[float] = field(default_factory=list)
    test_loss: list[dict[str, float]] = field(default_factory=list)
    tokens: int = 0
    tokens_computed: int = 0
    train_seconds: float = 0.0
    curves: dict[str, list[float | None]] = field(default_factory=dict)
    """GRPO's rewards and the like, a value for each step."""
    unscored: dict[str, int] = field(default_factory=dict)
    """Replies to which a reward gave no number, by reward and cause."""
    samples: list[dict[str, Any]] = field(default_factory=list)
    out_of_memory: int = 0
    """How often a pass ran out of memory, and the passes were made smaller."""
    checks: list[dict[str, float]] = field(default_factory=list)
    """The values that early stopping has measured, each with its step and, for a metric, the `rows` behind it."""
    episodes: dict[str, dict[str, int]] = field(default_factory=dict)
    """Those with turns, by why they ended and by their turns."""


class Guarded:
    """A mixin. The method's `training_step` leaves this rank's part of the step's loss in `step_loss`."""

    args: Any
    state: Any
    control: Any
    model: Any
    accelerator: Any
    optimizer: Any
    step_loss: torch.Tensor
    overflows = 0
    stopper: Any = None

    def guard(self, trainee: start.Trainee, checkpoint: Path | None, save_minutes: float) -> None:
        self.trainee, self.work, self.save_minutes = trainee, trainee.work, save_minutes
        saved = checkpoints.listing(checkpoint) if checkpoint else None
        self.history = History(**saved["history"]) if saved else History()
        self.start_sample = torch.load(checkpoint / START_SAMPLE) if checkpoint else start.sample(self.model)
        self.last_saved = time.monotonic()
        self.wants_save = self.wants_stop = self.save_was_asked = False
        for noisy in (PrinterCallback, ProgressCallback):
            self.remove_callback(noisy)  # type: ignore[attr-defined]
        self.add_callback(_Steps(self))  # type: ignore[attr-defined]

    def _send_telemetry(self) -> None:
        """Nothing leaves the machine that the config did not ask for."""

    def _load_from_checkpoint(self, *_: Any) -> None:
        """The model was loaded from the checkpoint to begin with, by the loader that refuses missing weights."""

    def _load_best_model(self) -> None:
        """The result is copied from the best checkpoint."""

    def _get_grad_norm(self, model: Any, grad_norm: Any = None) -> Any:
        """The last moment before the step is applied, and the only one at which the host waits for the device."""
        norm = super()._get_grad_norm(model, grad_norm)  # type: ignore[misc]
        norm = norm.full_tensor() if hasattr(norm, "full_tensor") else norm
        due = time.monotonic() - self.last_saved > 60 * self.save_minutes or signals.asked("save", self.work)
        requests = to_device(np.array([due, signals.asked("stop", self.work)], np.float32), self.step_loss.device)
        shared = self.accelerator.reduce(torch.cat((self.step_loss[None], norm.float()[None], requests)), "sum")
        self.meanwhile()
        loss, length, saving, stopping = shared.tolist()
        # In fp16 the loss scaler finds its level by overflowing, and skips those steps itself.
        self.overflows = 0 if math.isfinite(length) else self.overflows + 1
        if not math.isfinite(loss) or self.overflows > FP16_OVERFLOWS * self.args.fp16:
            what = f"the loss is {loss}" if not math.isfinite(loss) else "the gradient is not finite"
            raise UserError(
                f"{what} at step {self.state.global_step + 1}, so that step was not applied and no model was saved. "
                "Lower `train.learning_rate`, or check the base's weights."
            )
        self.history.loss.append(loss)
        self.wants_save, self.wants_stop = saving > 0, stopping > 0
        return length / self.args.world_size

    def meanwhile(self) -> None:
        """Work for the host while the device finishes a step."""

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        draft, step, first = checkpoints.draft(self.work), self.state.global_step, self.accelerator.is_main_process
        if first:
            discard(draft)
            draft.mkdir()
        self.trainee.save(self.model, draft, first)
        details = {checkpoints.MODEL_FILES: sorted(path.name for path in draft.iterdir()) if first else []}
        optimizer = sharding.whole(self.optimizer.state_dict())
        self.accelerator.wait_for_everyone()
        self._save_rng_state(str(draft))  # type: ignore[attr-defined]
        self._save_scaler(str(draft))  # type: ignore[attr-defined]
        self.accelerator.wait_for_everyone()
        if first:
            torch.save(optimizer, draft / "optimizer.pt")
            torch.save(self.lr_scheduler.state_dict(), draft / "scheduler.pt")  # type: ignore[attr-defined]
            torch.save(self.start_sample, draft / START_SAMPLE)
            self.state.save_to_json(str(draft / "trainer_state.json"))
            state = {
                "asked": self.save_was_asked,
                "history": asdict(self.history),
                "drawn": self.trainee.resolved.drawn,
            }
            checkpoints.finish(self.work, step, details | state)
            checkpoints.rotate(self.work, self.args.save_total_limit, self.state.best_global_step)
        signals.answered("save", self.work)
        self.accelerator.wait_for_everyone()
        self.last_saved = time.monotonic()
        if self.wants_stop and step < self.state.max_steps:
            raise Interrupted(f"stopped on request, after saving step {step}. The same command resumes from there.")
        if self.wants_save:
            say(f"saved step {step}")

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)  # type: ignore[misc]
        sharding.split_like_parameters(self.optimizer)


class _Steps(TrainerCallback):
    def __init__(self, trainer: Guarded) -> None:
        self.trainer = trainer

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.compute_steps(args, state.max_steps)  # a checkpoint's intervals must not outlive the config's
        self.progress = Progress("step", state.max_steps, state.global_step)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.began = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer = self.trainer
        trainer.history.train_seconds += time.perf_counter() - self.began
        name = "reward" if "reward" in trainer.history.curves else "loss"
        self.progress.advance(note=f"{name} {trainer.history.curves.get(name, trainer.history.loss)[-1]:.3f}")
        epoch_ends = args.save_strategy == "epoch" and state.epoch % 1 == 0
        trainer.save_was_asked = control.should_save or epoch_ends or args.save_strategy == "best"
        if trainer.stopper:
            trainer.stopper.after_step(state, control)
        if (trainer.wants_save or trainer.wants_stop) and state.global_step < state.max_steps:
            control.should_save = True
            # The epoch's own evaluation comes after this save, and a resumed run would miss it.
            control.should_evaluate |= args.eval_strategy == "epoch" and state.epoch % 1 == 0

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        measured = [entry["step"] for entry in self.trainer.history.test_loss[-1:]]
        control.should_evaluate &= measured != [state.global_step]
        self.trainer.save_was_asked = True

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        print(f"step {state.global_step}: {logs}", flush=True)
