"""Slots for conversations. Between two turns a slot keeps its KV cache, and the next prompt adds what is new.

A prompt is compared with the tokens that its slot holds, so one that a template has rewritten is prefilled from there.
"""

from collections.abc import Collection, Hashable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from snaketune.compute import fast_paths, forward, rope_scaling, self_check
from snaketune.compute.attention.terms import Branches
from snaketune.compute.no_grad import TOKENS_PER_PASS
from snaketune.compute.runner import ModelRunner
from snaketune.inference.engine import MOST_MASKED_PREFIXES, decode_options, prefixes, room_for
from snaketune.inference.engine.buffers import Kept
from snaketune.inference.engine.kv_cache import ContinuedPrefill
from snaketune.inference.engine.sampling import Sampler
from snaketune.inference.engine.slot_request import SlotRequest, aligned
from snaketune.inference.engine.slots import Slots
from snaketune.tokens import tree as trees
from snaketune.tokens.store import Tokens

NAME = "the cache between turns"
GROWTH = 1.5


class SlotTurn(NamedTuple):
    """One prompt of a dialogue, whole."""

    dialogue: Hashable
    prompt: Sequence[int]
    limit: int
    seed: int = 0


class Dialogues(Slots):
    """Slots for up to `most` dialogues of as many `turns`.

    The `first` turns give their size and the prefixes that any turn may share, and are not asked yet.
    """

    def __init__(
        self,
        runner: ModelRunner,
        first: Sequence[SlotTurn],
        stops: Collection[int],
        sampler: Sampler | None,
        turns: int,
        most: int,
        kept: Kept | None = None,
    ) -> None:
        sizes, rows = SlotRequest([each.prompt for each in first], [each.limit for each in first]), range(len(first))
        replayed = decode_options.choose(runner, sizes.prompts).replayed
        planned = prefixes.plan(sizes.prompts, rows)
        names = list(dict(planned.values()))[: MOST_MASKED_PREFIXES if decode_options.masks_on_a_gpu(runner) else None]
        sizes.shared = {row: each for row, each in planned.items() if each.prefix in names}
        self.prefixes = {name: np.array(first[name].prompt[:length]) for name, length in sizes.shared.values()}
        width = max(sizes.own_tokens(row) + turns * first[row].limit for row in rows)
        count = room_for(runner, width, most, sum(map(len, self.prefixes.values())))
        super().__init__(runner, sizes, rows, count, replayed, kept)
        self.request = SlotRequest([], [], set(stops), sampler)
        self.speakers: list[Hashable] = []
        """For each turn that was asked, its dialogue."""
        self.owners: list[Hashable | None] = [None] * len(self.rows)
        self.held: dict[Hashable, np.ndarray] = {}
        self.shares: dict[Hashable, prefixes.Shared | None] = {}
        """How much of what a dialogue holds lies in the pool."""
        self.computed = 0
        """Tokens of later turns' prompts."""

    def ask(self, turns: Sequence[SlotTurn]) -> None:
        """Add turns. That of a dialogue which holds a slot is prefilled now, and the others wait for one."""
        request, resumed = self.request, list[int]()
        rows = range(len(request.prompts), len(request.prompts) + len(turns))
        for row, turn in zip(rows, turns, strict=True):
            (resumed if turn.dialogue in self.held else self.waiting).append(row)
            if shared := self._share(turn):
                request.shared[row] = shared
            self.speakers.append(turn.dialogue)
            request.prompts.append(turn.prompt)
            request.limits.append(min(turn.limit, self.longest))
            request.replies.append([])
            if request.sampler:
                request.sampler.add((turn.seed,))
        if turns:
            self._widen(request.width(rows))
        if resumed:
            self._resume(resumed)

    def _share(self, turn: SlotTurn) -> prefixes.Shared | None:
        """Find a turn's prefix. A later turn keeps that of the one before, as far as it is not prefilled again."""
        if turn.dialogue not in self.held:
            shared = prefixes.match(turn.prompt, self.prefixes)
        elif shared := self.shares[turn.dialogue]:
            same = trees.common_prefix(self.held[turn.dialogue][: shared.length], np.array(turn.prompt[:-1]))
            shared = shared._replace(length=same)
        self.shares[turn.dialogue] = shared
        return shared

    @property
    def busy(self) -> int:
        """The replies that `advance` would work on."""
        return sum(row is not None for row in self.rows) + len(self._to_fill())

    def advance(self) -> dict[Hashable, list[int]]:
        """Decode a few more tokens of every reply, and return those that ended."""
        if slots := self._to_fill():
            for slot, row in zip(slots, self.waiting, strict=False):
                self.owners[slot] = self.speakers[row]
            self._prefill(slots)
        if busy := list(self._busy.values()):
            self._decode()
        ended = {self.speakers[row]: row for row in busy if row not in self.rows}
        replies = {dialogue: self.request.replies[row] for dialogue, row in ended.items()}
        for dialogue, row in ended.items():
            self.held[dialogue] = np.array([*self.request.prompts[row], *replies[dialogue][:-1]])
            self.request.prompts[row] = ()
        return replies

    def forget(self, dialogue: Hashable) -> None:
        """Free a dialogue's slot."""
        self.shares.pop(dialogue, None)
        if self.held.pop(dialogue, None) is not None:
            self.owners[self.owners.index(dialogue)] = None

    def _to_fill(self) -> list[int]:
        free = [slot for slot, owner in enumerate(self.owners) if owner is None]
        idle = all(row is None for row in self.rows)
        return free[: len(self.waiting)] if idle or self._is_worth_a_prefill(free) else []

    def _widen(self, width: int) -> None:
        if width > (own := self.cache.own).width:
            own.widen(max(width, aligned(int(GROWTH * own.width))))
            if self.buffers.graphs:
                self.buffers.graphs.clear()

    def _resume(self, rows: list[int]) -> None:
        fast_paths.taken[NAME] += 1
        slots, prompts = (
            [self.owners.index(self.speakers[row]) for row in rows],
            [self.request.prompts[row] for row in rows],
        )
        held = (self.held.pop(self.speakers[row]) for row in rows)
        kept = [trees.common_prefix(own, np.array(each[:-1])) for own, each in zip(held, prompts, strict=True)]
        last, size, budget, first = [], 0, TOKENS_PER_PASS[self.device.type], 0
        for end, (prompt, start) in enumerate(zip(prompts, kept, strict=True), 1):
            size += max(len(prompt) - start, len(prompt) // trees.REACH)
            if size >= budget or end == len(rows):
                last.append(self._prefill_rest(slots[first:end], rows[first:end], kept[first:end]))
                size, first = 0, end
        self._begin(slots, rows, torch.cat(last))

    def _prefill_rest(self, slots: list[int], rows: list[int], kept: list[int]) -> torch.Tensor:
        """Prefill what follows each prompt's `kept` tokens, and return the hidden state at its end."""
        prompts = [self.request.prompts[row] for row in rows]
        lengths = np.array([len(prompt) for prompt in prompts])
        own, nothing = lengths - kept, np.zeros(0, np.int64)
        ids = np.array([token for prompt, start in zip(prompts, kept, strict=True) for token in prompt[start:]])
        positions = np.concatenate([np.arange(start, length) for start, length in zip(kept, lengths, strict=True)])
        segments = list(zip(own.tolist(), lengths.tolist(), strict=True))
        new = self._places(slots, rows, own, np.arange(len(ids)), positions)
        every = np.arange(lengths.sum())
        whole = self._places(slots, rows, lengths, every, np.concatenate(list(map(np.arange, lengths))))
        layout = ContinuedPrefill(self.cache, Branches(segments, self._to_device(every)), new, whole)
        self.computed += len(ids)
        tree = trees.Tree(ids, positions, segments, nothing, nothing, nothing)
        return forward.hidden_states(self.runner, tree, layout)[self._to_device(own.cumsum() - 1)]

    def _vacate(self, slots: torch.Tensor) -> None:
        """An idle slot goes on writing at its position, which therefore stays past the tokens that it holds."""
        for state in (self.buffers.counts, self.buffers.limits):
            state.index_fill_(0, slots, 0)

    def _move(self, source: int, target: int, tokens: int) -> None:
        if (owner := self.owners[target]) is None:
            super()._move(source, target, tokens)
        else:
            self.cache.own.swap(source, target, max(tokens, len(self.held[owner])))
            for state in self.buffers.by_slot:
                state[[source, target]] = state[[target, source]]
            self.rows[target], self.rows[source] = self.rows[source], None
        self.owners[source], self.owners[target] = self.owners[target], self.owners[source]


def supported(runner: ModelRunner, prompts: Sequence[Sequence[int]]) -> bool:
    """Return whether the model can keep its KV cache between turns. Others prefill each turn's prompt whole."""
    if rope_scaling.threshold(runner.inner.config) or not decode_options.choose(runner, prompts).in_slots:
        return False
    return runner.proved(NAME, partial(_prove, runner, prompts[0]))


class _Watched(Dialogues):
    def _begin(self, slots: list[int], rows: list[int], hidden: torch.Tensor) -> None:
        self.first = self.logits(hidden).float().log_softmax(-1)
        super()._begin(slots, rows, hidden)


@torch.no_grad()
def _prove(runner: ModelRunner, prompt: Sequence[int]) -> None:
    """One dialogue goes on from its reply, and the other has its history rewritten."""
    words = np.resize(prompt, decode_options.PROMPT_TOKENS).tolist()
    turns = [SlotTurn(number, words[: len(words) // number], 2 * number) for number in (1, 2)]
    dialogues, replies = _Watched(runner, turns, (), None, 1, 2), dict[Hashable, list[int]]()
    dialogues.ask(turns)
    while dialogues.busy:
        replies |= dialogues.advance()
    later = [words + replies[1] + words[::-1], words[:5] + words[::-2]]
    dialogues.ask([SlotTurn(number, each, 1) for number, each in enumerate(later, 1)])
    scores, tokens = dialogues.first.topk(3)
    rows = [Tokens.joined(each, [token]) for each, own in zip(later, tokens.tolist(), strict=True) for token in own]
    self_check.require_plain_log_probs(runner, scores.flatten(), rows, "a later turn")
