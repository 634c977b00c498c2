"""DPO's and KTO's reference: the starting model's scores, which cannot change, and so are computed once."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from hashlib import blake2b
from itertools import islice
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from datasets import Dataset

from snaketune.models.hardware import to_device
from snaketune.terminal import Progress
from snaketune.tokens.store import TokenRows, Tokens
from snaketune.training.stepwise import Stepwise, padded

FILE = "reference.npz"
AT_ONCE = 20_000
"""Sequences that are sorted together, and so share their prefixes across steps."""


class Referenced(Stepwise):
    """The scores are kept beside the checkpoints. A resumed run that lacks some loads the starting model anew."""

    trl: Any

    def needs(self, rows: TokenRows, chosen: list[int]) -> list[Tokens]:
        """The sequences of a batch that the reference must score."""
        return [sequence for row in chosen for sequence in rows[row]]

    def start_trl(self, model: Any, settings: Any, tokenizer: Any) -> None:
        nothing = Dataset.from_dict({"prompt": [""]})
        # TRL would add a `ref` adapter, hash every weight and replace the output layer, none of which is used here.
        unused: Any = dict.fromkeys(("is_peft_model", "hash_module", "add_fused_lm_head"), lambda *_, **__: None)
        with patch.multiple(sys.modules[self.trl.__module__], **unused):
            self.trl.__init__(
                self, model, args=settings, train_dataset=nothing, eval_dataset=nothing, processing_class=tokenizer
            )

    def _precompute_ref_logps(self, dataset: Any, *_: Any) -> Any:
        return dataset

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

    def trl_loss(self, sequences: list[Tokens], flat: torch.Tensor, order: Any, **inputs: Any) -> torch.Tensor:
        """TRL's own mean loss of these sequences, in that order, with log-probabilities in place of a model."""
        log_probs, mask = padded(flat, [int(np.count_nonzero(sequence.trained)) for sequence in sequences])
        zeros = torch.zeros_like(log_probs)
        output = SimpleNamespace(log_probs=log_probs[order], entropy=zeros, mean_logits=zeros, is_top1=zeros.bool())
        mask = torch.nn.functional.pad(mask[order], (1, 0))  # one token of prompt
        inputs |= dict.fromkeys(("input_ids", "attention_mask", "completion_mask"), mask)
        with self.alone():
            return self.trl._compute_loss(self, lambda **_: output, inputs, False)


def _key(sequence: Tokens) -> int:
    return int.from_bytes(blake2b(sequence.ids.tobytes() + sequence.trained.tobytes(), digest_size=8).digest())
