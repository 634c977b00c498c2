"""Runs recurrent and convolution layers on a tree: on its paths, padded, of which the segments' tokens are kept.

A path is a real row, so any causal layer gives on it what it always gives. Its linear layers look at one token at a
time, so they still compute each node once: only the convolution and the recurrence repeat a shared prefix. A gated
delta layer repeats nothing, once it has given the same numbers that way.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from snaketune.compute import attention, delta_rule, fast_paths, patching
from snaketune.models.hardware import product_dtype, to_device

NAME = "mixers on paths"
LAYER_TYPES = {"linear_attention", "conv", "mamba"}


class Paths(NamedTuple):
    """A tree's paths as a padded batch."""

    nodes: torch.Tensor
    """(paths, longest). A shorter path is padded at its end, where a causal layer cannot see it."""
    own: torch.Tensor
    """Where each node stands in its own segment's path, in `nodes` flattened."""
    runs: delta_rule.Spans

    def spread(self, states: torch.Tensor) -> torch.Tensor:
        """Turn a row for each node into the padded batch."""
        return states.flatten(0, 1).index_select(0, self.nodes.flatten()).unflatten(0, self.nodes.shape)

    def collect(self, states: torch.Tensor) -> torch.Tensor:
        """Turn the padded batch into a row for each node."""
        return states.flatten(0, 1).index_select(0, self.own)[None]


def padded_paths(segments: list[tuple[int, int]], paths: np.ndarray, device: torch.device) -> Paths:
    """Lay a tree's paths out as a padded batch."""
    own, lengths = np.array(segments).T
    depth = np.arange(lengths.max())
    real = depth < lengths[:, None]
    nodes = np.zeros(real.shape, np.int64)
    nodes[real] = paths
    places = np.flatnonzero(real & (depth >= (lengths - own)[:, None]))
    return Paths(to_device(nodes, device), to_device(places, device), delta_rule.Spans(segments, paths, device))


def find(decoder: torch.nn.Module) -> list[torch.nn.Module]:
    """Return the mixers: a layer's modules that hold a convolution over tokens, as recurrent ones do too."""
    return [
        module
        for module in decoder.modules()
        if hasattr(module, "layer_idx")
        and any(isinstance(getattr(child, "base_layer", child), torch.nn.Conv1d) for child in module.children())
    ]


def install(mixer: torch.nn.Module, current: Callable[[], Paths | None]) -> None:
    """Let a mixer take trees. `current` gives the paths of the pass under way, or None for one that is no tree."""
    mixer.forward = partial(_mixed, mixer, mixer.forward, current)


def _mixed(
    mixer: torch.nn.Module, forward: Any, current: Callable[[], Paths | None], *arguments: Any, **keywords: Any
) -> Any:
    if (paths := current()) is None:
        return forward(*arguments, **keywords)
    hidden, *others = arguments or [keywords.pop("hidden_states")]
    keywords = {name: value for name, value in keywords.items() if name not in ("layout", "attention_mask")}
    others = [None if torch.is_tensor(each) and not each.numel() else each for each in others]

    def own(states: torch.Tensor) -> Any:
        return forward(states, *others, **keywords)

    dtype = product_dtype(hidden)
    trial = partial(_prove, mixer, own, hidden, dtype)
    if delta_rule.may_take(mixer) and fast_paths.proved(delta_rule.NAME, (type(mixer).__name__, dtype), trial):
        fast_paths.taken[delta_rule.NAME] += 1
        return _on_runs(mixer, own, paths, hidden)
    fast_paths.taken[NAME] += 1
    return _on_paths(mixer, own, paths, hidden)


def _prove(mixer: torch.nn.Module, forward: Any, like: torch.Tensor, dtype: torch.dtype) -> None:
    branches = attention.trial_branches(attention.TRIAL_SEGMENTS, torch.device("cpu"))
    paths = padded_paths(branches.segments, branches.paths.numpy(), like.device)

    def result(way: Any, hidden: torch.Tensor) -> torch.Tensor:
        with torch.autocast(like.device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False):
            found = way(mixer, forward, paths, hidden)
        return found[0] if isinstance(found, tuple) else found

    inputs = [fast_paths.noise(1, sum(branches.own), like.shape[-1], like=like)]
    ours, plain = (fast_paths.with_gradients(partial(result, way), inputs) for way in (_on_runs, _on_paths))
    fast_paths.require_same(ours, plain, 3 * fast_paths.ROUNDING[dtype])  # a whole layer of operators


def _on_runs(mixer: torch.nn.Module, forward: Any, paths: Paths, hidden: torch.Tensor) -> Any:
    with delta_rule.along(mixer, paths.runs):
        return forward(hidden)


def _on_paths(mixer: torch.nn.Module, forward: Any, paths: Paths, hidden: torch.Tensor) -> Any:
    linear = [child for child in mixer.children() if isinstance(getattr(child, "base_layer", child), torch.nn.Linear)]
    with patching.replaced({child: partial(_once_a_node, child.forward, paths) for child in linear}):
        result = forward(paths.spread(hidden))
    return (paths.collect(result[0]), *result[1:]) if isinstance(result, tuple) else paths.collect(result)


def _once_a_node(forward: Callable[[torch.Tensor], torch.Tensor], paths: Paths, inputs: torch.Tensor) -> torch.Tensor:
    if inputs.ndim < 3 or inputs.shape[:2] != paths.nodes.shape:
        return forward(inputs)
    return paths.spread(forward(paths.collect(inputs)))
