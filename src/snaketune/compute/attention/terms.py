"""What an attention kernel is given."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from snaketune.models.hardware import to_device
from snaketune.upstream.torch_attention import Bounds


class AttentionCall(NamedTuple):
    """A layer's terms for its attention."""

    scale: float
    window: int | None = None
    """The keys that a query sees, its own included."""
    cap: float | None = None
    sinks: torch.Tensor | None = None
    """For each head, the score of one more key, whose value is zero."""
    dropout: float = 0.0


class AttentionKind(NamedTuple):
    """All that decides which kernels can serve a layer."""

    device: torch.device
    dtype: torch.dtype
    heads: int
    key_heads: int
    width: int
    value_width: int
    windowed: bool = False
    capped: bool = False
    sinks: bool = False
    dropout: bool = False

    @classmethod
    def from_call(cls, query: torch.Tensor, value: torch.Tensor, call: AttentionCall) -> Self:
        shape = query.shape[-2], value.shape[-2], query.shape[-1], value.shape[-1]
        extras = call.window is not None, call.cap is not None, call.sinks is not None, call.dropout > 0
        return cls(query.device, query.dtype, *shape, *extras)


@dataclass
class Branches:
    """A tree's segments and paths, and what kernels derive from them once for all layers."""

    segments: list[tuple[int, int]]
    paths: torch.Tensor
    masks: dict[Any, Any] = field(default_factory=dict)

    @cached_property
    def own(self) -> list[int]:
        return [own for own, _ in self.segments]

    @cached_property
    def lengths(self) -> list[int]:
        return [length for _, length in self.segments]

    @cached_property
    def bounds(self) -> Bounds:
        """The segments and their paths, as variable-length kernels take them."""
        queries, keys = (
            to_device(np.cumsum([0, *counts], dtype=np.int32), self.paths.device) for counts in (self.own, self.lengths)
        )
        return Bounds(queries, keys, max(self.own), max(self.lengths))

    def gather(self, states: torch.Tensor) -> torch.Tensor:
        """Turn a row for each node into a row for each place on a path."""
        return states if len(states) == len(self.paths) else states.index_select(0, self.paths)

    def scatter(self, gradient: torch.Tensor, nodes: int) -> torch.Tensor:
        """Return the gradient of `gather`. Many paths may cross a node, so the sum is in fp32."""
        if nodes == len(self.paths):
            return gradient
        total = gradient.new_zeros(nodes, *gradient.shape[1:], dtype=torch.float32)
        return total.index_add_(0, self.paths, gradient.float()).to(gradient.dtype)

    def blocks(self, size: int, window: int | None = None) -> Iterator[tuple[slice, torch.Tensor]]:
        """Yield runs of at most `size` queries, each with the nodes that it can see, which end with its own."""
        first = 0
        for (own, length), path in zip(self.segments, self.paths.split(self.lengths), strict=True):
            for start in range(0, own, size):
                stop, before = min(own, start + size), length - own
                earliest = max(0, before + start + 1 - window) if window else 0
                yield slice(first + start, first + stop), path[earliest : before + stop]
            first += own


def visible(queries: int, keys: int, window: int | None, device: torch.device) -> torch.Tensor:
    """Return which keys each query sees, where the last query is the last key."""
    position = torch.arange(keys, device=device)
    distance = position[keys - queries :, None] - position
    return (distance >= 0) & (distance < (window or keys))
