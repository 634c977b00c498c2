"""One optimizer step of any method: its rows, cut into passes under the token budget and divided among the GPUs.

One item of TRL's loader is one whole step, whose rows the schedule knows by the step's number. A method says what a
step holds and what each pass adds to its loss.
"""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import gather_object

from snaketune.compute import experts, forward, no_grad
from snaketune.compute.cpu import in_place
from snaketune.errors import UserError
from snaketune.models import loading
from snaketune.models.hardware import Hardware, is_out_of_memory, to_device
from snaketune.terminal import say
from snaketune.tokens import tree as trees
from snaketune.tokens.order import Schedule
from snaketune.tokens.store import TokenRows, Tokens
from snaketune.training import passes, rounding
from snaketune.training.noise import Noise
from snaketune.training.start import Trainee
from snaketune.training.trainer import Guarded

CHECKPOINTING = "activation_checkpointing"


class TrainSetup(NamedTuple):
    trainee: Trainee
    schedule: Schedule
    test: TokenRows
    hardware: Hardware
    sharded: bool
    max_length: int


class Batch(NamedTuple):
    units: list[list[Tokens]]
    """The sequences of a unit, such as a pair, meet in one pass."""
    loss: Callable[[list[int], torch.Tensor], torch.Tensor]
    """From some units' numbers and their trained tokens' log-probabilities, to their part of the batch's loss."""


class Step(NamedTuple):
    batch: Batch
    passes: list[passes.Pass]
    """This rank's."""
    tokens: int
    """That all ranks compute."""


class _Sharded(torch.nn.Module):
    def __init__(self, module: Any) -> None:
        super().__init__()
        self.module = module

    def forward(self, **keywords: Any) -> Any:
        return self.module(**keywords)


class TrainLoop(Guarded):
    """A mixin, before one of TRL's trainers."""

    temperature = 1.0
    may_share = True
    """False where another model that reads the same passes cannot take a tree."""
    looks_ahead = True
    """`batch` does not use the model, so the next step can be made ready while the device works on this one."""
    processing_class: Any
    callback_handler: Any
    train: Callable[..., Any]

    def __init__(self, model: Any, settings: Any, tokenizer: Any, run: TrainSetup) -> None:
        self.trainee, self.schedule, self.test, self.hardware, self.sharded, self.max_length = run
        self.spec = self.trainee.resolved.spec
        self.share, self.pass_size, self.held = False, 1, ExitStack()
        self.buffers: in_place.Buffers | None = None
        inner = loading.causal_model(model)
        padding, stops = getattr(inner.config, "pad_token_id", None), inner.generation_config.to_diff_dict()
        if self.spec.train.get("router_aux_loss_coef") and not experts.has_experts(inner.config):
            at = f"models.{self.trainee.name}.train.router_aux_loss_coef"
            raise UserError(f"{at}: the base has no experts to balance. Remove it.")
        self.start_trl(model, settings, tokenizer)
        # TRL writes the tokenizer's special tokens into the model, where they may not be the template's.
        inner.config.pad_token_id, inner.generation_config = padding, type(inner.generation_config)(**stops)
        self.processing_class = None
        balances = getattr(self, "aux_loss_enabled", False) and experts.has_experts(inner.config)
        self.balance: float = self.router_aux_loss_coef if balances else 0.0  # type: ignore[attr-defined]
        self.noted: dict[bool, dict[str, tuple[Any, int]]] = {True: {}, False: {}}
        self.ahead: Step | None = None
        self.noise = Noise(model, settings.neftune_noise_alpha) if settings.neftune_noise_alpha else None
        self.neftune_noise_alpha = None

    def start_trl(self, model: Any, settings: Any, tokenizer: Any) -> None:
        raise NotImplementedError

    def batch(self, rows: TokenRows, chosen: list[int]) -> Batch:
        raise NotImplementedError

    def prepare(self, as_it_started: Callable[[], Any]) -> None:
        """Before the first step, after a resume too. The argument gives the model as it was before any training."""

    def _prepare_dataset(self, dataset: Any, *_: Any) -> Any:
        """TRL gets a stand-in, since the tokens stage has prepared the rows."""
        return dataset

    def _move_model_to_device(self, model: Any, device: torch.device) -> None:
        """It was loaded there, or goes there shard by shard."""

    def _wrap_model(self, model: Any, *arguments: Any, **keywords: Any) -> Any:
        """Given back anything but the model itself, the trainer leaves out DDP."""
        return _Sharded(model) if self.sharded else super()._wrap_model(model, *arguments, **keywords)  # type: ignore[misc]

    def create_optimizer(self, *arguments: Any, **keywords: Any) -> Any:
        made = self.optimizer is None
        optimizer = super().create_optimizer(*arguments, **keywords)  # type: ignore[misc]
        if made and self.spec.stochastic_rounding and not self.trainee.adapts:
            rounding.install(optimizer, lambda: self.args.seed + self.state.global_step)
        return optimizer

    def get_train_dataloader(self) -> list[dict[str, Any]]:
        return [{}] * self.schedule.steps_per_epoch

    def get_resumed_dataloader(self, dataloader: list[dict[str, Any]], num_batches: int) -> list[dict[str, Any]]:
        return dataloader[num_batches:]

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        model.train()
        if hasattr(self.optimizer, "train"):
            self.optimizer.train()
        if self.buffers:
            self.buffers.begin_step()
        step, self.ahead = self.ahead or self._plan(self.state.global_step), None
        if self.noise:
            self.noise.draw(self.args.seed, self.state.global_step, step.batch.units)
        while not self._fits(model, step):
            step = self._smaller(step)
        self.history.tokens += sum(len(sequence.ids) for unit in step.batch.units for sequence in unit)
        self.history.tokens_computed += step.tokens
        return self.step_loss * self.args.world_size

    def meanwhile(self) -> None:
        if self.looks_ahead and self.state.global_step + 1 < self.schedule.steps:
            self.ahead = self._plan(self.state.global_step + 1)

    @property
    def _rules(self) -> trees.Rules:
        return forward.rules_for(loading.causal_model(self.model).config, bool(self.balance))

    def _plan(self, number: int) -> Step:
        batch, ranks = self.batch(self.schedule.rows, self.schedule.rows_of(number)), self.args.world_size
        cut = passes.Cutter(batch.units, self.share, self._rules)
        shares, tokens = cut.among(ranks, self.pass_size)
        mine = shares[self.args.process_index]
        # A rank with fewer passes than it must make adds empty ones.
        mine += [[]] * (max(1, *map(len, shares if self.sharded else [mine])) - len(mine))
        return Step(batch, [cut.made(members) for members in mine], tokens)

    def _fits(self, model: Any, step: Step) -> bool:
        """Makes the step's passes, unless memory runs out where they can be made again."""
        self.alone_so_far = not self.sharded
        try:
            self._make_passes(model, step)
        except (RuntimeError, MemoryError) as error:
            divisible = any(len(each.members) > 1 for each in step.passes)
            may_checkpoint = not self.args.activation_checkpointing and self.spec.setting(CHECKPOINTING) is None
            if not (is_out_of_memory(error) and self.alone_so_far and (divisible or may_checkpoint)):
                raise
            return False
        return True

    def _smaller(self, step: Step) -> Step:
        """The same rows in passes of half the size, from no gradients."""
        self.model.zero_grad()
        if self.buffers:
            self.buffers.begin_step()
        gc.collect()
        self.history.out_of_memory += 1
        if all(len(each.members) <= 1 for each in step.passes):
            say("a single row ran out of memory, so activation checkpointing is on from here")
            self.args.activation_checkpointing = True
            self.model.activation_checkpointing_enable()
            return step
        cut = passes.Cutter(step.batch.units, self.share, self._rules)
        if self.args.world_size == 1:  # ranks must divide later steps alike
            sizes = (each.tokens if self.share else len(each.members) for each in step.passes)
            self.pass_size = max(1, max(sizes) // 2)
        halves = [cut.made(half) for each in step.passes for half in passes.halves(each.members)]
        say(f"a pass ran out of memory, so the step is made again in {len(halves)} smaller ones")
        before, after = (sum(each.tokens for each in some) for some in (step.passes, halves))
        return Step(step.batch, halves, step.tokens + after - before)

    def _make_passes(self, model: Any, step: Step) -> None:
        ranks, config = self.args.world_size, loading.causal_model(self.model).config
        self.step_loss = torch.zeros((), device=self.hardware.device)
        chosen = self._experts_chosen(model, step.passes[1:])
        # One autocast around all passes, so that each weight is cast once a step.
        with self.hardware.autocast(cache=not self.sharded):
            for number, each in enumerate(step.passes, 1):
                waits = ranks > 1 and not self.sharded and number < len(step.passes)
                with model.no_sync() if waits else nullcontext():
                    scores = self._scores(model, each)
                    with self.hardware.autocast(enabled=False):
                        real = bool(each.members)
                        loss = step.batch.loss(each.members, scores.log_probs) if real else 0 * scores.log_probs.sum()
                        if scores.routing and number == 1:
                            self.alone_so_far &= ranks == 1
                            chosen = self.accelerator.reduce(chosen + real * scores.routing.chosen, "sum")
                        if scores.routing and real:
                            loss = loss + self.balance * experts.balance_loss(scores.routing, chosen, config)
                        self.alone_so_far &= ranks == 1 or waits
                        # Each pass gives its part of the whole step's loss, and DDP and FSDP average the ranks.
                        self.accelerator.backward(loss * ranks)
                self.step_loss += loss.detach()

    def _scores(self, model: Any, each: passes.Pass) -> forward.ForwardOutput:
        return forward.log_probs(model, each.sequences, self.share, bool(self.balance), self.temperature, each.tree)

    def _experts_chosen(self, model: Any, later: list[passes.Pass]) -> Any:
        """A balance loss weighs each expert by how often the whole step chose it, so later passes are counted first."""
        if not (self.balance and later):
            return 0
        with torch.no_grad(), self.hardware.autocast(cache=not self.sharded):
            routings = [self._scores(model if self.sharded else self.model, each).routing for each in later]
        return sum(routing.chosen for routing, each in zip(routings, later, strict=True) if routing and each.members)

    def scores_of(self, model: Any, sequences: Sequence[Tokens], advance: Any = lambda _: None) -> list[np.ndarray]:
        """Log-probabilities without gradients, on every rank. Ranks divide the work, unless they hold shards."""
        ranks = 1 if self.sharded else self.args.world_size
        part = slice(self.args.process_index % ranks, None, ranks)
        with self.not_training(model):
            found = no_grad.token_log_probs(model, sequences, self.share, advance, self.temperature, part)
        for others in gather_object([found]) if ranks > 1 else ():
            found |= others
        return [found[index] for index in range(len(sequences))]

    @contextmanager
    def not_training(self, model: Any) -> Iterator[None]:
        was_training = model.training
        model.eval()
        with torch.no_grad(), self.hardware.autocast(cache=not self.sharded):
            yield
        if self.sharded:
            model.reshard()
        model.train(was_training)

    def note(self, count: int, figures: dict[str, torch.Tensor]) -> None:
        """For the next log: `count` more values of each figure. Their sums stay on the device until then."""
        noted = self.noted[self.model.training]
        for name, values in figures.items() if count else ():
            total, before = noted.get(name, (0, 0))
            noted[name] = total + values.detach().sum(), before + count

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        noted, prefix = self.noted[self.model.training], "" if self.model.training else "eval_"
        ranks = gather_object([{name: (float(total), count) for name, (total, count) in noted.items()}])
        noted.clear()
        for name in dict.fromkeys(name for rank in ranks for name in rank):
            totals, counts = zip(*(rank[name] for rank in ranks if name in rank), strict=True)
            logs[prefix + name] = sum(totals) / sum(counts)
        super().log(logs, start_time)  # type: ignore[misc]

    def test_batches(self) -> list[list[int]]:
        size = self.schedule.rows_per_step
        return [list(range(first, min(first + size, len(self.test)))) for first in range(0, len(self.test), size)]

    def test_loss(self) -> float:
        total = 0.0
        for rows in self.test_batches():
            batch = self.batch(self.test, rows)
            scores = np.concatenate(self.scores_of(self.model, [each for unit in batch.units for each in unit]))
            total += len(rows) * float(batch.loss(list(range(len(batch.units))), forward.on(self.model, scores)))
        return total / len(self.test)

    def held_out_loss(self) -> float:
        """It is measured once for a step, whoever asks."""
        step, known = self.state.global_step, self.history.test_loss
        if not known or known[-1]["step"] != step:
            self.model.eval()
            if self.buffers:
                self.buffers.refresh()
            known.append({"step": step, "loss": self.test_loss()})
            say(f"{self.test.split} loss {known[-1]['loss']:.3f} at step {step}")
        return known[-1]["loss"]

    def evaluate(self, *_: Any, **__: Any) -> dict[str, float]:
        self.model.eval()
        metrics = {"eval_loss": self.held_out_loss()}
        self.log(dict(metrics))
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics


def padded(flat: torch.Tensor, counts: Sequence[int], width: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
    """A row for each sequence's log-probabilities, and which entries are real."""
    mask = np.arange(max(width, *counts)) < np.array(counts)[:, None]
    places, real = (to_device(each, flat.device) for each in (np.flatnonzero(mask), mask.astype(np.int64)))
    return flat.new_zeros(mask.size).index_copy(0, places, flat).view(mask.shape), real
