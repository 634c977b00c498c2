"""The KV cache, for a fixed number of slots and allocated once, with the attention layouts of prefill and decode.

On a GPU no shape here depends on how long the replies have grown.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn.functional import scaled_dot_product_attention

from snaketune.compute import attention, fast_paths
from snaketune.compute.attention import blocks, flash, layouts
from snaketune.compute.attention.terms import AttentionCall, AttentionKind, Branches
from snaketune.upstream import torch_attention

FLASH, MASKED = "flash attention on the cache", "masked attention on the cache"


class KVCache:
    """Each layer's keys and values, by slot and position. It is also the layout of a decode step."""

    def __init__(self, slots: int, width: int, device: torch.device) -> None:
        self.slots, self.width = slots, width
        self.layers: dict[int, list[torch.Tensor]] = {}
        self.numbers = torch.arange(slots, device=device)
        edges = torch.arange(slots + 1, dtype=torch.int32, device=device)
        self.bounds = torch_attention.Bounds(edges, edges * width, 1, width)
        self.begin(self.numbers, width)

    def begin(self, positions: torch.Tensor, reach: int) -> None:
        """Begin a decode step for the first slots, with their new tokens' positions. None is as far as `reach`."""
        self.positions, self.reach, self._used = positions, reach, (positions + 1).int()
        self._seen: dict[int | None, torch.Tensor] = {}

    def write(self, layer: int, slots: torch.Tensor, positions: torch.Tensor, *states: torch.Tensor) -> None:
        """Store tokens' keys and values. `states` are those two, as (tokens, heads, width)."""
        if layer not in self.layers:
            self.layers[layer] = [self._allocate(each) for each in states]
        for kept, new in zip(self.layers[layer], states, strict=True):
            kept[slots, positions] = new

    def _allocate(self, like: torch.Tensor) -> torch.Tensor:
        """A CPU reads a head's keys fastest where they lie together, and flash attention wants a token's together."""
        if like.is_cpu:
            return like.new_zeros(self.slots, like.shape[1], self.width, like.shape[2]).transpose(1, 2)
        return like.new_zeros(self.slots, self.width, *like.shape[1:])

    def move(self, source: int, target: int) -> None:
        """Copy one slot's keys and values to another."""
        for kept in (kept for pair in self.layers.values() for kept in pair):
            kept[target, : self.reach] = kept[source, : self.reach]

    def swap(self, first: int, second: int) -> None:
        for kept in (kept[:, : self.reach] for pair in self.layers.values() for kept in pair):
            kept[first], kept[second] = kept[second], kept[first].clone()

    def widened(self, width: int) -> "KVCache":
        """Move into a cache with wider slots, a layer at a time, so that the two are never whole together."""
        wider = KVCache(self.slots, width, self.numbers.device)
        for layer in list(self.layers):
            wider.layers[layer] = [wider._allocate(kept[0]) for kept in self.layers[layer]]
            for new, old in zip(wider.layers[layer], self.layers.pop(layer), strict=True):
                new[:, : self.width] = old
        return wider

    def attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, call: AttentionCall
    ) -> torch.Tensor:
        """Add each slot's new token to the cache, and let it attend to all that the slot holds."""
        query, key, value = (states[:, :, 0] for states in (query, key, value))
        self.write(layer, self.numbers[: len(query)], self.positions, key, value)
        kind, way = AttentionKind.from_call(query, value, call), self.by_formula
        plain = not (kind.capped or kind.sinks)
        for name, takes, fast in ((FLASH, flash.takes(kind), self.by_flash), (MASKED, plain, self.by_mask)):
            if takes and fast_paths.proved(name, kind, partial(prove, fast.__name__, kind)):
                fast_paths.taken[name] += 1
                way = fast
                break
        keys, values = self.layers[layer]
        with torch.autocast(query.device.type, enabled=False):
            return way(query, keys, values, call).reshape(len(query), 1, query.shape[1], -1)

    def by_flash(
        self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, call: AttentionCall
    ) -> torch.Tensor:
        states = query.contiguous(), keys.flatten(0, 1), values.flatten(0, 1)
        edges = slice(len(query) + 1)
        bounds = self.bounds._replace(queries=self.bounds.queries[edges], keys=self.bounds.keys[edges])
        output, total = torch_attention.flash_decode(states, bounds, self._used, call.scale, call.window)
        if call.sinks is not None:  # a sink only adds to softmax's denominator
            output.mul_((total.T - call.sinks).sigmoid()[..., None])
        return output

    def by_mask(
        self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, call: AttentionCall
    ) -> torch.Tensor:
        grouped, keys, values, seen = self._grouped(query, keys, values, call)
        return scaled_dot_product_attention(grouped, keys, values, seen, scale=call.scale)

    def by_formula(
        self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, call: AttentionCall
    ) -> torch.Tensor:
        grouped, keys, values, seen = self._grouped(query, keys, values, call)
        weights = blocks.weights((grouped @ keys.mT)[..., None, :], seen[..., None, :], call)
        return weights[..., 0, :].to(values.dtype) @ values

    def _grouped(
        self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, call: AttentionCall
    ) -> tuple[Any, ...]:
        """The heads that share a key are its queries, so that each key is read once."""
        if call.window not in self._seen:
            distance = self.positions[:, None] - torch.arange(self.reach, device=query.device)
            self._seen[call.window] = ((distance >= 0) & (distance < (call.window or self.reach)))[:, None, None]
        keys, values = (kept[: len(query), : self.reach].transpose(1, 2) for kept in (keys, values))
        return query.unflatten(1, (keys.shape[1], -1)), keys, values, self._seen[call.window]


@torch.no_grad()
def prove(way: str, kind: AttentionKind) -> None:
    """Raise unless the cache's method of this name gives what the formula does in fp32."""
    slots, width = 4, 300
    queries, keys, values, *sinks = attention.trial_inputs(kind, slots * width)
    cache, call = KVCache(slots, width, kind.device), attention.trial_call(kind, *sinks)
    cache.begin(torch.linspace(0, width - 1, slots, device=kind.device).long(), width)
    inputs = [queries[:slots], *(each.unflatten(0, (slots, width)) for each in (keys, values))]
    exact = cache.by_formula(inputs[0].float(), inputs[1].float(), inputs[2].float(), call)
    found = getattr(cache, way)(*inputs, call).reshape(exact.shape)
    fast_paths.require_same([found], [exact], fast_paths.ROUNDING[kind.dtype], "its results")


@dataclass
class Prefill:
    """The layout of a tree of prompts. Each prompt's slot gets the keys and values of its path."""

    cache: KVCache
    tree: layouts.TreeLayout
    nodes: torch.Tensor
    slots: torch.Tensor
    positions: torch.Tensor
    """These three have an entry for each token of each prompt."""

    def attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, call: AttentionCall
    ) -> torch.Tensor:
        states = (layouts.tokens_first(each)[self.nodes] for each in (key, value))
        self.cache.write(layer, self.slots, self.positions, *states)
        return self.tree.attend(layer, query, key, value, call)


@dataclass
class ContinuedPrefill:
    """The layout of new tokens for slots that hold some already. Each attends to all that its slot has before it."""

    cache: KVCache
    branches: Branches
    new_slots: torch.Tensor
    new_positions: torch.Tensor
    slots: torch.Tensor
    positions: torch.Tensor
    """These two have an entry for each token of each prompt, old or new."""

    def attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, call: AttentionCall
    ) -> torch.Tensor:
        self.cache.write(layer, self.new_slots, self.new_positions, *map(layouts.tokens_first, (key, value)))
        key, value = (kept[self.slots, self.positions] for kept in self.cache.layers[layer])
        return attention.attend(layouts.tokens_first(query), key, value, self.branches, call)[None]
