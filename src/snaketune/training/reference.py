"""The reference of a method: the model that training started from, after a resume too."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from hashlib import blake2b
from itertools import islice

import numpy as np
import torch

from snaketune.compute import forward
from snaketune.compute.runner import ModelRunner
from snaketune.models import loading, quantization
from snaketune.terminal import Progress
from snaketune.tokens.store import TokenRows, Tokens
from snaketune.training import fsdp
from snaketune.training.context import RunContext
from snaketune.training.start import trainable

SCORES = "reference.npz"
FIRST_ADAPTER = "first_adapter.pt"
AT_ONCE = 20_000
"""Sequences that are sorted together, and so share their prefixes across steps."""


class ReferenceLogProbs:
    """The reference's scores of sequences that are known beforehand, computed once.

    They are kept beside the checkpoints. A resumed run that lacks some loads the starting model anew.
    """

    def __init__(
        self,
        run: RunContext,
        as_it_started: Callable[[], ModelRunner],
        needs: Callable[[TokenRows, list[int]], list[Tokens]] = lambda rows, chosen: [],
    ) -> None:
        """`needs` gives the sequences that a batch needs scored, beside its rows' own."""
        self.run, self.needs, self.known = run, needs, dict[int, float]()
        file, began = run.trainee.work / SCORES, time.perf_counter()
        if file.exists():
            with np.load(file) as saved:
                self.known = dict(zip(saved["keys"].tolist(), saved["scores"].tolist(), strict=True))
        run.accelerator.wait_for_everyone()
        if not (total := len({key for key, _ in self._lacking()})):
            return
        runner, progress, lacking = as_it_started(), Progress("reference scores", total), self._lacking()
        while block := dict(islice(lacking, AT_ONCE)):
            scores = run.log_probs(runner, list(block.values()), advance=progress.advance)
            self.known.update(zip(block, (float(each.sum(dtype=np.float64)) for each in scores), strict=True))
            if run.is_main_process:
                draft = file.with_name(f"draft-{SCORES}")
                np.savez(draft, keys=np.array(list(self.known), np.uint64), scores=list(self.known.values()))
                draft.replace(file)
        run.history.train_seconds += time.perf_counter() - began

    def _lacking(self) -> Iterator[tuple[int, Tokens]]:
        run = self.run
        batches = [(run.schedule.rows, run.schedule.rows_of(step)) for step in range(run.schedule.steps)]
        if run.args.eval_strategy != "no" or run.args.eval_on_start or run.trainee.resolved.is_trial:
            batches += [(run.test, chosen) for chosen in run.test_batches()]
        for rows, chosen in batches:
            for sequence in [each for row in chosen for each in rows[row]] + self.needs(rows, chosen):
                if (key := _key(sequence)) not in self.known:
                    yield key, sequence

    def totals(self, sequences: Iterable[Tokens]) -> torch.Tensor:
        """Look up each sequence's log-probability."""
        return self.run.tensor(np.array([self.known[_key(each)] for each in sequences], np.float32))


def _key(sequence: Tokens) -> int:
    return int.from_bytes(blake2b(sequence.ids.tobytes() + sequence.trained.tobytes(), digest_size=8).digest())


class ReferenceModel:
    """The reference, held for sequences that are made during training.

    After full fine-tuning it is a second model. An adapter's is the model itself, with the first values put in.
    """

    def __init__(self, run: RunContext, as_it_started: Callable[[], ModelRunner]) -> None:
        self.run, self.runner = run, run.runner
        self.other_adapter = self._first_adapter(as_it_started) if run.trainee.adapts else []
        if not run.trainee.adapts:
            place = replace(run.hardware, device=fsdp.place_of_loading()) if run.sharded else run.hardware
            loaded = loading.load(run.trainee.start, place, run.hardware.dtype)
            if run.sharded and quantization.are_in(loaded.model):  # as on the other ranks
                quantization.expand(loaded, run.hardware.dtype)
            self.runner = ModelRunner(loaded)
            if run.sharded:
                frozen = self.runner.model.requires_grad_(False)
                fsdp.shard(frozen, run.hardware.device, run.hardware.dtype, run.shards, run.unsharded)
            forward.copy_fast_paths(run.runner, self.runner)

    def _first_adapter(self, as_it_started: Callable[[], ModelRunner]) -> list[torch.Tensor]:
        """It is kept beside the checkpoints, or a resumed run would need room for a second base."""
        file = self.run.trainee.work / FIRST_ADAPTER
        is_saved = file.exists()
        self.run.accelerator.wait_for_everyone()
        if is_saved:
            return list(map(fsdp.like, trainable(self.run.model).values(), torch.load(file, "cpu")))
        weights = [weight.detach().clone() for weight in trainable(as_it_started().model).values()]
        whole = list(map(fsdp.whole, weights))
        if self.run.is_main_process:
            torch.save(whole, draft := file.with_suffix(".draft"))
            draft.replace(file)
        return weights

    def log_probs(self, sequences: Sequence[Tokens], temperature: float) -> list[np.ndarray]:
        """Score each sequence's trained tokens."""
        self._exchange_adapters()
        scores = self.run.log_probs(self.runner, sequences, temperature)
        self._exchange_adapters()
        return scores

    @torch.no_grad()
    def _exchange_adapters(self) -> None:
        """Exchange the values in place, since FSDP keeps its own pointer to each shard."""
        if self.other_adapter:
            for weight, other in zip(trainable(self.runner.model).values(), self.other_adapter, strict=True):
                own = weight.clone()
                weight.copy_(other)
                other.copy_(own)
            self.run.weights_changed()
