"""All that a decode step reads and writes, with its CUDA graphs; and keeping them from one GRPO step to the next."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch

from snaketune.compute import patching
from snaketune.compute.fused import lora
from snaketune.compute.runner import ModelRunner
from snaketune.inference.engine import cuda_graphs
from snaketune.inference.engine.kv_cache import KVCache
from snaketune.inference.engine.slot_request import aligned
from snaketune.models.hardware import product_dtype

HEADROOM = 1.25
"""Kept buffers that a step has outgrown are made this much larger than it needs."""


class Shape(NamedTuple):
    """So many `slots` of `width` tokens, a `pool` of so many for their prefixes, and replies of at most `longest`."""

    slots: int
    width: int
    pool: int
    longest: int

    @property
    def tokens(self) -> int:
        return self.slots * self.width + self.pool


class Buffers:
    """The tensors that outlive a step. A graph holds their addresses, so they change only in place."""

    def __init__(self, shape: Shape, device: torch.device, replayed: bool) -> None:
        self.cache = KVCache(shape.slots, shape.width, shape.pool, device)
        # For each slot: where its newest token stands, how many it has made, and how many it may make.
        self.positions, self.counts, self.limits = torch.zeros(3, shape.slots, dtype=torch.int64, device=device)
        self.shifts = torch.zeros_like(self.positions)
        """What a slot's rotary positions have more than its places, after images that take fewer."""
        self.made = self.counts.new_zeros(shape.slots, shape.longest + 1)
        self.draws = torch.zeros_like(self.made, dtype=torch.float64)
        self.seen: torch.Tensor | None = None
        self.guided: dict[str, torch.Tensor] = {}
        """The inputs and the output of a step under a grammar."""
        self.graphs = defaultdict[Hashable, cuda_graphs.Replayed](cuda_graphs.Replayed) if replayed else None
        """One for each size of step."""

    @property
    def shape(self) -> Shape:
        return Shape(len(self.made), self.cache.own.width, self.cache.pool.width, self.made.shape[1] - 1)

    @property
    def counters(self) -> list[torch.Tensor]:
        """What is zero for an idle slot."""
        return [self.positions, self.counts, self.limits, self.shifts, self.cache.starts, self.cache.lengths]

    @property
    def by_slot(self) -> list[torch.Tensor]:
        """All that moves with a reply, beside its keys and values."""
        return [*self.counters, self.made, self.draws, *([] if self.seen is None else [self.seen])]


class Kept:
    """Keeps the buffers and graphs of a model that trains between calls, if they take no more than `room` bytes.

    A graph also holds the addresses of the weights that it multiplies by. So their copies in bf16, or with the adapter
    merged, are kept too, and written anew for each call. Every call must sample in the same way.
    """

    def __init__(self, room: float) -> None:
        self.room = room
        self._buffers: Buffers | None = None
        self._copies: dict[torch.nn.Module, torch.Tensor] = {}
        self._addresses: list[int] = []

    def buffers(self, shape: Shape, device: torch.device) -> Buffers:
        """Return idle buffers of this shape at least: the kept ones, if they are large enough."""
        if self._buffers and (old := self._buffers.shape).longest == shape.longest:
            if all(have >= need for have, need in zip(old, shape, strict=True)):
                for counter in self._buffers.counters:
                    counter.zero_()
                return self._buffers
            width, pool = (
                max(have, aligned(int(HEADROOM * need))) for have, need in zip(old[1:3], shape[1:3], strict=True)
            )
            if (grown := Shape(max(old.slots, shape.slots), width, pool, shape.longest)).tokens <= 2 * shape.tokens:
                shape = grown
        self._buffers = None  # before its successor is allocated
        self._buffers = Buffers(shape, device, True)
        return self._buffers

    def give_up(self) -> None:
        """Free all, and keep nothing from now on."""
        self.room, self._buffers, self._copies = 0, None, {}

    def has_room(self, runner: ModelRunner, merged: bool) -> bool:
        """Tell whether the copies of the weights leave any room."""
        return 2 * sum(layer.weight.numel() for layer in _copied(runner, merged)) < self.room

    @contextmanager
    def weights(self, runner: ModelRunner, merged: bool) -> Iterator[None]:
        """Let the model multiply by the kept copies. Afterwards all is freed, if it takes more than the room."""
        layers = _copied(runner, merged)
        addresses = [each.data_ptr() for each in chain(runner.model.parameters(), runner.model.buffers())]
        if addresses != self._addresses or layers != list(self._copies):
            self._buffers, self._copies, self._addresses = None, {}, addresses
        for layer in layers:
            weight = lora.merged_weight(layer) if hasattr(layer, "base_layer") else layer.weight
            if layer not in self._copies:
                self._copies[layer] = torch.empty_like(weight, dtype=product_dtype(weight))
            self._copies[layer].copy_(weight)
        forwards: patching.Forwards = {
            layer: partial(_linear, layer.forward, self._copies[layer], layer.bias) for layer in layers
        }
        cached = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)  # any other cast is then part of the graph, and so never stale
        try:
            with patching.replaced(forwards):
                yield
        finally:
            torch.set_autocast_cache_enabled(cached)
            stores = (self._buffers.cache.own, self._buffers.cache.pool) if self._buffers else ()
            held = chain(self._copies.values(), *(store.tensors for store in stores))
            if sum(each.nbytes for each in held) > self.room:
                self._buffers, self._copies = None, {}


def _copied(runner: ModelRunner, merged: bool) -> list[Any]:
    """List the adapted layers to merge, and the other linear layers whose weights autocast would cast."""
    adapted = lora.mergeable(runner.model) if merged else []
    inside = {part for layer in adapted for part in layer.modules()}
    plain = (each for each in runner.model.modules() if type(each) is torch.nn.Linear and each not in inside)
    return [*adapted, *(layer for layer in plain if layer.weight.dtype != product_dtype(layer.weight))]


def _linear(own: Any, weight: torch.Tensor, bias: torch.Tensor | None, inputs: torch.Tensor) -> torch.Tensor:
    if product_dtype(inputs) != weight.dtype:  # as round a router that wants fp32
        return own(inputs)
    return torch.nn.functional.linear(inputs, weight, bias)
