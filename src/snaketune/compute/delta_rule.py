"""Runs gated delta layers on a tree, with every node computed once.

Such a layer looks back through two of transformers' functions. Its convolution gets each segment behind the few tokens
that precede it on its path. Its recurrence gets the runs of tokens between forks, each from its parent's last state.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch

from snaketune.models.hardware import to_device

NAME = "delta rule on the tree"
CONVOLUTION, RECURRENCE = "causal_conv1d_fn", "torch_chunk_gated_delta_rule"
CHUNK = 64
"""transformers pads a run to a multiple of so many tokens."""


class Span(NamedTuple):
    """A run of nodes between two forks."""

    first: int
    stop: int
    parent: int
    """The node before its first, or -1."""
    level: int


@dataclass
class Spans:
    """A tree's runs between forks, batched for the recurrence."""

    segments: list[tuple[int, int]]
    paths: np.ndarray
    device: torch.device
    contexts: dict[int, tuple[torch.Tensor, torch.Tensor]] = field(default_factory=dict)

    def _segments(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each one's ancestors and its own nodes."""
        ends = np.cumsum([length for _, length in self.segments])
        for (own, _), path in zip(self.segments, np.split(self.paths, ends[:-1]), strict=True):
            yield path[:-own], path[-own:]

    @cached_property
    def batches(self) -> list[list[Span]]:
        """Runs of like length whose parents are in earlier batches."""
        forks = {int(before[-1]) for before, _ in self._segments() if len(before)}
        runs: dict[int, Span] = {}
        for before, own in self._segments():
            first, parent = int(own[0]), int(before[-1]) if len(before) else -1
            for last in sorted({node for node in forks if own[0] <= node < own[-1]} | {int(own[-1])}):
                runs[last] = Span(first, last + 1, parent, runs[parent].level + 1 if parent >= 0 else 0)
                first, parent = last + 1, last

        def kind(run: Span) -> tuple[int, int]:
            chunks = (run.stop - run.first - 1) // CHUNK
            return run.level, chunks if self.device.type == "cpu" else (chunks // 4).bit_length()

        return [list(alike) for _, alike in groupby(sorted(runs.values(), key=kind), kind)]

    @cached_property
    def places(self) -> tuple[list[tuple[int, int]], torch.Tensor, torch.Tensor, torch.Tensor]:
        """The batches' shapes; for them end to end, each place's node and whether it is real; each node's place."""
        grids = []
        for batch in self.batches:
            first, stop = np.array([run[:2] for run in batch]).T[..., None]
            nodes = first + np.arange((stop - first).max())
            grids.append(np.where(nodes < stop, nodes, -1))
        flat = np.concatenate([grid.ravel() for grid in grids])
        found = flat.clip(0), flat >= 0, np.argsort(flat, kind="stable")[np.count_nonzero(flat < 0) :]
        nodes_at, real, own = (to_device(each, self.device) for each in found)
        return [grid.shape for grid in grids], nodes_at, real, own

    def with_context(self, tokens: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Lay each segment behind so many ancestors, counted from 1 with 0 for none. Also return each node's place."""
        if tokens not in self.contexts:
            parts = [np.pad(before + 1, (tokens, 0))[len(before) :] for before, _ in self._segments()]
            owns = [own for _, own in self._segments()]
            laid = np.concatenate([np.append(part, own + 1) for part, own in zip(parts, owns, strict=True)])
            places = np.concatenate([own + tokens * number for number, own in enumerate(owns, 1)])
            self.contexts[tokens] = to_device(laid, self.device), to_device(places, self.device)
        return self.contexts[tokens]


def may_take(mixer: torch.nn.Module) -> bool:
    """Return whether the mixer's source file has the two functions of a gated delta layer."""
    return {CONVOLUTION, RECURRENCE} <= vars(sys.modules[type(mixer).__module__]).keys()


@contextmanager
def along(mixer: torch.nn.Module, runs: Spans) -> Iterator[None]:
    """Replace those two functions, so that the mixer takes the tree's nodes as one row."""
    source = vars(sys.modules[type(mixer).__module__])
    own = {name: source[name] for name in (CONVOLUTION, RECURRENCE)}
    source[CONVOLUTION] = partial(_convolved, own[CONVOLUTION], runs)
    source[RECURRENCE] = partial(_recurred, own[RECURRENCE], runs)
    try:
        yield
    finally:
        source.update(own)


def _convolved(
    own: Callable[..., Any], runs: Spans, states: torch.Tensor, weight: Any, *more: Any, **options: Any
) -> Any:
    laid, places = runs.with_context((weight.shape[-1] - 1) * options.get("dilation", 1))
    rows = torch.nn.functional.pad(states[0].T, (0, 0, 1, 0)).index_select(0, laid)
    return own(rows.T[None], weight, *more, **options)[0].T.index_select(0, places).T[None]


def _recurred(own: Callable[..., Any], runs: Spans, *states: torch.Tensor, g: Any, beta: Any, **options: Any) -> Any:
    shapes, nodes, real, places = runs.places
    laid = [each[0].index_select(0, nodes) for each in (*states, g, beta)]
    laid[-2:] = (each * real[:, None] for each in laid[-2:])  # padding neither decays the state nor writes to it
    pieces = zip(*(each.split([rows * width for rows, width in shapes]) for each in laid), strict=True)
    options |= {"output_final_state": True}
    outputs = []
    after: dict[int, torch.Tensor] = {}
    for batch, shape, piece in zip(runs.batches, shapes, pieces, strict=True):
        *inputs, decay, rate = (each.unflatten(0, shape) for each in piece)
        options["initial_state"] = torch.stack([after[run.parent] for run in batch]) if batch[0].level else None
        output, last = own(*inputs, g=decay, beta=rate, **options)
        after.update(zip((run.stop - 1 for run in batch), last.unbind(), strict=True))
        outputs.append(output.flatten(0, 1))
    return torch.cat(outputs).index_select(0, places)[None], None
