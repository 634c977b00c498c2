"""Slots for conversations. Between two turns a slot keeps its keys and values, and the next prompt adds what is new.

A prompt is compared with the tokens that its slot holds, so one that a template has rewritten is read again from there.
"""

from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from snaketune.compute import attention, fast_paths, forward, rope_scaling, suitability
from snaketune.compute.attention import layouts
from snaketune.compute.attention.terms import AttentionKind, Branches
from snaketune.compute.no_grad import TOKENS_PER_PASS
from snaketune.inference.engine import cuda_graphs, decode_options, room_for
from snaketune.inference.engine.kv_cache import KVCache
from snaketune.inference.engine.sampling import Sampler
from snaketune.inference.engine.slots import REFILL, SlotRequest, Slots, width_for
from snaketune.models import hardware
from snaketune.models.loading import causal_model
from snaketune.tokens import tree as trees
from snaketune.tokens.store import Tokens

NAME = "the cache between turns"
GROWTH = 1.5


class SlotTurn(NamedTuple):
    dialogue: Hashable
    prompt: Sequence[int]
    limit: int
    seed: int = 0


class Dialogues(Slots):
    def __init__(
        self,
        model: Any,
        first: Sequence[SlotTurn],
        stops: Collection[int],
        sampler: Sampler | None,
        turns: int,
        most: int,
    ) -> None:
        """It is sized for `most` dialogues of as many `turns` as begin like the `first`. It asks none of them yet."""
        self.prompts, self.bounds = [each.prompt for each in first], [each.limit for each in first]
        request = SlotRequest(self.prompts, self.bounds, set(stops), sampler, lambda _: None, lambda *_: None, [])
        longest = max(len(each.prompt) + turns * each.limit for each in first)
        count = room_for(model, longest, most)
        super().__init__(model, request, range(len(first)), count, decode_options.ways_of(model, self.prompts).replayed)
        for forgotten in (self.waiting, self.prompts, self.bounds):
            forgotten.clear()
        self.replayed = isinstance(self.step, cuda_graphs.Replayed)
        self.speakers: list[Hashable] = []
        """For each turn that was asked, its dialogue."""
        self.owners: list[Hashable | None] = [None] * count
        self.held: dict[Hashable, np.ndarray] = {}
        self.computed = 0
        """Tokens of later turns' prompts."""

    def ask(self, turns: Sequence[SlotTurn]) -> None:
        resumed: list[int] = []
        for turn in turns:
            (resumed if turn.dialogue in self.held else self.waiting).append(len(self.prompts))
            self.speakers.append(turn.dialogue)
            self.prompts.append(turn.prompt)
            self.bounds.append(min(turn.limit, self.longest))
            self.request.replies.append([])
            if self.request.sampler:
                self.request.sampler.add((turn.seed,))
        if turns:
            self._widen(width_for(self.request, range(len(self.prompts) - len(turns), len(self.prompts))))
        if resumed:
            self._resume(resumed)

    @property
    def busy(self) -> int:
        """The replies that `advance` would work on."""
        return sum(row is not None for row in self.rows) + len(self._to_fill())

    def advance(self) -> dict[Hashable, list[int]]:
        """A few more tokens for every reply. Returns those that ended."""
        if slots := self._to_fill():
            for slot, row in zip(slots, self.waiting, strict=False):
                self.owners[slot] = self.speakers[row]
            self._admit(slots)
        busy = [row for row in self.rows if row is not None]
        if busy:
            self._go_on(busy)
        ended = {self.speakers[row]: row for row in busy if row not in self.rows}
        replies = {dialogue: self.request.replies[row] for dialogue, row in ended.items()}
        for dialogue, row in ended.items():
            self.held[dialogue] = np.array([*self.prompts[row], *replies[dialogue][:-1]])
            self.prompts[row] = ()
        return replies

    def forget(self, dialogue: Hashable) -> None:
        if self.held.pop(dialogue, None) is not None:
            self.owners[self.owners.index(dialogue)] = None

    def _to_fill(self) -> list[int]:
        free = [slot for slot, owner in enumerate(self.owners) if owner is None]
        idle = all(row is None for row in self.rows)
        return free[: len(self.waiting)] if idle or len(free) >= min(len(self.waiting), REFILL * len(self.rows)) else []

    def _widen(self, width: int) -> None:
        if width > self.cache.width:
            self.cache = self.cache.widened(max(width, int(GROWTH * self.cache.width) // 8 * 8))
            self.step = cuda_graphs.Replayed(self._step) if self.replayed else self._step

    def _resume(self, rows: list[int]) -> None:
        fast_paths.taken[NAME] += 1
        slots, prompts = [self.owners.index(self.speakers[row]) for row in rows], [self.prompts[row] for row in rows]
        held = (self.held.pop(self.speakers[row]) for row in rows)
        kept = [trees.common_prefix(own, np.array(each[:-1])) for own, each in zip(held, prompts, strict=True)]
        last, size, budget, first = [], 0, TOKENS_PER_PASS[self.device.type], 0
        for end, (prompt, start) in enumerate(zip(prompts, kept, strict=True), 1):
            size += max(len(prompt) - start, len(prompt) // trees.REACH)
            if size >= budget or end == len(rows):
                last.append(self._read_on(slots[first:end], prompts[first:end], kept[first:end]))
                size, first = 0, end
        self._begin(slots, rows, torch.cat(last))

    def _read_on(self, slots: list[int], prompts: list[Sequence[int]], kept: list[int]) -> torch.Tensor:
        """The hidden state at each prompt's end."""
        lengths = np.array([len(prompt) for prompt in prompts])
        own, nothing = lengths - kept, np.zeros(0, np.int64)
        ids = np.array([token for prompt, start in zip(prompts, kept, strict=True) for token in prompt[start:]])
        positions = np.concatenate([np.arange(start, length) for start, length in zip(kept, lengths, strict=True)])
        segments = list(zip(own.tolist(), lengths.tolist(), strict=True))
        places = (
            np.repeat(slots, own),
            positions,
            np.repeat(slots, lengths),
            np.concatenate(list(map(np.arange, lengths))),
        )
        layout = _Onward(self.cache, Branches(segments, self._on(np.arange(lengths.sum()))), *map(self._on, places))
        self.computed += len(ids)
        tree = trees.Tree(ids, positions, segments, nothing, nothing, nothing)
        return forward.hidden_states(self.inner, tree, layout)[self._on(own.cumsum() - 1)]

    def _vacate(self, slots: torch.Tensor) -> None:
        """An idle slot goes on writing at its position, which therefore stays past the tokens that it holds."""
        for state in (self.counts, self.limits):
            state.index_fill_(0, slots, 0)

    def _move(self, source: int, target: int) -> None:
        if self.owners[target] is None:
            super()._move(source, target)
        else:
            self.cache.swap(source, target)
            for state in self._states():
                state[[source, target]] = state[[target, source]]
            self.rows[target], self.rows[source] = self.rows[source], None
        self.owners[source], self.owners[target] = self.owners[target], self.owners[source]


@dataclass
class _Onward:
    """Writes new tokens into their slots, and lets each attend to all that its slot holds before it."""

    cache: KVCache
    branches: Branches
    new_slots: torch.Tensor
    new_positions: torch.Tensor
    slots: torch.Tensor
    positions: torch.Tensor

    def attend(
        self,
        layer: int,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        window: int | None,
        **options: Any,
    ) -> torch.Tensor:
        query, *new = (states[0].transpose(0, 1) for states in (query, key, value))
        self.cache.write(layer, self.new_slots, self.new_positions, *new)
        key, value = (kept[self.slots, self.positions] for kept in self.cache.layers[layer])
        call = layouts.call_of(query, window if window and window < max(self.branches.lengths) else None, **options)
        kernel = attention.choose(AttentionKind.of(query, value, call))
        kernel = attention.blocks if kernel is attention.flex else kernel  # which wants a query for every key
        with torch.autocast(query.device.type, enabled=False):
            return kernel.attend(query, key, value, self.branches, call)[None]


def suit(model: Any, share: bool, prompts: Sequence[Sequence[int]]) -> bool:
    """Found once for a model. Others read each turn's prompt whole."""
    inner = causal_model(model)
    if not share or forward.state_of(model).mixers or rope_scaling.threshold(inner.config):
        return False
    if "keeps_turns" not in vars(inner):
        inner.keeps_turns = decode_options.ways_of(model, prompts).in_slots
        if inner.keeps_turns and (reason := fast_paths.failure(partial(_prove, model, prompts[0]))):
            fast_paths.drop(NAME, reason)
            fast_paths.taken.pop(NAME, None)
            inner.keeps_turns = False
    return inner.keeps_turns


class _Watched(Dialogues):
    def _begin(self, slots: list[int], rows: list[int], hidden: torch.Tensor) -> None:
        self.first = self.logits(hidden).float().log_softmax(-1)
        super()._begin(slots, rows, hidden)


def _prove(model: Any, prompt: Sequence[int]) -> None:
    """One dialogue goes on from its reply, and the other has its history rewritten."""
    words = np.resize(prompt, decode_options.PROMPT_TOKENS).tolist()
    turns = [SlotTurn(number, words[: len(words) // number], 2 * number) for number in (1, 2)]
    dialogues, replies = _Watched(model, turns, (), None, 1, 2), dict[Hashable, list[int]]()
    dialogues.ask(turns)
    while dialogues.busy:
        replies |= dialogues.advance()
    later = [words + replies[1] + words[::-1], words[:5] + words[::-2]]
    dialogues.ask([SlotTurn(number, each, 1) for number, each in enumerate(later, 1)])
    scores, tokens = dialogues.first.topk(3)
    rows = [Tokens.joined(each, [token]) for each, own in zip(later, tokens.tolist(), strict=True) for token in own]
    plain = torch.cat([forward.log_probs(model, [row], share=False).log_probs for row in rows])
    allowed = suitability.TOLERANCE[hardware.product_dtype(model.get_input_embeddings().weight)]
    fast_paths.require_within(
        (scores.flatten() - plain).abs().mean().item(), allowed, "the log-probabilities of a later turn"
    )
