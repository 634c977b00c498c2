"""One optimizer step of any method: its rows, cut into passes under the token budget and divided among the cards.

One item of TRL's loader is one whole step, whose rows the schedule knows by the step's number. A method says what a
step holds and what each pass adds to its loss.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import gather_object

from snaketune.models import forward, in_place, loading, scoring
from snaketune.models.hardware import Hardware
from snaketune.terminal import say
from snaketune.tokens.order import Schedule
from snaketune.tokens.store import TokenRows, Tokens
from snaketune.training import rounding
from snaketune.training.start import Trainee
from snaketune.training.trainer import Guarded

NOT_MEASURED = ("entropy", "mean_token_accuracy", "logits/chosen", "logits/rejected", "num_tokens")
"""TRL's logs that would need whole logits."""


class Run(NamedTuple):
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


class _Sharded(torch.nn.Module):
    def __init__(self, module: Any) -> None:
        super().__init__()
        self.module = module

    def forward(self, **keywords: Any) -> Any:
        return self.module(**keywords)


class Stepwise(Guarded):
    """A mixin, before one of TRL's trainers."""

    temperature = 1.0
    processing_class: Any
    callback_handler: Any
    train: Callable[..., Any]
    _metrics: dict[str, Any]

    def __init__(self, model: Any, settings: Any, tokenizer: Any, run: Run) -> None:
        self.trainee, self.schedule, self.test, self.hardware, self.sharded, self.max_length = run
        self.spec = self.trainee.config.models[self.trainee.name]
        self.share, self.pass_size, self.held = False, 1, ExitStack()
        self.buffers: in_place.Buffers | None = None
        inner = loading.causal_model(model)
        padding, stops = getattr(inner.config, "pad_token_id", None), inner.generation_config.to_diff_dict()
        self.start_trl(model, settings, tokenizer)
        # TRL writes the tokenizer's special tokens into the model, where they may not be the template's.
        inner.config.pad_token_id, inner.generation_config = padding, type(inner.generation_config)(**stops)
        self.processing_class = None
        self.balance: float = getattr(self, "aux_loss_enabled", 0) and self.router_aux_loss_coef  # type: ignore[attr-defined]
        self.aux_loss_enabled = False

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
        batch = self.batch(self.schedule.rows, self.schedule.rows_of(self.state.global_step))
        targets = sum(int(np.count_nonzero(sequence.trained)) for unit in batch.units for sequence in unit)
        ranks, passes = self.args.world_size, self._my_passes(batch.units)
        idle = [Tokens(self.schedule.rows.ids[:2], np.array([0, 1], np.uint8))]
        self.step_loss = torch.zeros((), device=self.hardware.device)
        # One autocast around all passes, so that each weight is cast once a step.
        with self.hardware.autocast(cache=not self.sharded):
            for number, members in enumerate(passes, 1):
                waits = ranks > 1 and not self.sharded and number < len(passes)
                sequences = [sequence for index in members for sequence in batch.units[index]]
                with model.no_sync() if waits else nullcontext():
                    scores = forward.log_probs(
                        model, sequences or idle, self.share, bool(self.balance), self.temperature
                    )
                    with self.hardware.autocast(enabled=False):
                        loss = batch.loss(members, scores.log_probs) if members else 0 * scores.log_probs.sum()
                        if members and scores.balance_loss is not None:
                            loss = loss + self.balance * scores.balance_loss * len(scores.log_probs) / targets
                        # Each pass gives its part of the whole step's loss, and DDP and FSDP average the ranks.
                        self.accelerator.backward(loss * ranks)
                self.step_loss += loss.detach()
        self.history.tokens += sum(len(sequence.ids) for unit in batch.units for sequence in unit)
        return self.step_loss * ranks

    def _my_passes(self, units: list[list[Tokens]]) -> list[list[int]]:
        """This rank's share of the step. A rank with fewer passes than it must make adds empty ones."""
        ranks = self.args.world_size
        passes = forward.passes_of_units(units, self.share, self.pass_size) if units else []
        if self.share and 0 < len(passes) < ranks:
            passes = forward.passes_of_units(units, True, sum(tokens for _, tokens in passes) * 9 // (8 * ranks))
        self.history.tokens_computed += sum(tokens for _, tokens in passes)
        shares: list[list[list[int]]] = [[] for _ in range(ranks)]
        loads = [0] * ranks
        for members, tokens in sorted(passes, key=lambda each: -each[1]):
            rank = loads.index(min(loads))
            shares[rank].append(members)
            loads[rank] += tokens
        mine = shares[self.args.process_index]
        return mine + [[]] * (max(1, *map(len, shares if self.sharded else [mine])) - len(mine))

    def scores_of(self, model: Any, sequences: Sequence[Tokens], advance: Any = lambda _: None) -> list[np.ndarray]:
        """Log-probabilities without gradients, on every rank. Ranks divide the work, unless they hold shards."""
        ranks = 1 if self.sharded else self.args.world_size
        part = slice(self.args.process_index % ranks, None, ranks)
        with self.not_training(model):
            found = scoring.token_log_probs(model, sequences, self.share, advance, self.temperature, part)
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

    @contextmanager
    def alone(self) -> Iterator[None]:
        """TRL's losses would wait for the other ranks to gather their logs, though those make other passes."""
        accelerator = self.accelerator
        calls = dict.fromkeys(("gather", "gather_for_metrics", "reduce"), lambda tensor, **_: tensor)
        self.accelerator = SimpleNamespace(device=accelerator.device, num_processes=1, process_index=0, **calls)
        try:
            yield
        finally:
            self.accelerator = accelerator
            for logs in self._metrics.values():
                for name in NOT_MEASURED:
                    logs.pop(name, None)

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

    def evaluate(self, *_: Any, **__: Any) -> dict[str, float]:
        self.model.eval()
        if self.buffers:
            self.buffers.refresh()
        metrics = {"eval_loss": self.test_loss()}
        self.history.test_loss.append({"step": self.state.global_step, "loss": metrics["eval_loss"]})
        say(f"test loss {metrics['eval_loss']:.3f} at step {self.state.global_step}")
        self.log(dict(metrics))  # type: ignore[attr-defined]
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics


def padded(flat: torch.Tensor, counts: Sequence[int], width: int = 0) -> tuple[torch.Tensor, torch.Tensor]:
    """A row for each sequence's log-probabilities, as TRL's losses take them; and which entries are real."""
    lengths = torch.tensor(counts, device=flat.device)
    mask = torch.arange(max(width, *counts), device=flat.device) < lengths[:, None]
    return flat.new_zeros(mask.shape).masked_scatter(mask, flat), mask.long()
