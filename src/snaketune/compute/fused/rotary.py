"""Rotary embeddings that pair a head's first half with its second, over all of its width or a part.

Attention layers call a function of their model's source file, which other models in the process share. So that
function is wrapped once, and takes the fused way only for cosines that a fused model's rotary module has marked.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from snaketune.compute import fast_paths
from snaketune.compute.compiled_regions import Region
from snaketune.compute.fused import trial

NAME = "fused rotary embeddings"
FUNCTION, MARK = "apply_rotary_pos_emb", "turns_fused"


def replacement(module: Any) -> Callable[..., Any] | None:
    source = vars(sys.modules[type(module).__module__])
    if not type(module).__name__.endswith("RotaryEmbedding") or FUNCTION not in source:
        return None
    if getattr(source[FUNCTION], "func", None) is not _apply:
        own = source[FUNCTION]
        if not _same(own, 8):
            return None
        source[FUNCTION] = partial(_apply, own, _same(own, 4))
    return partial(_marked, module.forward)


def _same(own: Callable[..., Any], turned: int) -> bool:
    query, key, (cos, sin) = trial.loud(1, 2, 3, 8), trial.loud(1, 1, 3, 8), trial.loud(2, 1, 3, turned)
    expected = _turn(torch.cat((query, key), 1)[0].transpose(0, 1), cos[0], sin[0], False)
    return trial.agree(lambda: torch.cat(own(query, key, cos, sin), 1), lambda: expected.transpose(0, 1)[None])


def _marked(forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    result = forward(*arguments, **keywords)
    if isinstance(result, tuple):
        setattr(result[0], MARK, True)
    return result


def _apply(own: Callable[..., Any], takes_parts: bool, *arguments: Any, **keywords: Any) -> Any:
    if len(arguments) != 4 or keywords or not hasattr(arguments[2], MARK):
        return own(*arguments, **keywords)
    query, key, cos, sin = arguments
    fits = query.ndim == 4 and cos.shape[:-1] == (query.shape[0], query.shape[2])
    if not fits or not (takes_parts or cos.shape[-1] == query.shape[-1]):
        return own(*arguments)
    fast_paths.taken[NAME] += 1
    return _Rotate.apply(query, key, cos, sin)


def _turn(states: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, backward: bool) -> torch.Tensor:
    """Rotate `states`, which is (tokens, heads, width). The gradient is the transposed turn."""
    half = cos.shape[-1] // 2
    first, second = states[..., : 2 * half].float().chunk(2, -1)
    (cos_1, cos_2), (sin_1, sin_2) = cos[:, None].float().chunk(2, -1), sin[:, None].float().chunk(2, -1)
    onto_first, onto_second = (sin_2, -sin_1) if backward else (-sin_1, sin_2)
    halves = (first * cos_1).addcmul_(second, onto_first), (second * cos_2).addcmul_(first, onto_second)
    rest = [states[..., 2 * half :]] if states.shape[-1] > 2 * half else []
    return torch.cat([*(each.to(states.dtype) for each in halves), *rest], -1)


@Region
def _turn_both(query: torch.Tensor, key: torch.Tensor, *angles: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return _turn(query, *angles), _turn(key, *angles)


def _turned(states: tuple[torch.Tensor, ...], cos: torch.Tensor, sin: torch.Tensor, backward: bool) -> Any:
    """Rotate the queries and the keys, which are (batch, heads, tokens, width)."""
    rows = (each.transpose(1, 2).flatten(0, 1) for each in states)
    found = _turn_both(*rows, cos.flatten(0, 1), sin.flatten(0, 1), backward)
    return tuple(each.unflatten(0, cos.shape[:2]).transpose(1, 2).detach() for each in found)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: torch.Tensor, key: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> Any:
        ctx.save_for_backward(cos, sin)
        return _turned((query, key), cos, sin, False)

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return *_turned(upstream, cos, sin, True), None, None
