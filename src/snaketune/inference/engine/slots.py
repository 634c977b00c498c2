"""Continuous batching: prompts wait for slots, are prefilled, and every decode step adds a token to each slot.

All that a step reads and writes stays on the device. The host fetches the new tokens now and then, and hands the slots
of finished replies to waiting prompts, whose shared prefixes are computed once.
"""

from collections import deque
from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate, chain, islice

import numpy as np
import torch

from snaketune.compute import fast_paths, forward
from snaketune.compute.attention import layouts
from snaketune.compute.no_grad import TOKENS_PER_PASS
from snaketune.compute.runner import ModelRunner, PassInputs
from snaketune.inference.engine.buffers import Buffers, Kept, Shape
from snaketune.inference.engine.decode_attention import FLASH, DecodeLayout
from snaketune.inference.engine.kv_cache import Places, Prefill
from snaketune.inference.engine.slot_request import SlotRequest, aligned
from snaketune.models.hardware import to_device
from snaketune.tokens import image_ids
from snaketune.tokens import tree as trees
from snaketune.tokens.store import Tokens

NAME = "generation in slots"
TOKENS_BETWEEN_FETCHES = {"cpu": 1, "cuda": 8}
FEWEST_ON_A_GPU = 16
"""Slots in a step. For fewer it takes as long, since it reads every weight."""
LEAST_REACH = 128
REFILL = 0.25
"""The share of slots that must be free before a prefill: a pass for one prompt would waste the device."""


class Slots:
    """A running batch of `count` slots, with room for any of these `rows` of a request."""

    def __init__(
        self,
        runner: ModelRunner,
        request: SlotRequest,
        rows: Sequence[int],
        count: int,
        replayed: bool,
        kept: Kept | None = None,
    ) -> None:
        self.runner, self.request, self.device = runner, request, runner.device
        self.has_axes = hasattr(runner.decoder, "get_rope_index")
        """An image's positions run along several axes, and so are fewer than its tokens."""
        prefixes = request.prefixes(rows)
        self.pool_starts = dict(zip(prefixes, accumulate(prefixes.values(), initial=0), strict=False))
        self.longest = max(request.limits[row] for row in rows)
        shape = Shape(count, request.width(rows), aligned(sum(prefixes.values())), self.longest)
        self.buffers = kept.buffers(shape, self.device) if kept else Buffers(shape, self.device, replayed)
        self.cache = self.buffers.cache
        self.waiting: deque[int] = deque()
        self.rows: list[int | None] = [None] * self.buffers.shape.slots
        self.live = len(self.rows)
        """The first so many slots are those that a step computes."""
        self.reach = self.cache.own.width
        """How far into a slot a GPU reads."""

    def run(self, rows: Sequence[int]) -> None:
        """Generate the request's replies to these rows."""
        fast_paths.taken[NAME] += 1
        families = self.request.by_family(rows)
        self.waiting.extend(chain(*families))
        ends = {family[-1] for family in families}
        while self.waiting or self._busy:
            free = [slot for slot, row in enumerate(self.rows) if row is None]
            if self.waiting and self._is_worth_a_prefill(free):
                # A family waits until it fits whole, unless it never will.
                whole = [count for count, row in enumerate(islice(self.waiting, len(free)), 1) if row in ends]
                if whole or len(free) == len(self.rows):
                    self._prefill(free[: max(whole, default=len(free))])
            if self._busy:
                self._decode()

    @property
    def _busy(self) -> dict[int, int]:
        """The row of each slot that has one."""
        return {slot: row for slot, row in enumerate(self.rows) if row is not None}

    def _is_worth_a_prefill(self, free: list[int]) -> bool:
        return len(free) >= min(len(self.waiting), REFILL * len(self.rows))

    def _decode(self) -> None:
        request = self.request
        self._compact()
        left = max(request.limits[row] - max(1, len(request.replies[row])) for row in self._busy.values())
        steps = min(TOKENS_BETWEEN_FETCHES[self.device.type], left)
        self._set_reach(steps)
        for _ in range(steps):
            self._replay((self.live, self.reach), self._step)
        self._collect()

    def _filled(self, row: int) -> int:
        """Count the tokens that a row's slot holds, or is about to."""
        return self.request.own_tokens(row) + max(1, len(self.request.replies[row]))

    def _set_reach(self, steps: int) -> None:
        """Flash attention stops by itself at each slot's end. Other kernels get a graph for each eighth of a slot."""
        width, filled = self.cache.own.width, max(map(self._filled, self._busy.values())) + steps
        stride = max(LEAST_REACH, aligned(width // 8))
        self.reach = width if self.runner.verdicts.get(FLASH) else min(width, -(-filled // stride) * stride)

    def _replay(self, size: Hashable, step: Callable[[], None]) -> None:
        if self.buffers.graphs is None:
            step()
        else:
            self.buffers.graphs[size](step)

    def _prefill(self, slots: list[int]) -> None:
        """Prefill the next waiting prompts into these slots."""
        request, rows = self.request, [self.waiting.popleft() for _ in slots]
        prompts = [request.prompts[row] for row in rows]
        lengths = np.array([len(prompt) for prompt in prompts])
        # With a target after every token, a tree's `target_nodes` are its prompts' paths.
        sequences = [Tokens(np.array([*prompt, 0]), np.arange(len(prompt) + 1) > 0) for prompt in prompts]
        last: dict[int, torch.Tensor] = {}
        for members, _ in trees.cut(sequences, TOKENS_PER_PASS[self.device.type]):
            tree = trees.build([sequences[index] for index in members])
            chosen = [slots[index] for index in members], [rows[index] for index in members]
            places = self._places(*chosen, lengths[members], tree.target_nodes, tree.positions[tree.target_nodes])
            layout = Prefill(self.cache, forward.tree_layout(self.runner, tree), places)
            ends = self._to_device(tree.target_nodes[np.cumsum(lengths[members]) - 1])
            last.update(zip(members, forward.hidden_states(self.runner, tree, layout)[ends], strict=True))
            if self.has_axes:
                pictured = image_ids.has_any(tree.ids)
                shifts = [self.runner.images.shift(np.array(prompts[n])) if pictured else 0 for n in members]
                self.buffers.shifts[self._to_device(np.array(chosen[0]))] = self._to_device(np.array(shifts))
            request.advance(int(lengths[members].sum()))
        self._begin(slots, rows, torch.stack([last[index] for index in range(len(rows))]))

    def _prefixes(self, rows: list[int]) -> np.ndarray:
        """Return where these rows' prefixes start in the pool, and their lengths."""
        found = map(self.request.shared.get, rows)
        return np.array([(self.pool_starts[each.prefix], each.length) if each else (0, 0) for each in found]).T

    def _places(
        self, slots: list[int], rows: list[int], counts: np.ndarray, tokens: np.ndarray, positions: np.ndarray
    ) -> list[Places]:
        """Find the places of a pass's `tokens`, of which each row has so many."""
        return self.cache.places(tokens, np.repeat(slots, counts), positions, self._prefixes(rows).repeat(counts, 1))

    def _begin(self, slots: list[int], rows: list[int], hidden: torch.Tensor) -> None:
        """Give the slots to the rows, and pick each reply's first token from the hidden state at its prompt's end."""
        at = self._to_device(np.array(slots))
        self.cache.starts[at], self.cache.lengths[at] = self._to_device(self._prefixes(rows))
        for slot, row in zip(slots, rows, strict=True):
            self.rows[slot] = row
        self._first_tokens(at, rows, hidden)

    def _first_tokens(self, at: torch.Tensor, rows: list[int], hidden: torch.Tensor) -> None:
        request, state, logits = self.request, self.buffers, self.logits(hidden)
        prompts = [request.prompts[row] for row in rows]
        if sampler := request.sampler:
            state.draws[at] = self._to_device(sampler.draws(rows, self.longest + 1))
            if sampler.penalty != 1:
                if state.seen is None:
                    state.seen = logits.new_zeros(len(self.rows), logits.shape[1], dtype=torch.bool)
                state.seen[at] = self._to_device(sampler.marks(prompts, logits.shape[1]))
        state.counts.index_fill_(0, at, 0)
        state.positions[at], state.limits[at] = self._to_device(
            np.array([[len(prompt) - 1 for prompt in prompts], [request.limits[row] for row in rows]])
        )
        self._extend(at, logits)

    def _to_device(self, values: np.ndarray) -> torch.Tensor:
        return to_device(values, self.device)

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        """Return the model's logits for these last hidden states."""
        logits, (factor, cap, _) = self.runner.inner.get_output_embeddings()(hidden), self.runner.output_head
        logits = logits if factor == 1 else logits * factor
        return (logits.float() / cap).tanh() * cap if cap else logits

    def pick(self, at: torch.Tensor, logits: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        """Choose the next token of the slots `at`, which have made `counts` tokens."""
        if (sampler := self.request.sampler) is None:
            return logits.argmax(-1)
        seen = self.buffers.seen
        tokens = sampler.choose(logits, self.buffers.draws[at, counts][:, None], None if seen is None else seen[at])
        if seen is not None:
            seen[at, tokens] = torch.ones_like(tokens, dtype=torch.bool)
        return tokens

    def _extend(self, at: torch.Tensor, logits: torch.Tensor) -> None:
        """Add a token to each slot. One that is idle or at its limit stays where it is, and writes past its reply."""
        state = self.buffers
        counts = state.counts[at]
        state.made[at, counts] = self.pick(at, logits, counts)
        state.counts[at] = torch.minimum(counts + 1, state.limits[at])
        state.positions[at] += state.counts[at] - counts

    def _step(self) -> None:
        state = self.buffers
        layout = DecodeLayout(self.cache, self.live, state.positions[: self.live], self.reach)
        ids = state.made[layout.slots, (state.counts[: self.live] - 1).clamp_(min=0)]
        self._extend(layout.slots, self.logits(self._hidden_states(ids, layout)))

    def _hidden_states(self, ids: torch.Tensor, layout: DecodeLayout) -> torch.Tensor:
        self.runner.begin_pass(PassInputs(laid_out=True))
        positions = layout.positions + self.buffers.shifts[layout.slots] if self.has_axes else layout.positions
        inputs = {"position_ids": positions[:, None], **layouts.inputs(layout, self.device)}
        return self.runner.decoder(input_ids=ids[:, None], **inputs).last_hidden_state[:, 0]

    def _collect(self) -> None:
        """Fetch the new tokens, and free the slots of finished replies. This is the one wait for the device."""
        request = self.request
        table = torch.cat((self.buffers.counts[:, None], self.buffers.made), 1).cpu().numpy()
        for slot, row in self._busy.items():
            request.extend(row, table[slot, 1 + len(request.replies[row]) : 1 + table[slot, 0]].tolist())
        self._free_the_ended()

    def _free_the_ended(self) -> None:
        if ended := [slot for slot, row in self._busy.items() if self.request.has_ended(row)]:
            for slot in ended:
                self.rows[slot] = None
            self._vacate(self._to_device(np.array(ended)))

    def _vacate(self, slots: torch.Tensor) -> None:
        for counter in self.buffers.counters:
            counter.index_fill_(0, slots, 0)

    def _compact(self) -> None:
        """Move the last replies into the idle slots before them, and leave the others out of the next steps."""
        busy = self._busy
        self.live = min(len(self.rows), self._step_size(len(busy)))
        idle = [slot for slot in range(self.live) if slot not in busy]
        for source, target in zip((slot for slot in reversed(busy) if slot >= self.live), idle, strict=False):
            self._move(source, target, self._filled(busy[source]))

    def _step_size(self, needed: int) -> int:
        """A GPU needs a graph for each size, so there that is a power of two."""
        return needed if self.device.type == "cpu" else max(FEWEST_ON_A_GPU, 1 << (needed - 1).bit_length())

    def _move(self, source: int, target: int, tokens: int) -> None:
        self.cache.own.move(source, target, tokens)
        for state in self.buffers.by_slot:
            state[target] = state[source]
        self.rows[target], self.rows[source] = self.rows[source], None
