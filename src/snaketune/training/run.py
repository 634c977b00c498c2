"""One training run, from the newest whole checkpoint or from the start, on each of its processes."""

import importlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from snaketune.build import store
from snaketune.compute import fast_paths, forward, suitability
from snaketune.compute.cpu import allocator, in_place
from snaketune.config.models import Model
from snaketune.errors import UserError, first_line
from snaketune.models import adapters, hardware, loading
from snaketune.models.resolved import ResolvedModel
from snaketune.system import signals
from snaketune.system.files import LOGS, read_json, write_json, write_text
from snaketune.terminal import count, say
from snaketune.tokens import templates
from snaketune.tokens.order import Schedule
from snaketune.tokens.store import TokenRows, held_out
from snaketune.training import checkpoints, memory, settings, sharding, start, summaries
from snaketune.training.loop import TrainLoop, TrainSetup
from snaketune.training.stopping import Stopper


def train(resolved: ResolvedModel, out: Path) -> None:
    spec, tokens = resolved.spec, resolved.tokens
    device = hardware.detect(spec.setting("bf16"), spec.setting("fp16"))
    schedule = Schedule(TokenRows(tokens, "train"), spec, resolved.seed)
    estimate = memory.of_run(resolved, schedule.rows, device)
    say(f"training on {device}: {count(schedule.steps, 'step')} of {summaries.step_size(spec)}")
    _tell(estimate, spec.setting("activation_checkpointing"))
    estimates = [estimate]
    with _memory_explained(estimates):
        checkpoint = checkpoints.newest(out.parent)
        trainer = prepared(resolved, schedule, estimates, out.parent, checkpoint)
        resumed = checkpoints.step_of(checkpoint) if checkpoint else 0
        if checkpoint:
            say(f"resuming from step {resumed}")
        with signals.deferred(), trainer.held:
            if resumed < schedule.steps and not (trainer.stopper and trainer.stopper.is_over):
                trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))
            elif checkpoint:
                trainer.state = trainer.state.load_from_json(str(checkpoint / "trainer_state.json"))
            _write_result(trainer, out, resumed)
    if settings.asks_for_checkpoints(spec.train):
        (out.parent / store.KEEP_CHECKPOINTS).touch()


def _tell(estimate: memory.Estimate, checkpointing_asked: bool | None) -> None:
    if not estimate.fits:
        say(f"warning: this may not fit: it needs {estimate}. {estimate.remedies()}")
    elif estimate.checkpointing and checkpointing_asked is None:
        say("activation checkpointing is on, since the run would not fit without it")


def prepared(
    resolved: ResolvedModel, schedule: Schedule, estimates: list[memory.Estimate], work: Path, checkpoint: Path | None
) -> TrainLoop:
    """A trainer whose fast paths are proved. If the model needs padded batches, their estimate is added to the list."""
    fast_paths.forget()
    estimate = estimates[-1]
    spec, tokens, device = resolved.spec, resolved.tokens, estimate.hardware
    test = held_out(tokens)
    os.environ.setdefault(
        "TENSORBOARD_LOGGING_DIR", str(LOGS / "tensorboard" / resolved.name)
    )  # the work folder is deleted
    arguments = settings.for_trl(
        resolved,
        work,
        len(test),
        max_steps=schedule.steps,
        use_cpu=device.device.type == "cpu",
        fp16=device.dtype == torch.float16,
        activation_checkpointing=estimate.checkpointing,
        **_loss_checks(spec, schedule),
    )
    tokenizer = templates.load_tokenizer(tokens / "tokenizer", resolved.trusts_code)
    summary = read_json(tokens / "summary.json")
    stop_id = tokenizer.convert_tokens_to_ids(summary["stop_token"])
    trainee = start.Trainee(resolved, stop_id, templates.padding_id(tokenizer), work)
    host = replace(device, device=torch.device("cpu"))
    with arguments.main_process_first():
        trainee.merge_parent(host)
    sharded = spec.resources.strategy == "fsdp" and arguments.world_size > 1
    place = replace(device, device=sharding.place_of_loading()) if sharded else device
    model = trainee.load(place, checkpoint)
    if (largest := int(schedule.rows.ids.max())) >= len(model.get_input_embeddings().weight):
        raise UserError(
            f"models.{resolved.name}: the tokenizer gives token {largest}, which the model lacks. Use its tokenizer."
        )
    method = importlib.import_module(f"{__package__}.methods.{spec.method}")
    trainer: TrainLoop = method.Trainer(
        model, arguments, tokenizer, TrainSetup(trainee, schedule, test, device, sharded, summary["max_length"])
    )

    def made_ready(model: Any) -> bool:
        """Whether it shares prefixes."""
        if sharded:
            sharding.shard(model, device.device, device.dtype)
        sample, balance = schedule.sequences_of(0), bool(trainer.balance)
        share = (
            spec.share_prefixes and trainer.may_share and suitability.shares_prefixes(model, sample, device, balance)
        )
        if sharded:
            model.reshard()
        if device.dtype != torch.float32:
            adapters.leave_casts_to_autocast(model)
        return share

    def as_it_started() -> Any:
        if checkpoint is None:
            return model
        earlier = trainee.load(place, None)
        made_ready(earlier)
        return earlier

    trainer.share = made_ready(model)
    if not trainer.share and not estimate.padded_rows:
        estimates.append(memory.of_run(resolved, schedule.rows, device, share=False))
        arguments.activation_checkpointing = estimates[-1].checkpointing
        _tell(estimates[-1], spec.setting("activation_checkpointing"))
    if trainer.share and device.device.type == "cpu" and arguments.world_size == 1 and not spec.stochastic_rounding:
        trainer.buffers = in_place.Buffers(model)
    padded_rows = spec.setting("per_device_train_batch_size") if forward.state_of(model).pads else 1
    trainer.pass_size = estimate.tokens_per_pass if trainer.share else padded_rows
    trainer.guard(trainee, checkpoint, spec.save_minutes)
    if device.device.type == "cpu":
        allocator.keep_freed_memory()
    trainer.stopper = spec.early_stopping and Stopper(trainer)
    if not checkpoint or checkpoints.step_of(checkpoint) < schedule.steps:
        for part in filter(None, (trainer, trainer.stopper)):
            part.prepare(as_it_started)
    return trainer


def _loss_checks(spec: Model, schedule: Schedule) -> dict[str, Any]:
    """So that trackers get the loss that early stopping measures, and a reference scores its rows."""
    if not spec.early_stopping or spec.early_stopping.metric != "loss" or "eval_strategy" in spec.train:
        return {}
    return {"eval_strategy": "steps", "eval_steps": settings.steps_between_checks(spec, schedule)}


def _write_result(trainer: TrainLoop, out: Path, resumed: int) -> None:
    changed, history = start.share_changed(trainer.model, trainer.start_sample), trainer.history
    if not changed:
        raise UserError(
            "training changed no weight, so no model was saved. Raise `train.learning_rate`, or train for more steps "
            "than the warm-up takes."
        )
    if not all(values.isfinite().all() for values in start.sample(trainer.model).values()):
        raise UserError(f"step {len(history.loss)} left weights that are not finite. Lower `train.learning_rate`.")
    writes = trainer.accelerator.is_main_process
    best = trainer.state.best_global_step if trainer.args.load_best_model_at_end or trainer.stopper else None
    if best is None or best == len(history.loss):
        trainer.trainee.save(trainer.model, out, writes)
    elif writes:
        source = trainer.work / f"checkpoint-{best}"
        if (listing := checkpoints.listing(source)) is None:
            raise UserError(f"{source}, the best checkpoint, is damaged. Delete {trainer.work} and run again.")
        for file in listing[checkpoints.MODEL_FILES]:
            shutil.copyfile(source / file, out / file)
    if not writes:
        return
    if trainer.trainee.merges_parent:
        shutil.copytree(trainer.work / loading.MERGED_START, out / loading.MERGED_START)
    details: dict[str, Any] = {
        "resumed_from_step": resumed,
        "weights_changed": changed,
        "kept_step": best or len(history.loss),
        "held_out": trainer.test.split,
        "shared_prefixes": trainer.share,
        "fast_paths": fast_paths.report(),
        "hardware": str(trainer.hardware),
        "peak_card_bytes": torch.cuda.max_memory_allocated() if trainer.hardware.device.type == "cuda" else None,
        "processes": trainer.args.world_size,
    }
    if trainer.stopper:
        details["early_stopping"] = {"metric": trainer.stopper.spec.metric, "planned_steps": trainer.schedule.steps}
    figures = asdict(history)
    if samples := figures.pop("samples"):
        write_text(out / "samples.jsonl", "".join(json.dumps(sample, ensure_ascii=False) + "\n" for sample in samples))
    write_json(out / "training.json", figures | details)
    write_text(out / "loss.csv", "step,loss\n" + "".join(f"{n},{loss}\n" for n, loss in enumerate(history.loss, 1)))
    for line in summaries.describe(figures | details):
        say(line)


@contextmanager
def _memory_explained(estimates: list[memory.Estimate]) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not hardware.is_out_of_memory(error):
            raise
        raise UserError(
            f"out of memory ({first_line(error)[:80]}); expected {estimates[-1]}. {estimates[-1].remedies()}"
        ) from error
