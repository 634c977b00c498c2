"""DPO's and KTO's reference: the starting model's scores, which cannot change, and so are computed once."""

import time
from collections.abc import Callable, Iterable, Iterator
from hashlib import blake2b
from itertools import islice
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from trl.trainer.utils import disable_dropout_in_model

from snaketune.errors import UserError
from snaketune.models.hardware import to_device
from snaketune.terminal import Progress
from snaketune.tokens.store import TokenRows, Tokens
from snaketune.training.loop import TrainLoop, padded

FILE = "reference.npz"
AT_ONCE = 20_000
"""Sequences that are sorted together, and so share their prefixes across steps."""


class ReferenceLogProbs(TrainLoop):
    """The scores are kept beside the checkpoints. A resumed run that lacks some loads the starting model anew."""

    trl: Any

    def needs(self, rows: TokenRows, chosen: list[int]) -> list[Tokens]:
        """The sequences of a batch that the reference must score."""
        return [sequence for row in chosen for sequence in rows[row]]

    def start_trl(self, model: Any, settings: Any, tokenizer: Any) -> None:
        """Without the method's own constructor, which copies the adapter, loads a second model or hashes this one."""
        text, weight = model.config.get_text_config(), settings.router_aux_loss_coef
        self.aux_loss_enabled = hasattr(text, "output_router_logits")
        self.router_aux_loss_coef = getattr(text, "router_aux_loss_coef", 0.0) if weight is None else weight
        require_one_gpu(settings)
        if settings.disable_dropout:
            disable_dropout_in_model(model)
        nothing = Dataset.from_dict({"prompt": [""]})
        parent: Any = super(self.trl, self)
        parent.__init__(model, settings, train_dataset=nothing, eval_dataset=nothing)
        self._metrics: dict[str, Any] = {"train": {}, "eval": {}}

    def refuse(self, setting: str, why: str) -> None:
        raise UserError(f"models.{self.trainee.name}.train.{setting}: {why}")

    def prepare(self, as_it_started: Callable[[], Any]) -> None:
        file, began = self.work / FILE, time.perf_counter()
        self.known: dict[int, float] = {}
        if file.exists():
            with np.load(file) as saved:
                self.known = dict(zip(saved["keys"].tolist(), saved["scores"].tolist(), strict=True))
        self.accelerator.wait_for_everyone()
        if not (total := len({key for key, _ in self._lacking()})):
            return
        model, progress, lacking = as_it_started(), Progress("reference scores", total), self._lacking()
        while block := dict(islice(lacking, AT_ONCE)):
            scores = self.scores_of(model, list(block.values()), progress.advance)
            self.known.update(zip(block, (float(each.sum(dtype=np.float64)) for each in scores), strict=True))
            if self.accelerator.is_main_process:
                draft = file.with_name(f"draft-{FILE}")
                np.savez(draft, keys=np.array(list(self.known), np.uint64), scores=list(self.known.values()))
                draft.replace(file)
        self.history.train_seconds += time.perf_counter() - began

    def _lacking(self) -> Iterator[tuple[int, Tokens]]:
        batches = [(self.schedule.rows, self.schedule.rows_of(step)) for step in range(self.schedule.steps)]
        if self.args.eval_strategy != "no" or self.args.eval_on_start:
            batches += [(self.test, rows) for rows in self.test_batches()]
        keyed = ((_key(sequence), sequence) for batch in batches for sequence in self.needs(*batch))
        return (entry for entry in keyed if entry[0] not in self.known)

    def reference(self, sequences: Iterable[Tokens]) -> torch.Tensor:
        return to_device(np.array([self.known[_key(each)] for each in sequences], np.float32), self.hardware.device)


def require_one_gpu(settings: Any) -> None:
    if settings.n_gpu > 1:
        raise UserError("one process sees several GPUs. Set `resources.gpu`, or CUDA_VISIBLE_DEVICES to one GPU.")


def summed(sequences: list[Tokens], flat: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each sequence's log-probability, and its number of trained tokens."""
    log_probs, real = padded(flat, [int(np.count_nonzero(sequence.trained)) for sequence in sequences])
    return log_probs.sum(1), real.sum(1).clamp(min=1)


def _key(sequence: Tokens) -> int:
    return int.from_bytes(blake2b(sequence.ids.tobytes() + sequence.trained.tobytes(), digest_size=8).digest())
