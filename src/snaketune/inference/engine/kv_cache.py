"""The KV cache, for a fixed number of slots and allocated once, with the attention layouts of prefill.

A prefix that several prompts share lies once in a pool. Their slots hold only what follows it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from snaketune.compute import attention
from snaketune.compute.attention import layouts
from snaketune.compute.attention.terms import AttentionCall, Branches
from snaketune.models.hardware import to_device


class Places(NamedTuple):
    """Where some tokens of a pass lie in the slots, or in the pool, which is one long slot."""

    tokens: torch.Tensor
    slots: torch.Tensor
    offsets: torch.Tensor


class Store:
    """Each layer's keys and values, as (slots, width, heads, a head's width)."""

    def __init__(self, slots: int, width: int) -> None:
        self.slots, self.width = slots, width
        self.layers: dict[int, list[torch.Tensor]] = {}

    @property
    def tensors(self) -> list[torch.Tensor]:
        return [kept for pair in self.layers.values() for kept in pair]

    def write(self, layer: int, slots: torch.Tensor, offsets: torch.Tensor, *states: torch.Tensor) -> None:
        """Store tokens' keys and values. `states` are those two, as (tokens, heads, width)."""
        if layer not in self.layers:
            self.layers[layer] = [self._allocate(each) for each in states]
        for kept, new in zip(self.layers[layer], states, strict=True):
            kept[slots, offsets] = new

    def _allocate(self, like: torch.Tensor) -> torch.Tensor:
        """A CPU reads a head's keys fastest where they lie together, and flash attention wants a token's together."""
        if like.is_cpu:
            return like.new_zeros(self.slots, like.shape[1], self.width, like.shape[2]).transpose(1, 2)
        return like.new_zeros(self.slots, self.width, *like.shape[1:])

    def move(self, source: int, target: int, tokens: int) -> None:
        """Copy the first tokens of one slot to another."""
        for kept in self.tensors:
            kept[target, :tokens] = kept[source, :tokens]

    def swap(self, first: int, second: int, tokens: int) -> None:
        for kept in (kept[:, :tokens] for kept in self.tensors):
            kept[first], kept[second] = kept[second], kept[first].clone()

    def widen(self, width: int) -> None:
        """Move into wider slots, a layer at a time, so that the old and the new are never whole together."""
        before, self.width = self.width, width
        for layer, pair in self.layers.items():
            self.layers[layer] = [self._allocate(kept[0]) for kept in pair]
            for new, old in zip(self.layers[layer], pair, strict=True):
                new[:, :before] = old


class KVCache:
    """`slots` of `width` tokens each, and a `pool` of so many tokens for the prefixes that they share."""

    def __init__(self, slots: int, width: int, pool: int, device: torch.device) -> None:
        self.own, self.pool, self.device = Store(slots, width), Store(1, pool), device
        # For each slot: where its prefix starts in the pool, and its length.
        self.starts, self.lengths = torch.zeros(2, slots, dtype=torch.int64, device=device)
        self.kernels: set[str] = set()
        """Those that decode steps have read it with."""

    def places(
        self, tokens: np.ndarray, slots: np.ndarray, positions: np.ndarray, prefixes: np.ndarray
    ) -> list[Places]:
        """Find tokens in the slots and in the pool, by each one's slot, position, and prefix's start and length."""
        starts, lengths = prefixes
        is_own = positions >= lengths
        own = tokens[is_own], slots[is_own], (positions - lengths)[is_own]
        pooled = np.array([tokens, 0 * slots, positions + starts])[:, ~is_own]
        # Prefixes that begin alike share those tokens in a tree, and each needs its own copy of them in the pool.
        once = pooled[:, np.unique(pooled[0] * self.pool.width + pooled[2], return_index=True)[1]]
        return [Places(*to_device(part, self.device)) for part in (np.array(own), once)]

    def write(self, layer: int, places: list[Places], *states: torch.Tensor) -> None:
        for store, (tokens, slots, offsets) in zip((self.own, self.pool), places, strict=True):
            if store.width:
                store.write(layer, slots, offsets, *(each[tokens] for each in states))

    def read(self, layer: int, places: list[Places]) -> list[torch.Tensor]:
        """Return the keys and the values at these places, in the order of their tokens."""
        count = sum(len(each.tokens) for each in places)
        states = [kept.new_empty(count, *kept.shape[2:]) for kept in self.own.layers[layer]]
        for store, (tokens, slots, offsets) in zip((self.own, self.pool), places, strict=True):
            for found, kept in zip(states, store.layers.get(layer, ()), strict=False):
                found[tokens] = kept[slots, offsets]
        return states


@dataclass
class Prefill:
    """The layout of a tree of prompts. Each prompt's slot, or its prefix, gets the keys and values of its path."""

    cache: KVCache
    tree: layouts.TreeLayout
    places: list[Places]

    def attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, call: AttentionCall
    ) -> torch.Tensor:
        self.cache.write(layer, self.places, *map(layouts.tokens_first, (key, value)))
        return self.tree.attend(layer, query, key, value, call)


@dataclass
class ContinuedPrefill:
    """The layout of new tokens for slots that hold some already. Each attends to all that its slot has before it."""

    cache: KVCache
    branches: Branches
    new: list[Places]
    whole: list[Places]
    """Of each token of each prompt, old or new."""

    def attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, call: AttentionCall
    ) -> torch.Tensor:
        self.cache.write(layer, self.new, *map(layouts.tokens_first, (key, value)))
        key, value = self.cache.read(layer, self.whole)
        return attention.attend(layouts.tokens_first(query), key, value, self.branches, call)[None]
