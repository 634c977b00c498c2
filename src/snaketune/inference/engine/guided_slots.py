"""Slots whose replies keep to grammars. The host picks each token, and those that a grammar forces need no step.

Forced tokens join the picked one in the next step, and get no logits. Those that end a reply are never computed.
"""

from functools import cached_property, partial

import numpy as np
import torch

from snaketune.inference.engine.decode_attention import DecodeLayout
from snaketune.inference.engine.guide import Guide
from snaketune.inference.engine.slots import Slots

DEPTH = 4
"""The most tokens that a slot adds in one step. Masked attention pads every slot to it."""


class GuidedSlots(Slots):
    """Slots for a request that has a guide."""

    @cached_property
    def guide(self) -> Guide:
        assert self.request.guide
        return self.request.guide

    @cached_property
    def computed(self) -> dict[int, int]:
        """For each row, the tokens of its reply that the KV cache has."""
        return {}

    def _first_tokens(self, at: torch.Tensor, rows: list[int], hidden: torch.Tensor) -> None:
        for row in rows:
            self.computed[row] = 0
            self.request.extend(row, self._forced(row))
        self._pick(rows, hidden)

    def _forced(self, row: int) -> list[int]:
        tokens = self.guide.forced(row)
        if sampler := self.request.sampler:  # each token takes a draw, as it does outside slots
            sampler.draws([row], len(tokens))
        return tokens

    def _pick(self, rows: list[int], hidden: torch.Tensor) -> None:
        """Add a token, and all that it forces, to each of these replies that has been computed to its end."""
        request = self.request
        if due := [place for place, row in enumerate(rows) if self.computed[row] == len(request.replies[row])]:
            rows, logits = [rows[place] for place in due], self.logits(hidden[self._to_device(np.array(due))])
            for row, token in zip(rows, request.pick(logits, rows), strict=True):
                request.extend(row, [token] if token in request.stops else [token, *self._forced(row)])
        self._free_the_ended()

    def _decode(self) -> None:
        self._compact()
        self._set_reach(0)
        request, tokens, ends = self.request, list[tuple[int, int, int, int]](), []
        for slot, row in self._busy.items():
            done, position = self.computed[row], len(request.prompts[row]) + self.computed[row]
            new = request.replies[row][done : done + DEPTH]
            tokens += [(token, slot, rank, position + rank) for rank, token in enumerate(new)]
            self.computed[row] += len(new)
            ends.append(len(tokens) - 1)
        depth = 1 + max(rank for _, _, rank, _ in tokens) if self.device.type == "cpu" else DEPTH
        size, kept = min(self._step_size(len(tokens)), DEPTH * len(self.rows)), self.buffers.guided
        if not kept:
            kept["tokens"] = self.cache.starts.new_zeros(4, DEPTH * len(self.rows))
        kept["tokens"][:, :size] = self._to_device(np.array(tokens + tokens[-1:] * (size - len(tokens))).T)
        self._replay((self.live, self.reach, size), partial(self._guided_step, size, depth))
        self._pick(list(self._busy.values()), kept["hidden"][self._to_device(np.array(ends))])

    def _guided_step(self, size: int, depth: int) -> None:
        kept = self.buffers.guided
        ids, slots, ranks, positions = kept["tokens"][:, :size]
        layout = DecodeLayout(self.cache, self.live, positions, self.reach, (slots, ranks, depth))
        hidden = self._hidden_states(ids, layout)
        if "hidden" not in kept:
            kept["hidden"] = hidden.new_empty(kept["tokens"].shape[1], hidden.shape[1])
        kept["hidden"][:size] = hidden
