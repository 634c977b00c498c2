"""The gradients of one optimizer step: its batch, cut into passes under the token budget and divided among the GPUs."""

import gc
from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from accelerate.utils import release_memory

from snaketune.compute import experts
from snaketune.models.hardware import is_out_of_memory
from snaketune.terminal import say
from snaketune.tokens import image_ids
from snaketune.tokens.store import Tokens
from snaketune.training import passes
from snaketune.training.method import Batch, Method
from snaketune.training.neftune import Noise


class StepPlan(NamedTuple):
    """A batch, and the passes in which it is computed."""

    batch: Batch
    passes: list[passes.Pass]
    """This rank's."""
    tokens: int
    """That all ranks compute."""
    images: int = 0
    """The distinct ones of each pass, on all ranks."""


class Gradients:
    """Runs a step's forward and backward passes, and smaller ones if memory runs out."""

    def __init__(self, method: Method) -> None:
        self.method, self.run, self.args, self.accelerator = method, method.run, method.args, method.run.accelerator
        self.wrapped: torch.nn.Module = self.run.model
        """The model, in DDP's wrapper once training has begun."""
        self.ahead: StepPlan | None = None
        self.can_repeat = True
        """This rank has not yet met another in this step, and so can begin the step again by itself."""
        alpha = self.args.neftune_noise_alpha
        self.noise = Noise(self.run.runner, alpha) if alpha else None

    def begin(self) -> None:
        """Make the model ready for training passes."""
        release_memory()  # of a starting model that was loaded as a reference
        if self.args.activation_checkpointing:
            self._enable_activation_checkpointing()
        if not self.run.sharded:
            self.wrapped = self.accelerator.prepare(self.run.model)

    def _enable_activation_checkpointing(self) -> None:
        model, options = self.run.model, dict(self.args.activation_checkpointing_kwargs or {})
        if options.pop("selective", False):
            from trl.models import enable_selective_activation_checkpointing

            enable_selective_activation_checkpointing(model)
        if options.get("use_reentrant"):  # or a layer whose input comes from frozen embeddings gets no gradients
            model.enable_input_require_grads()
        own = {name: options.pop(name) for name in ("every_n_layers", "offload") if name in options}
        model.activation_checkpointing_enable(activation_checkpointing_kwargs=options or None, **own)

    def accumulate(self, step: int) -> torch.Tensor:
        """Leave the step's gradients in the model, and return this rank's part of its loss."""
        run = self.run
        if run.runner.buffers:
            run.runner.buffers.begin_step()
        plan, self.ahead = self.ahead or self._plan(step), None
        if self.noise:
            self.noise.draw(self.args.seed, step, plan.batch.units)
        while (loss := self._try_passes(plan)) is None:
            plan = self._smaller(plan)
        run.history.tokens += sum(len(sequence.ids) for unit in plan.batch.units for sequence in unit)
        run.history.tokens_computed += plan.tokens
        run.history.images += len(self._images(plan.batch.units))
        run.history.images_encoded += plan.images
        return loss

    def plan_ahead(self, step: int) -> None:
        """Plan a step on the host, while the device finishes the one before."""
        if self.method.looks_ahead and step < self.run.schedule.steps:
            self.ahead = self._plan(step)

    def _plan(self, step: int) -> StepPlan:
        run = self.run
        batch = self.method.batch(run.schedule.rows, run.schedule.rows_of(step))
        cut = passes.Cutter(batch.units, run.runner.shares_prefixes, self.method.tree_rules)
        shares, tokens = cut.among(self.args.world_size, run.pass_size)
        images = sum(len(set(self._images(batch.units[n] for n in members))) for share in shares for members in share)
        mine = shares[self.args.process_index]
        # A rank with fewer passes than it must make adds empty ones.
        mine += [[]] * (max(1, *map(len, shares if run.sharded else [mine])) - len(mine))
        return StepPlan(batch, [cut.made(members) for members in mine], tokens, images)

    def _images(self, units: Iterable[list[Tokens]]) -> list[str]:
        sequences = (each for unit in (units if self.run.schedule.rows.images else ()) for each in unit)
        return [name for each in sequences for name in image_ids.names_in(each.ids)]

    def _try_passes(self, plan: StepPlan) -> torch.Tensor | None:
        """Make the passes. Gives None if memory ran out where they can be made again in less."""
        self.can_repeat = not self.run.sharded
        try:
            return self._make_passes(plan)
        except (RuntimeError, MemoryError) as error:
            divisible = any(len(each.members) > 1 for each in plan.passes)
            undecided = self.run.spec.setting("activation_checkpointing") is None
            may_checkpoint = undecided and not self.args.activation_checkpointing
            if not (is_out_of_memory(error) and self.can_repeat and (divisible or may_checkpoint)):
                raise
            return None

    def _smaller(self, plan: StepPlan) -> StepPlan:
        """Plan the same batch in passes of half the size, from no gradients."""
        run = self.run
        run.model.zero_grad()
        if run.runner.buffers:
            run.runner.buffers.begin_step()
        for free in run.on_low_memory:
            free()
        gc.collect()
        run.history.out_of_memory += 1
        if all(len(each.members) <= 1 for each in plan.passes):
            say("a single row ran out of memory, so activation checkpointing is on from here")
            self.args.activation_checkpointing = True
            self._enable_activation_checkpointing()
            return plan
        cut = passes.Cutter(plan.batch.units, run.runner.shares_prefixes, self.method.tree_rules)
        if self.args.world_size == 1:  # ranks must divide later steps alike
            sizes = (each.tokens if run.runner.shares_prefixes else len(each.members) for each in plan.passes)
            run.pass_size = max(1, max(sizes) // 2)
        halves = [cut.made(half) for each in plan.passes for half in passes.halves(each.members)]
        say(f"a pass ran out of memory, so the step is made again in {len(halves)} smaller ones")
        before, after = (sum(each.tokens for each in some) for some in (plan.passes, halves))
        return StepPlan(plan.batch, halves, plan.tokens + after - before, plan.images)

    def _make_passes(self, plan: StepPlan) -> torch.Tensor:
        run, ranks = self.run, self.args.world_size
        total = torch.zeros((), device=run.hardware.device)
        chosen = self._experts_chosen(plan.passes[1:])
        # One autocast around all passes, so that each weight is cast once a step.
        with run.hardware.autocast(cache=not run.sharded):
            for number, each in enumerate(plan.passes, 1):
                defers_sync = run.copies > 1 and number < len(plan.passes)
                with self.accelerator.no_sync(self.wrapped) if defers_sync else nullcontext():
                    output, real = self.method.forward(self.wrapped, each), bool(each.members)
                    with run.hardware.autocast(enabled=False):
                        loss = plan.batch.loss(each.members, output.log_probs) if real else 0 * output.log_probs.sum()
                        if output.routing and number == 1:
                            self.can_repeat &= ranks == 1
                            chosen = self.accelerator.reduce(chosen + real * output.routing.chosen, "sum")
                        if output.routing and real:
                            imbalance = experts.balance_loss(output.routing, chosen, run.model.config)
                            loss = loss + self.method.balance * imbalance
                        self.can_repeat &= ranks == 1 or defers_sync
                        # Each pass gives its part of the whole step's loss, and DDP and FSDP average the ranks.
                        self.accelerator.backward(loss * ranks)
                total += loss.detach()
        return total

    def _experts_chosen(self, later: list[passes.Pass]) -> Any:
        """Count how often a step's later passes choose each expert, which the first pass's balance loss needs."""
        if not (self.method.balance and later):
            return 0
        with torch.no_grad(), self.run.hardware.autocast(cache=not self.run.sharded):
            routings = [self.method.forward(self.run.model, each).routing for each in later]
        return sum(routing.chosen for routing, each in zip(routings, later, strict=True) if routing and each.members)
