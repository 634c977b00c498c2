"""Supervised fine-tuning: TRL's trainer, with each optimizer step computed as a few prefix trees."""

from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from snaketune.models import forward, in_place, scoring
from snaketune.models.hardware import Hardware
from snaketune.terminal import say
from snaketune.tokens.order import Schedule
from snaketune.tokens.store import TokenRows, Tokens
from snaketune.training.trainer import Guarded


class _Sharded(torch.nn.Module):
    def __init__(self, module: Any) -> None:
        super().__init__()
        self.module = module

    def forward(self, **keywords: Any) -> Any:
        return self.module(**keywords)


class Trainer(Guarded, SFTTrainer):
    """One item of its loader is one whole step, whose rows the schedule knows by the step's number."""

    def __init__(
        self,
        model: Any,
        settings: SFTConfig,
        tokenizer: Any,
        schedule: Schedule,
        test: TokenRows,
        hardware: Hardware,
        sharded: bool,
    ) -> None:
        self.schedule, self.test, self.hardware = schedule, test, hardware
        self.share, self.pass_size, self.sharded = False, 1, sharded
        self.buffers: in_place.Buffers | None = None
        nothing = Dataset.from_dict({"input_ids": [[0]], "labels": [[0]]})
        SFTTrainer.__init__(
            self, model, settings, list, train_dataset=nothing, eval_dataset=nothing, processing_class=tokenizer
        )
        # The trainer would make the model's stop tokens the tokenizer's, which may not be the template's.
        self.processing_class = None

    def _move_model_to_device(self, model: Any, device: torch.device) -> None:
        """It was loaded there, or goes there shard by shard."""

    def _wrap_model(self, model: Any, *arguments: Any, **keywords: Any) -> Any:
        """Given back anything but the model itself, the trainer leaves out DDP."""
        return _Sharded(model) if self.sharded else super()._wrap_model(model, *arguments, **keywords)

    def get_train_dataloader(self) -> list[dict[str, Any]]:
        return [{}] * self.schedule.steps_per_epoch

    def get_resumed_dataloader(self, dataloader: list[dict[str, Any]], num_batches: int) -> list[dict[str, Any]]:
        return dataloader[num_batches:]

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> torch.Tensor:
        model.train()
        if hasattr(self.optimizer, "train"):
            self.optimizer.train()
        sequences = self.schedule.sequences_of(self.state.global_step)
        targets = sum(np.count_nonzero(sequence.trained) for sequence in sequences)
        ranks = self.args.world_size
        self.step_loss = torch.zeros((), device=self.hardware.device)
        passes = self._my_passes(sequences)
        if self.buffers:
            self.buffers.begin_step()
        # One autocast around all passes, so that each weight is cast once a step.
        with self.hardware.autocast(cache=not self.sharded):
            for number, (batch, weight) in enumerate(passes, 1):
                waits = ranks > 1 and not self.sharded and number < len(passes)
                with model.no_sync() if waits else nullcontext():
                    scores = forward.log_probs(model, batch, self.share, balance=self.aux_loss_enabled)
                    loss = -scores.log_probs.sum()
                    if scores.balance_loss is not None:
                        loss = loss + self.router_aux_loss_coef * scores.balance_loss * len(scores.log_probs)
                    # The whole step's targets divide it, on every rank. DDP and FSDP then average the ranks.
                    loss = loss * (weight / targets)
                    with self.hardware.autocast(enabled=False):
                        self.accelerator.backward(loss * ranks)
                self.step_loss += loss.detach()
        self.history.tokens += sum(len(sequence.ids) for sequence in sequences)
        return self.step_loss * ranks

    def _my_passes(self, sequences: list[Tokens]) -> list[tuple[list[Tokens], float]]:
        """This rank's share of the step. A rank with fewer passes than it must make adds some that weigh nothing."""
        ranks, size = self.args.world_size, self.pass_size
        passes = forward.passes(sequences, self.share, size)
        if self.share and len(passes) < ranks:
            passes = forward.passes(sequences, True, sum(tokens for _, tokens in passes) * 9 // (8 * ranks))
        self.history.tokens_computed += sum(tokens for _, tokens in passes)
        shares: list[list[tuple[list[Tokens], float]]] = [[] for _ in range(ranks)]
        loads = [0] * ranks
        for members, tokens in sorted(passes, key=lambda each: -each[1]):
            rank = loads.index(min(loads))
            shares[rank].append(([sequences[index] for index in members], 1.0))
            loads[rank] += tokens
        mine = shares[self.args.process_index]
        idle = [Tokens(sequences[0].ids[:2], np.array([0, 1], np.uint8))], 0.0
        return mine + [idle] * ((max(map(len, shares)) if self.sharded else 1) - len(mine))

    def evaluate(self, *_: Any, **__: Any) -> dict[str, float]:
        sequences = [sequence for row in range(len(self.test)) for sequence in self.test[row]]
        self.model.eval()
        if self.buffers:
            self.buffers.refresh()
        with self.hardware.autocast(cache=not self.sharded):
            total = scoring.summed_log_probs(self.model, sequences, self.share).sum()
        if self.sharded:
            self.model.reshard()
        metrics = {"eval_loss": float(-total / np.count_nonzero(self.test.trained))}
        self.history.test_loss.append({"step": self.state.global_step, "loss": metrics["eval_loss"]})
        say(f"test loss {metrics['eval_loss']:.3f} at step {self.state.global_step}")
        self.log(dict(metrics))
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics
