"""What the loop, the method and early stopping share: the model, how it runs on this rank, and the run's state."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import gather_object
from transformers import PreTrainedTokenizerBase, TrainerState, TrainingArguments

from snaketune.compute import no_grad
from snaketune.compute.runner import ModelRunner
from snaketune.config.models import Model
from snaketune.inference.decision import Decision, of_datasets
from snaketune.models.hardware import Hardware, to_device
from snaketune.models.types import LanguageModel
from snaketune.tokens import added
from snaketune.tokens.encoding import Encoder
from snaketune.tokens.image_processor import ImageProcessor
from snaketune.tokens.loading import context_length
from snaketune.tokens.order import Schedule
from snaketune.tokens.replies import ReplyParser
from snaketune.tokens.store import TokenRows, Tokens
from snaketune.training.history import History
from snaketune.training.start import Trainee


class RunningMeans:
    """Figures for the next log. Their sums stay on the device until then."""

    def __init__(self) -> None:
        self.sums: dict[str, tuple[torch.Tensor | float, int]] = {}

    def add(self, name: str, total: torch.Tensor | float, count: int) -> None:
        earlier_total, earlier_count = self.sums.get(name, (0.0, 0))
        self.sums[name] = earlier_total + total, earlier_count + count

    def take(self) -> dict[str, float]:
        """Give the means over all ranks, and begin anew. Every rank must call this."""
        ranks = gather_object([{name: (float(total), count) for name, (total, count) in self.sums.items()}])
        self.sums, means = {}, {}
        for name in dict.fromkeys(name for rank in ranks for name in rank):
            totals, counts = zip(*(rank[name] for rank in ranks if name in rank), strict=True)
            means[name] = sum(totals) / sum(counts)
        return means


@dataclass
class RunContext:
    """One training run, as one of its processes sees it."""

    trainee: Trainee
    runner: ModelRunner
    tokenizer: PreTrainedTokenizerBase
    args: TrainingArguments
    """`train:`, as an instance of the method's settings class."""
    accelerator: Accelerator
    schedule: Schedule
    test: TokenRows
    """The held-out rows."""
    max_length: int
    hardware: Hardware
    shards: int
    """The ranks that hold one copy of the model between them."""
    pass_size: int = 1
    """In tokens for trees, and in rows for padded batches."""
    spare_bytes: float = 0
    """Of the device's memory, beyond what the estimate gives the run."""
    on_low_memory: list[Callable[[], None]] = field(default_factory=list)
    """Each frees what is kept in that spare memory."""
    state: TrainerState = field(default_factory=TrainerState)
    history: History = field(default_factory=History)
    train_means: RunningMeans = field(default_factory=RunningMeans)
    eval_means: RunningMeans = field(default_factory=RunningMeans)
    held: ExitStack = field(default_factory=ExitStack)
    """What must be closed when the run ends."""

    @property
    def model(self) -> LanguageModel:
        return self.runner.model

    @property
    def spec(self) -> Model:
        return self.trainee.resolved.spec

    @cached_property
    def reader(self) -> ReplyParser:
        """The parser of the model's replies, whose encoder makes its prompts."""
        reserved = added.reserved_by(self.trainee.start.folder)
        images = ImageProcessor(self.trainee.start.processor_files)
        return ReplyParser(
            Encoder(self.tokenizer, self.max_length, reserved=reserved, images=images), self.trainee.stops
        )

    @cached_property
    def decision(self) -> Decision | None:
        """What holds the replies that the model writes while it trains."""
        return of_datasets(sources) if (sources := self.trainee.resolved.output_sources) else None

    @cached_property
    def context_length(self) -> int:
        return context_length(self.trainee.start.folder) or 2**31

    @property
    def unsharded(self) -> tuple[str, ...]:
        """The modules that every rank holds whole, since ranks have different numbers of images to encode."""
        return self.runner.sight.modules.whole if self.schedule.rows.images or self.test.images else ()

    @property
    def is_main_process(self) -> bool:
        return self.accelerator.is_main_process

    @property
    def sharded(self) -> bool:
        return self.shards > 1

    @property
    def copies(self) -> int:
        """The number of whole models, which can divide work without gradients. Ranks that hold shards are one."""
        return 1 if self.sharded else self.args.world_size

    def tensor(self, values: np.ndarray) -> torch.Tensor:
        """Put an array on the device, without waiting for work that is queued there."""
        return to_device(values, self.hardware.device)

    def note(self, count: int, figures: dict[str, torch.Tensor]) -> None:
        """Take `count` more values of each figure, for the next log."""
        means = self.train_means if self.model.training else self.eval_means
        for name, values in figures.items() if count else ():
            means.add(name, values.detach().sum(), count)

    def log_probs(
        self,
        runner: ModelRunner,
        sequences: Sequence[Tokens],
        temperature: float = 1.0,
        advance: Callable[[int], Any] = lambda _: None,
    ) -> list[np.ndarray]:
        """Score each sequence's trained tokens, without gradients. Every rank calls this, and gets them all."""
        # Ranks that hold shards must make as many forward passes, and a model that cannot pad makes one for each row.
        ranks = self.args.world_size if runner.shares_prefixes or runner.pads else self.copies
        rank = self.args.process_index % ranks
        with self.not_training(runner.model):
            found = no_grad.token_log_probs(runner, sequences, advance, temperature, rank, ranks)
        for others in gather_object([found]) if ranks > 1 else ():
            found |= others
        return [found[index] for index in range(len(sequences))]

    @contextmanager
    def not_training(self, model: LanguageModel) -> Iterator[None]:
        """Run a model in evaluation mode, without gradients, in the precision of training."""
        was_training = model.training
        model.eval()
        with torch.no_grad(), self.hardware.autocast(cache=not self.sharded):
            yield
        if self.sharded:
            model.reshard()
        model.train(was_training)

    def weights_changed(self) -> None:
        """Renew the cast copies of the weights, before the model is used outside a step's passes."""
        if self.runner.buffers:
            self.runner.buffers.refresh()

    def test_batches(self) -> list[list[int]]:
        """Cut the held-out rows' numbers into batches of a step's size."""
        size = self.schedule.rows_per_step
        return [list(range(first, min(first + size, len(self.test)))) for first in range(0, len(self.test), size)]
