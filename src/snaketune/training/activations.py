"""The bytes that a pass holds at the start of its backward pass, beside weights, gradients and the optimizer."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from snaketune.compute import batching, head
from snaketune.models import shapes
from snaketune.models.shapes import Layer
from snaketune.tokens import tree
from snaketune.tokens.order import Schedule

HEAD_TOKENS = 4096
"""That the loss head takes at a time on a GPU."""
MIXER_WIDTHS = 40
"""fp32 values, in units of the hidden size, that a recurrent layer without its own kernels keeps for a place."""


STEPS_READ = 2000
"""A longer run is sure to meet about the worst step that its rows allow."""


class Load(NamedTuple):
    """The most that a step holds."""

    tokens: int
    nodes: int
    """Of its tree."""
    targets: int


def heaviest(schedule: Schedule) -> Load | None:
    """Find the most that any step holds, unless there are too many steps to read."""
    if schedule.steps > STEPS_READ:
        return None
    loads = []
    for sequences in map(schedule.sequences_of, range(schedule.steps)):
        tokens, (_, shared) = sum(len(each.ids) for each in sequences), tree.sort([each.ids for each in sequences])
        loads.append((tokens, tokens - sum(shared), sum(int(each.trained.sum()) for each in sequences)))
    return Load(*np.max(loads, 0).tolist())


@dataclass(frozen=True)
class PassShape:
    """What decides the size of a pass's activations."""

    config: Any
    on_gpu: bool
    half: int
    """Bytes of a value in a matrix product."""
    residual: int
    """Bytes of a value between layers."""
    adapter: bool
    dropout: bool
    """The adapter has it."""
    norms: int
    """In a layer, over the hidden size."""
    head_norms: bool
    flash: bool
    checkpointing: bool

    def on_a_tree(self, limit: int, step: Load) -> float:
        """Estimate the bytes of a pass on a prefix tree of `limit` tokens at most."""
        tokens = min(limit, step.nodes)
        kept = tokens * self._kept([self._fused(layer) for layer in shapes.layers(self.config)])
        if batching.rules_for(self.config).padded:
            layers = 1 if self.checkpointing else len(shapes.layers(self.config))
            kept += min(step.tokens, tree.PADDED_REACH * limit) * layers * 4 * MIXER_WIDTHS * self._widest.hidden
        if not self.on_gpu:  # and two slices of the loss head
            return kept + 8 * min(step.targets * self.config.vocab_size, head.LOGITS_AT_ONCE)
        # Keys and values along the paths and their gradients, of one layer. Flash attention gathers each key once,
        # and makes its gradient for every head.
        width = 4 * self._widest.keys + 2 * self._widest.queries if self.flash else 5 * self._widest.queries
        gathered = min(step.tokens, tree.REACH * limit) * width * self.half
        return kept + max(gathered, 18 * min(step.targets, HEAD_TOKENS) * head.FUSED_SLICE)

    def padded(self, rows: int, longest: int, step: Load) -> float:
        """Estimate the bytes of a padded batch: the model's own layers, their masks, and logits in both precisions."""
        kept = self._kept([self._fused(layer) + self._own(layer, longest) for layer in shapes.layers(self.config)])
        logits = 2 * self.half * rows * longest + 8 * min(rows * longest, step.targets)
        return rows * longest * kept + logits * self.config.vocab_size

    @property
    def _widest(self) -> Layer:
        return max(shapes.layers(self.config), key=lambda layer: layer.queries)

    def _kept(self, layers: list[int]) -> float:
        """For a token. The layer whose backward pass is under way needs about as much again."""
        if self.checkpointing:
            return len(layers) * self.residual * self._widest.hidden + (2 if self.on_gpu else 3) * max(layers)
        return sum(layers) + (1.25 if self.on_gpu else 2) * max(layers)

    def _fused(self, layer: Layer) -> int:
        """Norms' inputs and outputs; queries, keys, values and attention's output; three widths of the MLP."""
        hidden, queries, keys, inner, experts = layer
        values = self.norms * hidden + 2 * queries + 2 * keys + 3 * inner + self.head_norms * (queries + keys)
        if self.adapter and not self.on_gpu:
            # An adapter's passing results leave holes in glibc's heap: about one for each linear layer's output.
            values += 2 * hidden + queries + 2 * keys + 2 * inner
        # Experts also keep their activation, and a copy of the token going in and coming out, in their weights' type.
        routed = (4 * inner + 2 * experts * hidden) * self.residual - 3 * inner * self.half if experts else 0
        dropped = (self.half + 1) * (5 * hidden + queries + inner) * self.dropout
        return 2 * self.residual * hidden + self.half * values + routed + dropped

    def _own(self, layer: Layer, longest: int) -> int:
        """What the fused operators would not keep: norms in fp32, a cast for each product, the activation, the mask."""
        hidden, queries, keys, inner, _ = layer
        normed = self.norms * hidden + self.head_norms * (queries + keys)
        return 4 * normed + self.half * (3 * hidden + inner + 2 * (queries - keys) + longest)
