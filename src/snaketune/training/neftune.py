"""NEFTune: uniform noise on the embeddings, the same however a step is cut into passes.

transformers scales it by the length of whatever is in the pass. Here the length is that of the step's longest row, as
in one padded batch, and a token's noise follows from the step, its position and its id.
"""

from collections.abc import Sequence

import numpy as np
import torch

from snaketune.compute.runner import ModelRunner
from snaketune.models.hardware import to_device
from snaketune.tokens.store import Tokens

ROWS, STRIDE = 2039, 761
"""Noise vectors drawn for a step, and how far apart those of neighbouring ids lie. Both are prime."""


class Noise:
    """Adds noise to a model's input embeddings while it trains."""

    def __init__(self, runner: ModelRunner, alpha: float) -> None:
        self.alpha, self.runner, self.embedding = alpha, runner, runner.model.get_input_embeddings()
        self.table: torch.Tensor | None = None
        self.embedding.register_forward_hook(self._add)

    def draw(self, seed: int, step: int, units: Sequence[Sequence[Tokens]]) -> None:
        """Draw a step's noise."""
        longest = max((len(sequence.ids) for unit in units for sequence in unit), default=1)
        weight = self.embedding.weight
        uniform = np.random.default_rng([seed, step]).random((ROWS, weight.shape[1]), np.float32) * 2 - 1
        self.table = to_device(uniform * np.float32(self.alpha / np.sqrt(longest * weight.shape[1])), weight.device)

    def _add(self, module: torch.nn.Module, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor:
        positions = self.runner.latest.positions
        if not module.training or self.table is None or positions is None or inputs[0].ndim != 2:
            return output
        return output + self.table[(inputs[0] * STRIDE + positions) % ROWS].to(output.dtype)
