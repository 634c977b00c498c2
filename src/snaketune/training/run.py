"""One training run, from the newest whole checkpoint or from the start, on each of its processes."""

import json
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import Accelerator
from accelerate.utils import DistributedDataParallelKwargs, GradientAccumulationPlugin, gather_object
from trl.trainer import disable_dropout_in_model

from snaketune.build import store
from snaketune.compute import compiled_regions, experts, fast_paths, image_check, self_check
from snaketune.compute.cpu import allocator, in_place
from snaketune.compute.runner import ModelRunner
from snaketune.config.models import Model
from snaketune.config.spelling import spell
from snaketune.errors import UserError, first_line
from snaketune.models import adapters, hardware
from snaketune.models.resolved import MERGED_START, ResolvedModel
from snaketune.system import signals
from snaketune.system.files import LOGS, read_json, write_json, write_text
from snaketune.terminal import count, say, size
from snaketune.tokens import image_ids
from snaketune.tokens.loading import load_tokenizer, padding_id
from snaketune.tokens.order import Schedule
from snaketune.tokens.store import TokenRows, held_out
from snaketune.training import checkpoints, defaults, fsdp, memory, rate_trials, settings, shards, start, summaries
from snaketune.training.context import RunContext
from snaketune.training.loop import Diverged, TrainLoop
from snaketune.training.method import Method, method_class
from snaketune.upstream import torch_modules, trainer_parts


def train(resolved: ResolvedModel, out: Path) -> None:
    """Train a model and write it to `out`. Its checkpoints go beside that folder."""
    spec = resolved.spec
    device = hardware.detect(spec.setting("bf16"), spec.setting("fp16"))
    # Trees of ever new sizes would fragment the GPU's memory. vLLM's own pool cannot work with this.
    users_own = os.environ.keys() & {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}
    if device.device.type == "cuda" and not (users_own or spec.setting("use_vllm")):
        torch_modules.use_expandable_segments()
    schedule = Schedule(TokenRows(resolved.tokens, "train"), spec, resolved.seed)
    estimates = [memory.estimate_run(resolved, schedule.rows, device)]
    if not resolved.trials:
        say(f"training on {device}: {count(schedule.steps, 'step')} of {method_class(spec).step_in_words(spec)}")
        if spec.resources.processes > 1:
            say(estimates[0].layout(spec.resources))
        _tell(estimates[0], spec.setting("activation_checkpointing"))
    with _memory_explained(estimates):
        checkpoint = checkpoints.newest(out.parent)
        loop = prepared(resolved, schedule, estimates, out.parent, checkpoint)
        resumed = loop.state.global_step
        if resolved.trials and not resolved.is_trial:
            say(f"going on with learning rate {spell(resolved.chosen['learning_rate'])}")
            resumed *= resumed > rate_trials.steps_of(schedule.steps)
        if resumed:
            say(f"resuming from step {resumed}")
        with signals.deferred(), loop.run.held:
            if resolved.is_trial:
                _try_rate(loop)
                return
            if not loop.is_over:
                loop.train()
            _write_result(loop, out, resumed)
    if settings.asks_for_checkpoints(spec.train):
        (out.parent / store.KEEP_CHECKPOINTS).touch()


def _try_rate(loop: TrainLoop) -> None:
    """Train a trial's steps, save them for the run to go on from, and record the validation loss."""
    run, loss = loop.run, math.nan
    until = rate_trials.steps_of(run.schedule.steps)
    batches = rate_trials.measured(run.test_batches(), run.schedule.steps * run.schedule.rows_per_step)
    with suppress(Diverged):
        if not loop.is_over and loop.state.global_step < until:
            loop.train(until)
        if loop.saved_step < loop.state.global_step:
            loop.save(asked=False, is_best=False)
        run.weights_changed()
        run.model.eval()
        loss = loop.method.test_loss(batches)
    if run.is_main_process:
        figures = {
            "steps": loop.state.global_step,
            "seconds": run.history.train_seconds,
            "rows": sum(map(len, batches)),
            "loss": loss if math.isfinite(loss) else None,
        }
        rate_trials.record(run.trainee.resolved, loop.work, figures)


def _tell(estimate: memory.Estimate, checkpointing_asked: bool | None) -> None:
    if not estimate.fits:
        say(f"warning: this may not fit: it needs {estimate}. {estimate.remedies()}")
    elif estimate.checkpointing and checkpointing_asked is None:
        say("activation checkpointing is on, since the run would not fit without it")


def prepared(
    resolved: ResolvedModel, schedule: Schedule, estimates: list[memory.Estimate], work: Path, checkpoint: Path | None
) -> TrainLoop:
    """Make a loop whose fast paths are proved. If it needs padded batches, their estimate is added to the list."""
    fast_paths.forget()
    spec, estimate, device = resolved.spec, estimates[-1], estimates[-1].hardware
    run = _loaded(resolved, schedule, estimate, work, checkpoint)
    method = method_class(spec)(run)
    operations = 6 * estimate.shape.parameters * estimate.step_tokens * schedule.steps
    run.held.enter_context(compiled_regions.for_run(operations))
    _make_ready(runner := run.runner, method)
    if checkpoint and not checkpoints.has_model(checkpoint):
        shards.load_weights(checkpoint, start.trainable(run.model))
    if not runner.shares_prefixes and not estimate.padded_rows:
        estimates.append(memory.estimate_run(resolved, schedule.rows, device, share=False, shards=run.shards))
        run.args.activation_checkpointing = estimates[-1].checkpointing
        _tell(estimates[-1], spec.setting("activation_checkpointing"))
    alone_on_cpu = device.device.type == "cpu" and run.args.world_size == 1
    if runner.shares_prefixes and alone_on_cpu and not (spec.stochastic_rounding or spec.qat):
        runner.buffers = in_place.Buffers(run.model)
    padded_rows = spec.setting("per_device_train_batch_size") if runner.pads else 1
    run.pass_size = estimate.tokens_per_pass if runner.shares_prefixes else padded_rows
    run.spare_bytes = memory.USABLE * device.memory - estimates[-1].total
    loop = TrainLoop(method, checkpoint)
    if device.device.type == "cpu":
        allocator.keep_freed_memory()

    def as_it_started() -> ModelRunner:
        if checkpoint is None:
            return runner
        earlier = ModelRunner(run.trainee.load(_place_of_loading(device, run.sharded), None))
        _make_ready(earlier, method)
        return earlier

    if not loop.is_over or resolved.is_trial:
        loop.prepare(as_it_started)
    return loop


def _loaded(
    resolved: ResolvedModel, schedule: Schedule, estimate: memory.Estimate, work: Path, checkpoint: Path | None
) -> RunContext:
    """Make the settings, join the other ranks, and load the model."""
    spec, device, test, at = resolved.spec, estimate.hardware, held_out(resolved.tokens), f"models.{resolved.name}"
    # By default it would write to the work folder, which is deleted.
    os.environ.setdefault("TENSORBOARD_LOGGING_DIR", str(LOGS / "tensorboard" / resolved.name))
    args = settings.training_args(
        resolved,
        work,
        len(test),
        max_steps=schedule.steps,
        use_cpu=device.device.type == "cpu",
        fp16=device.dtype == torch.float16,
        activation_checkpointing=estimate.checkpointing,
        **_loss_checks(spec, schedule),
    )
    if args.n_gpu > 1:
        raise UserError("one process sees several GPUs. Set `resources.gpu`, or CUDA_VISIBLE_DEVICES to one GPU.")
    _require_one_plan(at, estimate)
    transformers.logging.set_verbosity(args.get_process_log_level())
    tokenizer = load_tokenizer(resolved.tokens / "tokenizer", resolved.trusts_code)
    summary = read_json(resolved.tokens / "summary.json")
    stop_id = tokenizer.convert_tokens_to_ids(summary["stop_token"])
    trainee = start.Trainee(resolved, stop_id, padding_id(tokenizer), work)
    with args.main_process_first(local=False):
        trainee.merge_parent(replace(device, device=torch.device("cpu")))
    runner = ModelRunner(trainee.load(_place_of_loading(device, estimate.shards > 1), checkpoint))
    model = runner.model
    if (largest := schedule.rows.largest_id) >= len(model.get_input_embeddings().weight):
        raise UserError(f"{at}: the tokenizer gives token {largest}, which the model lacks. Use its tokenizer.")
    if spec.train.get("router_aux_loss_coef") and not experts.has_experts(model.config):
        raise UserError(f"{at}.train.router_aux_loss_coef: the base has no experts to balance. Remove it.")
    if (alpha := (spec.lora or {}).get("lora_alpha")) and alpha != (own := model.peft_config["default"].lora_alpha):
        raise UserError(f"{at}.lora.lora_alpha: it goes on with an adapter whose value is {own}. Remove it.")
    if reason := trainer_parts.why_untrainable(model):
        raise UserError(f"{at}: {reason} Start from weights that are not quantized; see `quantize`.")
    if getattr(args, "disable_dropout", False):
        disable_dropout_in_model(model)
    (transformers.enable_full_determinism if args.full_determinism else transformers.set_seed)(args.seed)
    accelerator = _accelerator(args)
    return RunContext(
        trainee, runner, tokenizer, args, accelerator, schedule, test, summary["max_length"], device, estimate.shards
    )


def _require_one_plan(at: str, estimate: memory.Estimate) -> None:
    """Stop if ranks would cut a step differently, since some rows would then train twice and others never."""
    plan = estimate.hardware.dtype, estimate.shards, estimate.tokens_per_pass, estimate.checkpointing
    plans = dict(gather_object([(plan, f"{estimate.hardware} with {size(estimate.hardware.memory)}")]))
    if len(plans) > 1:
        raise UserError(
            f"{at}.resources: its GPUs differ too much to train together: {'; '.join(plans.values())}. "
            "Ask for one kind, by `gpu_model` or `partition`."
        )


def _place_of_loading(device: hardware.Hardware, sharded: bool) -> hardware.Hardware:
    return replace(device, device=fsdp.place_of_loading()) if sharded else device


def _accelerator(args: transformers.TrainingArguments) -> Accelerator:
    """Make what does DDP, fp16's loss scaling and clipping. snaketune itself accumulates, and sets bf16's autocast."""
    ddp = DistributedDataParallelKwargs(
        find_unused_parameters=args.ddp_find_unused_parameters,
        broadcast_buffers=args.ddp_broadcast_buffers,
        **({} if args.ddp_bucket_cap_mb is None else {"bucket_cap_mb": args.ddp_bucket_cap_mb}),
    )
    return Accelerator(
        mixed_precision="fp16" if args.fp16 else "no",
        gradient_accumulation_plugin=GradientAccumulationPlugin(num_steps=1),  # whatever the environment says
        kwargs_handlers=[ddp],
    )


def _make_ready(runner: ModelRunner, method: Method) -> None:
    """Shard the model if that is asked for, and prove its fast paths."""
    run, device, model = method.run, method.run.hardware, runner.model
    if run.sharded:
        fsdp.shard(model, device.device, device.dtype, run.shards, run.unsharded)
    if run.spec.share_prefixes and method.may_share:
        self_check.enable_fast_paths(runner, run.schedule.sequences_of(0), device, bool(method.balance))
    pictured = run.schedule.rows.with_images() + run.test.with_images()
    image_check.require(runner, (each.ids for each in pictured), device, bool(method.balance))
    if run.sharded:
        model.reshard()
    if device.dtype != torch.float32:
        adapters.leave_casts_to_autocast(model)


def _loss_checks(spec: Model, schedule: Schedule) -> dict[str, Any]:
    """Evaluate when early stopping checks the loss, so that trackers get it, and a reference scores its rows."""
    if not spec.early_stopping or spec.early_stopping.metric != "loss" or "eval_strategy" in spec.train:
        return {}
    return {"eval_strategy": "steps", "eval_steps": settings.steps_between_checks(spec, schedule)}


def _write_result(loop: TrainLoop, out: Path, resumed: int) -> None:
    run = loop.run
    changed, history = start.share_changed(run.model, loop.start_sample), run.history
    if not changed and loop.overflows:
        raise UserError(
            "training changed no weight, since fp16 overflowed until the last step. Train for more steps, or in fp32, "
            "with `train.bf16` and `train.fp16` both false."
        )
    if not changed:
        raise UserError(
            "training changed no weight, so no model was saved. Raise `train.learning_rate`, or train for more steps "
            "than the warm-up takes."
        )
    if not all(values.isfinite().all() for values in start.sample(run.model).values()):
        raise UserError(f"step {len(history.loss)} left weights that are not finite. Lower `train.learning_rate`.")
    writes = run.is_main_process
    best = run.state.best_global_step if loop.keeps_best else None
    if best is None or best == len(history.loss):
        run.trainee.save(run.model, out, writes)
    elif writes:
        source = loop.work / f"checkpoint-{best}"
        if (listing := checkpoints.listing(source)) is None:
            raise UserError(f"{source}, the best checkpoint, is damaged. Delete {loop.work} and run again.")
        for file in listing[checkpoints.MODEL_FILES]:
            shutil.copyfile(source / file, out / file)
    if not writes:
        return
    if run.trainee.merges_parent:
        shutil.copytree(loop.work / MERGED_START, out / MERGED_START)
    resolved = run.trainee.resolved
    details: dict[str, Any] = {
        "learning_rate": run.args.learning_rate,
        "default_learning_rate": defaults.learning_rate(resolved),
        "chosen": resolved.chosen,
        **({"trials": resolved.trials} if resolved.trials else {}),
        "resumed_from_step": resumed,
        "weights_changed": changed,
        "kept_step": best or len(history.loss),
        "held_out": run.test.split,
        "shared_prefixes": run.runner.shares_prefixes,
        "fast_paths": fast_paths.report(),
        "hardware": str(run.hardware),
        "peak_card_bytes": torch.cuda.max_memory_allocated() if run.hardware.device.type == "cuda" else None,
        "processes": run.args.world_size,
    }
    if loop.stopper:
        details["early_stopping"] = {"metric": loop.stopper.spec.metric, "planned_steps": run.schedule.steps}
    figures = asdict(history)
    if not history.images:
        del figures["images"], figures["images_encoded"]
    elif run.runner.images.encoder.changing != "all":
        trained_on = (each for step in range(len(history.loss)) for each in run.schedule.sequences_of(step))
        figures["images_encoded"] = len({name for each in trained_on for name in image_ids.names_in(each.ids)})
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
