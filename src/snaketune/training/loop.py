"""The training loop of every method: its steps, what is logged, measured and saved after each, and its checkpoints.

The method says what a step holds, and what each pass adds to its loss. When to log, evaluate and save is decided by
transformers' `DefaultFlowCallback`, and trackers get the events that a `Trainer` would send them.
"""

import math
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch
from transformers import DefaultFlowCallback, TrainerControl, TrainerState
from transformers.debug_utils import DebugUnderflowOverflow
from transformers.trainer_callback import CallbackHandler

from snaketune.compute.runner import ModelRunner
from snaketune.config.training import SCHEDULED_BY_LOSS
from snaketune.errors import Interrupted, UserError, first_line
from snaketune.models.loaded import LoadedModel
from snaketune.system import signals
from snaketune.terminal import Progress, say
from snaketune.training import checkpoints, optimization, rng, shards, start, stochastic_rounding
from snaketune.training.early_stopping import Stopper
from snaketune.training.gradients import Gradients
from snaketune.training.history import History
from snaketune.training.method import Method
from snaketune.training.qat import FakeQuantizer
from snaketune.upstream import trainer_parts

FP16_OVERFLOWS = 20
"""Steps running. Each halves the loss scale, which starts at 2 ** 16."""
OPTIMIZER, SCHEDULER, SCALER, STATE = "optimizer.pt", "scheduler.pt", "scaler.pt", "trainer_state.json"


class Diverged(UserError):
    """A loss or a gradient is not finite."""


class TrainLoop:
    """Trains one model by one method, on this rank."""

    def __init__(self, method: Method, checkpoint: Path | None) -> None:
        """The model must have the weights of the checkpoint, if there is one."""
        self.method, self.run, self.checkpoint = method, method.run, checkpoint
        run, self.model, self.args = self.run, self.run.model, self.run.args
        self.spec, self.work, self.accelerator = run.spec, run.trainee.work, run.accelerator
        self.start_sample = self._load_progress(checkpoint) if checkpoint else start.sample(self.model)
        self.state = state = run.state
        state.max_steps, state.train_batch_size = run.schedule.steps, self.spec.batch
        state.num_train_epochs = math.ceil(run.schedule.steps / run.schedule.steps_per_epoch)
        state.is_world_process_zero = run.is_main_process
        state.is_local_process_zero = self.args.local_process_index == 0
        state.compute_steps(self.args, state.max_steps)  # a checkpoint's intervals must not outlive the config's

        try:
            optimizer = optimization.make_optimizer(self.model, self.args, self.spec.loraplus_lr_ratio)
            if self.spec.stochastic_rounding and not run.trainee.adapts:
                stochastic_rounding.install(optimizer, lambda: self.args.seed + state.global_step)
            self.optimizer = self.accelerator.prepare(optimizer)
            self.scheduler = optimization.make_scheduler(self.optimizer, self.args)
        except (ValueError, TypeError, ImportError) as error:
            at = f"models.{run.trainee.name}.train"
            raise UserError(f"{at}: the optimizer or its scheduler cannot be made: {first_line(error)}") from error
        self.gradients = Gradients(method)
        self.stopper = Stopper(method) if self.spec.early_stopping else None
        self.quantizer = None
        if self.spec.qat:
            loaded = LoadedModel(self.model, run.runner.probe, run.runner.sight)
            self.quantizer = FakeQuantizer(loaded, run.trainee.resolved)

        callbacks = [DefaultFlowCallback, *trainer_parts.trackers(self.args.report_to)]
        self.callbacks = CallbackHandler(callbacks, self.model, None, self.optimizer, self.scheduler)
        self.control = TrainerControl()
        self._notify("on_init_end")
        self.overflows, self.last_logged, self.last_saved = 0, state.global_step, time.monotonic()
        self.saved_step, self.wants_save, self.wants_stop = state.global_step, False, False

    @property
    def is_over(self) -> bool:
        return self.state.global_step >= self.state.max_steps or bool(self.stopper and self.stopper.is_over)

    def prepare(self, as_it_started: Callable[[], ModelRunner]) -> None:
        """Let the method and early stopping take what they need from the model as it was before any training."""
        self.method.prepare(as_it_started)
        if self.stopper:
            self.stopper.prepare(as_it_started)
        if self.quantizer:
            self.quantizer.begin_if_due(self.state.global_step)

    def train(self, until: int | None = None) -> None:
        """Make the steps that remain, or those up to `until`."""
        state, schedule, history = self.state, self.run.schedule, self.run.history
        memory = trainer_parts.memory_tracker(self.args.skip_memory_metrics)
        memory.start()
        self.gradients.begin()
        if "underflow_overflow" in self.args.debug:
            DebugUnderflowOverflow(self.model)
        if self.checkpoint:
            self.load(self.checkpoint)
        first, last, began = state.global_step, until or state.max_steps, time.perf_counter()
        progress = Progress("step", last, first)
        self._notify("on_train_begin")
        if self.args.eval_on_start and not first:
            self.evaluate()
        while not self.is_over and state.global_step < last:
            if state.global_step == first or state.global_step % schedule.steps_per_epoch == 0:
                self._notify("on_epoch_begin")
            figures = self.train_step()
            name = "reward" if self.method.has_rewards else "loss"
            progress.advance(note=f"{name} {history.curves.get(name, history.loss)[-1]:.3f}")
            self.after_step(figures)
        seconds, steps = time.perf_counter() - began, state.global_step - first
        summary = {
            "train_runtime": seconds,
            "train_samples_per_second": steps * self.spec.batch / seconds,
            "train_steps_per_second": steps / seconds,
            "train_loss": fmean(history.loss[first:]),
        }
        memory.stop_and_update_metrics(summary)
        self.log(summary)
        self._notify("on_train_end")

    def train_step(self) -> dict[str, float]:
        """Make one optimizer step, and return its gradient norm and its learning rate."""
        state, began = self.state, time.perf_counter()
        self._notify("on_step_begin")
        self.model.train()
        self.optimizer.train()  # schedule-free optimizers have modes too
        if self.quantizer:
            self.quantizer.begin_if_due(state.global_step)
        own_loss = self.gradients.accumulate(state.global_step)
        if self.quantizer:
            self.quantizer.require_used()
        own_norm = self.accelerator.clip_grad_norm_(self.model.parameters(), self.args.max_grad_norm or math.inf)
        loss, norm = self._agree(own_loss, own_norm)
        self._require_finite(loss, norm)

        self._notify("on_pre_optimizer_step")
        self.optimizer.step()
        self._notify("on_optimizer_step")
        learning_rate = float(self.optimizer.param_groups[0]["lr"])
        if self._schedules_by_step and not self.accelerator.optimizer_step_was_skipped:
            self.scheduler.step()
        self.model.zero_grad()

        state.global_step += 1
        state.epoch = state.global_step / self.run.schedule.steps_per_epoch
        self.run.history.loss.append(loss)
        self._notify("on_step_end")
        seconds = time.perf_counter() - began
        self.run.history.train_seconds += seconds
        self.run.train_means.add("step_time", seconds, 1)
        return {"grad_norm": norm, "learning_rate": learning_rate}

    def _agree(self, own_loss: torch.Tensor, own_norm: torch.Tensor) -> tuple[float, float]:
        """Give the whole step's loss and gradient norm, and learn whether any rank was asked to save or to stop.

        This is the only moment of a step at which the host waits for the device.
        """
        own_norm = own_norm.full_tensor() if hasattr(own_norm, "full_tensor") else own_norm
        due = time.monotonic() - self.last_saved > 60 * self.spec.save_minutes or signals.asked("save", self.work)
        requests = self.run.tensor(np.array([due, signals.asked("stop", self.work)], np.float32))
        totals = self.accelerator.reduce(torch.cat((own_loss[None], own_norm.float()[None], requests)), "sum")
        self.gradients.plan_ahead(self.state.global_step + 1)
        loss, norms, saving, stopping = totals.tolist()
        self.wants_save, self.wants_stop = saving > 0, stopping > 0
        return loss, norms / self.args.world_size

    def _require_finite(self, loss: float, norm: float) -> None:
        # In fp16 the loss scaler finds its level by overflowing, and skips those steps itself.
        self.overflows = 0 if math.isfinite(norm) else self.overflows + 1
        if not math.isfinite(loss) or self.overflows > FP16_OVERFLOWS * self.args.fp16:
            what = f"the loss is {loss}" if not math.isfinite(loss) else "the gradient is not finite"
            raise Diverged(
                f"{what} at step {self.state.global_step + 1}, so that step was not applied and no model was saved. "
                "Lower `train.learning_rate`, or check the base's weights."
            )
        if self.overflows:
            say(f"step {self.state.global_step + 1} is skipped: it overflowed fp16, so the loss scale is halved")

    @property
    def _schedules_by_step(self) -> bool:
        return self.args.lr_scheduler_type not in SCHEDULED_BY_LOSS

    def after_step(self, figures: dict[str, float]) -> None:
        """Check for early stopping, log, evaluate and save, as each is due."""
        state, step = self.state, self.state.global_step
        if self.stopper:
            self.stopper.after_step()
        if step % self.run.schedule.steps_per_epoch == 0 or self.is_over:
            self._notify("on_epoch_end")
        if self.control.should_log:
            loss, self.last_logged = fmean(self.run.history.loss[self.last_logged :]), step
            self.log({"loss": loss} | figures | self.run.train_means.take() | self.method.on_log())
        asked = self.control.should_save
        if self.control.should_evaluate:
            test_loss = self.evaluate()
            if not self._schedules_by_step:
                self.scheduler.step(test_loss)
            if self._is_best(test_loss):
                state.best_metric, state.best_global_step = test_loss, step
                asked |= self.args.save_strategy == "best"

        # After the last step the weights at hand become the result, so only a checkpoint that is asked for is made.
        goes_on = step < state.max_steps
        may_be_kept = self.keeps_best and state.best_global_step == step
        if asked or (goes_on and (may_be_kept or self.wants_save or self.wants_stop)):
            self.save(asked, may_be_kept)
            if self.wants_stop and goes_on:
                raise Interrupted(f"stopped on request, after saving step {step}. The same command resumes from there.")
            if self.wants_save:
                say(f"saved step {step}")

    @property
    def keeps_best(self) -> bool:
        """Whether the result is the best step's weights, and not the last's."""
        return bool(self.args.load_best_model_at_end or self.stopper)

    def _is_best(self, test_loss: float) -> bool:
        if self.stopper or not self.args.metric_for_best_model:
            return False
        sign = 1 if self.args.greater_is_better else -1
        best = -math.inf if self.state.best_metric is None else sign * self.state.best_metric
        return sign * test_loss > best

    def evaluate(self) -> float:
        """Measure and log the loss on the held-out rows."""
        metrics = {"eval_loss": self.method.held_out_loss()}
        self.log(metrics | {f"eval_{name}": mean for name, mean in self.run.eval_means.take().items()})
        self._notify("on_evaluate", metrics=metrics)
        return metrics["eval_loss"]

    def log(self, figures: dict[str, float]) -> None:
        """Write figures to the stage's log and to the trackers."""
        figures = figures | {"epoch": self.state.epoch}
        self.state.log_history.append(figures | {"step": self.state.global_step})
        self._notify("on_log", logs=figures)
        if self.run.is_main_process:
            print(f"step {self.state.global_step}: {figures}", flush=True)

    def _notify(self, event: str, **details: Any) -> None:
        self.control = getattr(self.callbacks, event)(self.args, self.state, self.control, **details)

    def state_dict(self) -> dict[str, Any]:
        """Collect what a checkpoint holds beside the model, by file name."""
        found = {
            OPTIMIZER: self.optimizer.state_dict(),
            SCHEDULER: self.scheduler.state_dict(),
            start.START_SAMPLE: self.start_sample,
        }
        return found | ({SCALER: self.accelerator.scaler.state_dict()} if self.accelerator.scaler else {})

    def save(self, asked: bool, is_best: bool) -> None:
        """Write a checkpoint, which gets its name only once it is whole. One that the config `asked` for is kept.

        Under FSDP the weights are gathered only for a checkpoint that is kept, or that may become the result.
        """
        draft, writes = checkpoints.draft(self.work, self.state.global_step), self.run.is_main_process
        if writes:
            checkpoints.begin(self.work, self.state.global_step)
        if with_model := asked or is_best or not self.run.sharded:
            self.run.trainee.save(self.model, draft, writes)
        model_files = sorted(path.name for path in draft.iterdir()) if writes else []
        states = self.state_dict()
        self.accelerator.wait_for_everyone()
        if self.run.sharded:
            states[OPTIMIZER] = shards.save(draft, self.optimizer, {} if with_model else start.trainable(self.model))
        rng.save(draft, self.args)
        self.accelerator.wait_for_everyone()
        if writes:
            for name, content in states.items():
                torch.save(content, draft / name)
            self.state.save_to_json(str(draft / STATE))
            details = {
                checkpoints.MODEL_FILES: model_files,
                "asked": asked,
                "history": asdict(self.run.history),
                **{name: getattr(self.run.trainee.resolved, name) for name in ("drawn", "chosen", "trials")},
            }
            checkpoints.finish(self.work, self.state.global_step, details)
            checkpoints.rotate(self.work, self.args.save_total_limit, self.state.best_global_step)
        signals.answered("save", self.work)
        self.accelerator.wait_for_everyone()
        self.saved_step, self.last_saved = self.state.global_step, time.monotonic()
        self._notify("on_save")

    def _load_progress(self, checkpoint: Path) -> dict[str, torch.Tensor]:
        """Restore how far the run has come, and return the sample of its starting weights."""
        listing = checkpoints.listing(checkpoint)
        assert listing
        self.run.history = History(**listing["history"])
        self.run.state = TrainerState.load_from_json(str(checkpoint / STATE))
        return torch.load(checkpoint / start.START_SAMPLE)

    def load(self, checkpoint: Path) -> None:
        """Restore what the next step needs. It comes late, so as not to share memory with a reference model."""
        shards.load_optimizer(checkpoint, self.optimizer, checkpoint / OPTIMIZER)
        self.scheduler.load_state_dict(torch.load(checkpoint / SCHEDULER))
        if self.accelerator.scaler and (checkpoint / SCALER).is_file():
            self.accelerator.scaler.load_state_dict(torch.load(checkpoint / SCALER))
        rng.load(checkpoint, self.args)
