"""Continuous batching: prompts wait for slots, are prefilled, and every decode step adds a token to each slot.

All that a step reads and writes stays on the device. The host fetches the new tokens now and then, and hands the slots
of finished replies to waiting prompts, whose shared prefixes are computed once.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np
import torch

from snaketune.compute import fast_paths, forward
from snaketune.compute.attention import layouts
from snaketune.compute.no_grad import TOKENS_PER_PASS
from snaketune.compute.runner import ModelRunner, PassInputs
from snaketune.inference.engine import cuda_graphs
from snaketune.inference.engine.kv_cache import KVCache, Prefill
from snaketune.inference.engine.sampling import Sampler
from snaketune.models.hardware import to_device
from snaketune.tokens import tree as trees
from snaketune.tokens.store import Tokens

NAME = "generation in slots"
TOKENS_BETWEEN_FETCHES = {"cpu": 1, "cuda": 8}
FEWEST_ON_A_GPU = 16
"""Slots in a step. For fewer it takes as long, since it reads every weight."""
REFILL = 0.25
"""The share of slots that must be free before a prefill: a pass for one prompt would waste the device."""


@dataclass
class SlotRequest:
    """Prompts to answer, and their replies so far. See `engine.generate` for the fields."""

    prompts: list[Sequence[int]]
    limits: list[int]
    stops: Collection[int] = ()
    sampler: Sampler | None = None
    advance: Callable[[int], None] = lambda _: None
    heard: Callable[[int, list[int]], None] = lambda *_: None
    families: Sequence[Hashable] = ()

    def __post_init__(self) -> None:
        self.replies: list[list[int]] = [[] for _ in self.prompts]

    def width(self, rows: Iterable[int]) -> int:
        """Return the tokens that a slot needs for any of these rows. Efficient attention reads masks in eights."""
        return -(-max(len(self.prompts[row]) + self.limits[row] for row in rows) // 8) * 8

    def by_family(self, rows: Sequence[int]) -> list[list[int]]:
        """Group the rows by family. A row without one is alone."""
        found: dict[Hashable, list[int]] = {}
        for row in rows:
            family = self.families[row] if self.families else None
            found.setdefault((row,) if family is None else family, []).append(row)
        return list(found.values())


class Slots:
    """A running batch of `count` slots, each with room for `width` tokens, of which a reply makes at most `longest`."""

    def __init__(
        self, runner: ModelRunner, request: SlotRequest, count: int, width: int, longest: int, replayed: bool
    ) -> None:
        self.runner, self.request, self.device, self.longest = runner, request, runner.device, longest
        self.waiting: deque[int] = deque()
        self.cache = KVCache(count, width, self.device)
        self.rows: list[int | None] = [None] * count
        self.live = count
        """The first so many slots are those that a step computes."""
        # For each slot: where its newest token stands, how many it has made, and how many it may make.
        self.positions, self.counts, self.limits = torch.zeros(3, count, dtype=torch.int64, device=self.device)
        self.made = self.counts.new_zeros(count, self.longest + 1)
        self.draws = torch.zeros_like(self.made, dtype=torch.float64)
        self.seen: torch.Tensor | None = None
        self.graphs = defaultdict[int, cuda_graphs.Replayed](cuda_graphs.Replayed) if replayed else None
        """One for each number of live slots."""

    def run(self, rows: Sequence[int]) -> None:
        """Generate the request's replies to these rows."""
        fast_paths.taken[NAME] += 1
        families = self.request.by_family(rows)
        self.waiting.extend(chain(*families))
        ends = {family[-1] for family in families}
        while True:
            free = [slot for slot, row in enumerate(self.rows) if row is None]
            if self.waiting and self._is_worth_a_prefill(free):
                # A family waits until it fits whole, unless it never will.
                whole = [count for count, row in enumerate(islice(self.waiting, len(free)), 1) if row in ends]
                if whole or len(free) == len(self.rows):
                    self._prefill(free[: max(whole, default=len(free))])
            if not (busy := [row for row in self.rows if row is not None]):
                return
            self._decode(busy)

    def _is_worth_a_prefill(self, free: list[int]) -> bool:
        return len(free) >= min(len(self.waiting), REFILL * len(self.rows))

    def _decode(self, busy: list[int]) -> None:
        request, between = self.request, TOKENS_BETWEEN_FETCHES[self.device.type]
        self._compact()
        unread = {row: max(1, len(request.replies[row])) for row in busy}
        for step in range(min(between, max(request.limits[row] - made for row, made in unread.items()))):
            if self.device.type == "cpu":
                self.cache.reach = step + max(len(request.prompts[row]) + made for row, made in unread.items())
            if self.graphs is None:
                self._step()
            else:
                self.graphs[self.live](self._step)
        self._collect()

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
            places = tree.target_nodes, np.repeat(np.array(slots)[members], lengths[members])
            on_device = map(self._to_device, (*places, tree.positions[tree.target_nodes]))
            layout = Prefill(self.cache, forward.tree_layout(self.runner, tree), *on_device)
            ends = self._to_device(tree.target_nodes[np.cumsum(lengths[members]) - 1])
            last.update(zip(members, forward.hidden_states(self.runner, tree, layout)[ends], strict=True))
            request.advance(int(lengths[members].sum()))
        self._begin(slots, rows, torch.stack([last[index] for index in range(len(rows))]))

    def _begin(self, slots: list[int], rows: list[int], hidden: torch.Tensor) -> None:
        """Pick each reply's first token, from the hidden state at its prompt's end."""
        request, logits, at = self.request, self.logits(hidden), self._to_device(np.array(slots))
        prompts = [request.prompts[row] for row in rows]
        lengths = np.array([len(prompt) for prompt in prompts])
        if sampler := request.sampler:
            self.draws[at] = self._to_device(sampler.draws(rows, self.longest + 1))
            if sampler.penalty != 1:
                if self.seen is None:
                    self.seen = logits.new_zeros(len(self.rows), logits.shape[1], dtype=torch.bool)
                self.seen[at] = self._to_device(sampler.marks(prompts, logits.shape[1]))
        self.counts.index_fill_(0, at, 0)
        self.positions[at], self.limits[at] = self._to_device(
            np.array([lengths - 1, [request.limits[row] for row in rows]])
        )
        self._extend(at, logits)
        for slot, row in zip(slots, rows, strict=True):
            self.rows[slot] = row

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
        tokens = sampler.choose(logits, self.draws[at, counts][:, None], None if self.seen is None else self.seen[at])
        if self.seen is not None:
            self.seen[at, tokens] = torch.ones_like(tokens, dtype=torch.bool)
        return tokens

    def _extend(self, at: torch.Tensor, logits: torch.Tensor) -> None:
        """Add a token to each slot. One that is idle or at its limit stays where it is, and writes past its reply."""
        counts = self.counts[at]
        self.made[at, counts] = self.pick(at, logits, counts)
        self.counts[at] = torch.minimum(counts + 1, self.limits[at])
        self.positions[at] += self.counts[at] - counts

    def _step(self) -> None:
        at, positions = self.cache.numbers[: self.live], self.positions[: self.live]
        ids = self.made[at, (self.counts[at] - 1).clamp_(min=0)]
        self.cache.begin(positions, self.cache.reach)
        self.runner.begin_pass(PassInputs(laid_out=True))
        inputs = layouts.inputs(self.cache, self.device)
        output = self.runner.decoder(input_ids=ids[:, None], position_ids=positions[:, None], **inputs)
        self._extend(at, self.logits(output.last_hidden_state[:, 0]))

    def _collect(self) -> None:
        """Fetch the new tokens, and free the slots of finished replies. This is the one wait for the device."""
        request, finished = self.request, []
        table = torch.cat((self.counts[:, None], self.made), 1).cpu().numpy()
        for slot, row in enumerate(self.rows):
            if row is None:
                continue
            reply, limit = request.replies[row], request.limits[row]
            new = _until_stop(table[slot, 1 + len(reply) : 1 + table[slot, 0]].tolist(), request.stops)
            reply += new
            request.heard(row, new)
            ended = reply[-1] in request.stops or len(reply) >= limit
            request.advance(len(new) + ended * (limit - len(reply)))
            if ended:
                self.rows[slot] = None
                finished.append(slot)
        if finished:
            self._vacate(self._to_device(np.array(finished)))

    def _vacate(self, slots: torch.Tensor) -> None:
        for state in (self.positions, self.counts, self.limits):
            state.index_fill_(0, slots, 0)

    def _compact(self) -> None:
        """Move the last replies into the idle slots before them, and leave the others out of the next steps.

        A GPU needs a graph for each number of slots, so there that is a power of two, or all of them.
        """
        busy = [slot for slot, row in enumerate(self.rows) if row is not None]
        if self.device.type == "cpu":
            self.live, self.cache.reach = len(busy), int(self.positions.max()) + 1
        else:
            self.live = min(len(self.rows), max(FEWEST_ON_A_GPU, 1 << (len(busy) - 1).bit_length()))
        idle = [slot for slot in range(self.live) if self.rows[slot] is None]
        for source, target in zip((slot for slot in reversed(busy) if slot >= self.live), idle, strict=False):
            self._move(source, target)

    def _move(self, source: int, target: int) -> None:
        self.cache.move(source, target)
        for state in self._states():
            state[target] = state[source]
        self.rows[target], self.rows[source] = self.rows[source], None

    def _states(self) -> list[torch.Tensor]:
        states = self.positions, self.counts, self.limits, self.made, self.draws, self.seen
        return [state for state in states if state is not None]


def _until_stop(tokens: list[int], stops: Collection[int]) -> list[int]:
    return tokens[: next((at + 1 for at, token in enumerate(tokens) if token in stops), None)]
