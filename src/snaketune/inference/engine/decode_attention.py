"""The attention of a decode step: to a slot's own tokens and to its prefix apart, joined by their logsumexps.

On a GPU no shape here depends on how long the replies have grown, except through `reach`.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch

from snaketune.compute import attention, fast_paths
from snaketune.compute.attention import flash
from snaketune.compute.attention.terms import AttentionCall, AttentionKind
from snaketune.inference.engine.kv_cache import KVCache, Store
from snaketune.upstream import torch_attention

FLASH, MASKED, FORMULA = "flash attention on the cache", "masked attention on the cache", "the formula on the cache"
HIDDEN = -3e4
"""Added to the score of a key that is not seen. It is finite in fp16, so a query that sees none gives no NaN."""

Result = tuple[torch.Tensor, torch.Tensor]
"""Attention's output, and the logsumexp of its scores."""
Kernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None, AttentionCall], Result]


class DecodeLayout:
    """The layout of new tokens for the first `live` slots. Each token is a row of the batch.

    A slot has one, or up to `depth` if `slots` gives each token's slot and `ranks` its place among that slot's.
    No slot holds more than `reach` tokens of its own; on a CPU that is read off the positions.
    """

    def __init__(
        self,
        cache: KVCache,
        live: int,
        positions: torch.Tensor,
        reach: int,
        several: tuple[torch.Tensor, torch.Tensor, int] | None = None,
    ) -> None:
        self.cache, self.live, self.positions, self.device = cache, live, positions, positions.device
        self.slots, ranks, self.depth = several or (torch.arange(live, device=self.device), None, 1)
        self.padded = None if ranks is None else self.slots * self.depth + ranks
        self.starts, self.lengths = cache.starts[self.slots], cache.lengths[self.slots]
        self.offsets = positions - self.lengths
        self.reach = int(self.offsets.max()) + 1 if positions.is_cpu else reach
        self._for_all_layers: dict[Any, Any] = {}

    def attend(
        self, layer: int, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, call: AttentionCall
    ) -> torch.Tensor:
        """Add the new tokens to the cache, and let each attend to all that its slot holds up to it."""
        query, key, value = (states[:, :, 0] for states in (query, key, value))
        self.cache.own.write(layer, self.slots, self.offsets, key, value)
        way = choose(AttentionKind.from_call(query, value, call))
        fast_paths.taken.update([way] * (way != FORMULA))
        self.cache.kernels.add(way)
        with torch.autocast(query.device.type, enabled=False):
            return self.by(way, layer, query, call)[:, None]

    def by(self, way: str, layer: int, query: torch.Tensor, call: AttentionCall) -> torch.Tensor:
        """Attend in the way of this name. The query and the result are (tokens, heads, width)."""
        own, pool, kernel = self.cache.own, self.cache.pool, _masked if way == MASKED else _formula
        if way == FLASH:
            output, total = self._by_flash(own, layer, query, call)
        else:
            output, total = self._to_slots(kernel, layer, query, call)
        if pool.width:
            if way == FLASH:
                shared, weight = self._by_flash(pool, layer, query, call)
            else:
                shared, weight = self._to_pool(kernel, layer, query, call)
            output = output.lerp(shared, (weight - total).sigmoid()[..., None].to(output.dtype))
            total = total if call.sinks is None else torch.logaddexp(total, weight)
        if call.sinks is not None:  # a sink only adds to softmax's denominator
            output.mul_((total - call.sinks).sigmoid()[..., None])
        return output

    def _once(self, key: Any, make: Callable[[], Any]) -> Any:
        if key not in self._for_all_layers:
            self._for_all_layers[key] = make()
        return self._for_all_layers[key]

    def _span(self, store: Store, window: int | None) -> tuple[torch.Tensor, torch.Tensor]:
        """Return, for each token, the first key that it sees in its slot or in the pool, and the one after the last."""
        first = (self.positions + 1 - window).clamp(min=0) if window else 0 * self.positions
        if store is self.cache.own:
            return (first - self.lengths).clamp(min=0), self.offsets + 1
        return self.starts + first.minimum(self.lengths), self.starts + self.lengths

    def _by_flash(self, store: Store, layer: int, query: torch.Tensor, call: AttentionCall) -> Result:
        def spans() -> tuple[torch.Tensor, ...]:
            first, end = self._span(store, call.window)
            starts = (first + self.slots * store.width) if store is self.cache.own else first * (end > first)
            edges = torch.arange(len(starts) + 1, dtype=torch.int32, device=self.device)
            used, is_empty = (end - first).clamp(min=1).int(), (end <= first)[:, None]
            return edges, torch.nn.functional.pad(starts, (0, 1)).int(), used, is_empty

        edges, starts, used, is_empty = self._once((FLASH, store, call.window), spans)
        states = query.contiguous(), *(kept.flatten(0, 1) for kept in store.layers[layer])
        bounds = torch_attention.Bounds(edges, starts, 1, store.width)
        output, total = torch_attention.flash_decode(states, bounds, used, call.scale)
        return output, total.T if store is self.cache.own else total.T.masked_fill(is_empty, -torch.inf)

    def _to_slots(self, kernel: Kernel, layer: int, query: torch.Tensor, call: AttentionCall) -> Result:
        keys, values = (kept[: self.live, : self.reach] for kept in self.cache.own.layers[layer])

        def bias() -> torch.Tensor:
            first, end = (self._by_slot(each) for each in self._span(self.cache.own, call.window))
            return _bias(first, end, self.reach, query, keys)

        hidden = self._once(("own", call.window, query.shape[1], keys.shape[2], query.dtype), bias)
        output, total = _grouped(kernel, self._by_slot(query), keys, values, hidden, call)
        return (output, total) if self.padded is None else (output[self.padded], total[self.padded])

    def _by_slot(self, values: torch.Tensor) -> torch.Tensor:
        """Lay the tokens' values out as (slots, depth)."""
        if self.padded is not None:
            values = values.new_zeros(self.live * self.depth, *values.shape[1:]).index_put_((self.padded,), values)
        return values.unflatten(0, (self.live, self.depth))

    @cached_property
    def _readers(self) -> list[tuple[Any, int, int]]:
        """Each prefix's tokens, with its ends in the pool. A GPU takes the whole pool as one, whose shape is fixed."""
        if not self.positions.is_cpu:
            return [(slice(None), 0, self.cache.pool.width)]
        starts = self.starts[self.lengths > 0].unique().tolist()
        members = [((self.starts == start) & (self.lengths > 0)).nonzero()[:, 0] for start in starts]
        return [(each, at, at + int(self.lengths[each].max())) for each, at in zip(members, starts, strict=True)]

    def _to_pool(self, kernel: Kernel, layer: int, query: torch.Tensor, call: AttentionCall) -> Result:
        keys, values = self.cache.pool.layers[layer]

        def biases() -> list[torch.Tensor | None]:
            first, end = self._span(self.cache.pool, call.window)
            found = [_bias(first[None, n] - a, end[None, n] - a, b - a, query, keys) for n, a, b in self._readers]
            return [None if each.is_cpu and not each.any() else each for each in found]

        hidden = self._once(("pool", call.window, query.shape[1], keys.shape[2], query.dtype), biases)
        output = query.new_zeros(*query.shape[:2], values.shape[-1])
        total = query.new_full(query.shape[:2], -torch.inf, dtype=torch.float32)
        for (members, start, end), bias in zip(self._readers, hidden, strict=True):
            states = query[None, members], keys[:, start:end], values[:, start:end]
            output[members], total[members] = _grouped(kernel, *states, bias, call)
        return output, total


def _bias(first: torch.Tensor, end: torch.Tensor, width: int, query: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """Hide all keys but those from `first` to `end`, which are (slots, tokens), from the queries of `_grouped`."""
    offsets = torch.arange(width, device=query.device)
    hidden = (offsets < first[..., None]) | (offsets >= end[..., None])
    repeats = query.shape[1] // keys.shape[2] if hidden.shape[1] > 1 else 1
    return (hidden.to(query.dtype) * HIDDEN)[:, :, None].expand(-1, -1, repeats, -1).flatten(1, 2)[:, None]


def _grouped(
    kernel: Kernel, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, bias: Any, call: AttentionCall
) -> Result:
    """Attend with (slots, tokens, heads, width). The heads that share a key are its queries, so it is read once."""
    slots, tokens, heads, width = query.shape
    grouped = query.unflatten(2, (keys.shape[2], -1)).transpose(1, 2).reshape(slots, keys.shape[2], -1, width)
    output, total = kernel(grouped, keys.transpose(1, 2), values.transpose(1, 2), bias, call)
    output, total = (each.unflatten(2, (tokens, -1)).transpose(1, 2) for each in (output, total))
    return output.reshape(slots * tokens, heads, -1), total.reshape(slots * tokens, heads)


def _masked(query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, bias: Any, call: AttentionCall) -> Result:
    return torch_attention.masked_forward((query, keys, values), bias, call.scale)


def _formula(query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, bias: Any, call: AttentionCall) -> Result:
    scores = (query @ keys.mT).float() * call.scale
    scores = scores if call.cap is None else (scores / call.cap).tanh() * call.cap
    scores = scores if bias is None else scores + bias
    return scores.softmax(-1).to(values.dtype) @ values, scores.logsumexp(-1)


def choose(kind: AttentionKind) -> str:
    """Name the first way that takes such attention, and gives what the formula does."""
    masks = not kind.capped and kind.width == kind.value_width
    for way, takes in ((FLASH, flash.takes(kind)), (MASKED, masks)):
        if takes and fast_paths.proved(way, kind, partial(prove, way, kind)):
            return way
    return FORMULA


@torch.no_grad()
def prove(way: str, kind: AttentionKind) -> None:
    """Raise unless this way gives what the formula does in fp32, with and without prefixes and forced tokens."""
    live, width, pool = 4, 304, 160
    queries, keys, values, *sinks = attention.trial_inputs(kind, live * width + pool)
    table = [
        [0, 1, 1, 2, 3, 3],
        [0, 0, 1, 0, 0, 1],
        [0, 110, 111, 40, 352, 353],
        [0, 0, 0, 100, 0, 0],
        [0, 100, 30, 50, 0, 0],
    ]
    slots, ranks, positions, starts, lengths = torch.tensor(table).to(kind.device)
    found = []
    for chosen, dtype in ((way, kind.dtype), (FORMULA, torch.float32)):
        cache = KVCache(live, width, pool, kind.device)
        cache.starts, cache.lengths = starts[:live], lengths[:live]
        cache.own.layers[0] = [each[pool:].to(dtype).unflatten(0, (live, width)) for each in (keys, values)]
        cache.pool.layers[0] = [each[None, :pool].to(dtype) for each in (keys, values)]
        layout = DecodeLayout(cache, live, positions, width, (slots, ranks, 2))
        found.append(layout.by(chosen, 0, queries[: len(slots)].to(dtype), attention.trial_call(kind, *sinks)))
    fast_paths.require_same(found[:1], found[1:], fast_paths.ROUNDING[kind.dtype], "its results")
