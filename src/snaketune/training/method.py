"""The base class of the training methods. Checking a config imports it, so it imports nothing heavy at the top."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from snaketune.config import refusals
from snaketune.config.methods import MethodSpec
from snaketune.terminal import count, say

if TYPE_CHECKING:
    import torch

    from snaketune.compute.forward import ForwardOutput
    from snaketune.compute.runner import ModelRunner
    from snaketune.config.models import Model
    from snaketune.models.hardware import Hardware
    from snaketune.models.resolved import ResolvedModel
    from snaketune.tokens.encoding import Encoder
    from snaketune.tokens.order import Schedule
    from snaketune.tokens.row_encoding import EncodedRows, PlacedRows
    from snaketune.tokens.store import TokenRows, Tokens
    from snaketune.tokens.tree import Rules
    from snaketune.training.activations import Load
    from snaketune.training.context import RunContext
    from snaketune.training.model_size import ModelSize
    from snaketune.training.passes import Pass


class Batch(NamedTuple):
    """What one optimizer step trains on."""

    units: list[list[Tokens]]
    """The sequences of a unit, such as a pair, meet in one pass."""
    loss: Callable[[list[int], torch.Tensor], torch.Tensor]
    """From some units' numbers and their trained tokens' log-probabilities, to their part of the batch's loss."""


class Method(MethodSpec):
    """A way to train. The class declares what can be known beforehand, and an instance gives one run its batches.

    A method must have `settings_class`, `shapes`, `encode` and `batch`. All else has a default.
    """

    # Before training: `snaketune show`, `snaketune check` and the memory estimate.

    legend: ClassVar[str] = "Trained tokens stand between ⟦ and ⟧. The rest is context."

    @classmethod
    def sequence_label(cls, rows: TokenRows, row: int, index: int) -> str:
        """Say which of a row's sequences this is, if that needs saying."""
        return f"part {index + 1} of {len(rows[row])}" if len(rows[row]) > 1 else ""

    @classmethod
    def step_in_words(cls, spec: Model) -> str:
        return count(spec.rows_per_step, "row")

    @classmethod
    def expected_units(cls, spec: Model, rows: TokenRows, chosen: list[int]) -> list[list[Tokens]]:
        """Foresee the units of a batch, without a model."""
        return [[sequence] for row in chosen for sequence in rows[row]]

    @classmethod
    def units_per_row(cls, rows: TokenRows) -> int:
        return 1

    @classmethod
    def longest_unit(cls, spec: Model, rows: TokenRows) -> int:
        """Count the most tokens that cannot be divided among passes."""
        return int(rows.lengths.max())

    @classmethod
    def heaviest_step(cls, schedule: Schedule) -> Load | None:
        """Read the most that a step holds off the stored rows. None if the method makes other sequences."""
        from snaketune.training.activations import heaviest

        return heaviest(schedule)

    @classmethod
    def extra_bytes(
        cls, resolved: ResolvedModel, size: ModelSize, longest: int, hardware: Hardware, shards: int
    ) -> float:
        """Estimate what a rank holds beside a teacher and its share of the model, which is in so many `shards`."""
        return 0

    # During training.

    temperature = 1.0
    """Divides the logits."""
    may_share = True
    """False where another model that reads the same passes cannot take a tree."""
    looks_ahead = True
    """`batch` does not use the model, so the next step can be made ready while the device works on this one."""

    def __init__(self, run: RunContext) -> None:
        from snaketune.compute import experts

        self.run, self.args = run, run.args
        has_experts = experts.has_experts(run.model.config)
        self.balance = self.router_aux_loss_coef(run.model.config.get_text_config()) if has_experts else 0.0
        """The weight of the balance loss of a mixture of experts."""

    def router_aux_loss_coef(self, text_config: Any) -> float:
        if not (hasattr(self.args, "router_aux_loss_coef") and hasattr(text_config, "output_router_logits")):
            return 0.0
        asked = self.args.router_aux_loss_coef
        return getattr(text_config, "router_aux_loss_coef", 0.0) if asked is None else asked

    def prepare(self, as_it_started: Callable[[], ModelRunner]) -> None:
        """Get ready for the first step, after a resume too. The argument gives the model before any training."""

    def batch(self, rows: TokenRows, chosen: list[int]) -> Batch:
        """Give the sequences and the loss of a step on the chosen rows."""
        raise NotImplementedError

    @property
    def tree_rules(self) -> Rules:
        from snaketune.compute import batching

        return batching.rules_for(self.run.model.config, bool(self.balance))

    def forward(self, model: torch.nn.Module, part: Pass) -> ForwardOutput:
        """Run one forward pass, for the numbers that the batch's loss gets."""
        from snaketune.compute import forward

        return forward.log_probs(
            self.run.runner, part.sequences, bool(self.balance), self.temperature, part.tree, wrapped=model
        )

    def on_log(self) -> dict[str, float]:
        """Give figures for a training log, beside the means that `run.note` has taken."""
        return {}

    def test_loss(self, batches: list[list[int]]) -> float:
        """Measure the mean loss of these held-out rows."""
        import numpy as np

        run, total = self.run, 0.0
        for rows in batches:
            batch = self.batch(run.test, rows)
            scores = run.log_probs(run.runner, [each for unit in batch.units for each in unit], self.temperature)
            total += len(rows) * float(batch.loss(list(range(len(batch.units))), run.tensor(np.concatenate(scores))))
        return total / sum(map(len, batches))

    def held_out_loss(self) -> float:
        """Give `test_loss` at this step, and record it. It is measured once, whoever asks."""
        run = self.run
        step, known = run.state.global_step, run.history.test_loss
        if not known or known[-1]["step"] != step:
            run.model.eval()
            run.weights_changed()
            known.append({"step": step, "loss": self.test_loss(run.test_batches())})
            say(f"{run.test.split} loss {known[-1]['loss']:.3f} at step {step}")
        return known[-1]["loss"]


class PairMethod(Method):
    """A method whose rows are a chosen and a rejected sequence, which meet in one pass."""

    shapes = ("preference",)
    refused = refusals.WHOLE_ROWS

    @classmethod
    def encode(cls, encoder: Encoder, rows: PlacedRows) -> EncodedRows:
        from snaketune.tokens.row_encoding import in_batches, pairs

        return ((place, encoded) for place, _, encoded in in_batches(rows, partial(pairs, encoder)))

    @classmethod
    def sequence_label(cls, rows: TokenRows, row: int, index: int) -> str:
        return ("chosen", "rejected")[index]

    @classmethod
    def expected_units(cls, spec: Model, rows: TokenRows, chosen: list[int]) -> list[list[Tokens]]:
        return [rows[row] for row in chosen]

    @classmethod
    def longest_unit(cls, spec: Model, rows: TokenRows) -> int:
        from snaketune.tokens.tree import common_prefix

        pairs = (rows[row] for row in range(len(rows)))
        return max(len(a.ids) + len(b.ids) - spec.share_prefixes * common_prefix(a.ids, b.ids) for a, b in pairs)

    def note_pairs(self, rewards: torch.Tensor, log_probs: torch.Tensor) -> None:
        """Note TRL's figures of pairs. Each argument holds a chosen reply's value, its rejected one's, and so on."""
        good, bad = rewards.view(-1, 2).T
        figures = {"chosen": good, "rejected": bad, "accuracies": good > bad, "margins": good - bad}
        self.run.note(len(good), {f"rewards/{name}": values for name, values in figures.items()})
        self.run.note(len(good), {"logps/chosen": log_probs[::2], "logps/rejected": log_probs[1::2]})


def method_class(spec: Model) -> type[Method]:
    """Give the class of a model's method."""
    assert issubclass(spec.method_spec, Method)
    return spec.method_spec
