"""Gated MLPs with SiLU or GELU, whose activation is computed again in the backward pass and not kept."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn.functional import gelu, silu

from snaketune.compute import fast_paths
from snaketune.compute.compiled_regions import Region, as_rows
from snaketune.compute.fused import trial
from snaketune.upstream import torch_modules

NAME = "fused MLPs"


def replacement(module: Any) -> Callable[[torch.Tensor], torch.Tensor] | None:
    if {name for name, _ in module.named_children()} - {"act_fn"} != {"gate_proj", "up_proj", "down_proj"}:
        return None
    twin = torch_modules.stand_in(module, gate_proj=torch.neg, up_proj=_mirror, down_proj=_mirror)
    hidden = trial.loud(1, 4, 64)
    for activation in ("silu", "gelu"):
        formula = partial(_forward.plain, -hidden, _mirror(hidden), activation)
        if trial.agree(partial(twin.forward, hidden), lambda: _mirror(formula()[0])):  # noqa: B023
            return partial(_mlp, module, activation)
    return None


def _mirror(hidden: torch.Tensor) -> torch.Tensor:
    return hidden.flip(-1)


def _mlp(module: Any, activation: str, *arguments: torch.Tensor, **keywords: torch.Tensor) -> torch.Tensor:
    fast_paths.taken[NAME] += 1
    (hidden,) = *arguments, *keywords.values()
    rows = as_rows(hidden)  # or each of the three layers would flatten its input, and view its result
    gated = _Gate.apply(module.gate_proj(rows), module.up_proj(rows), activation)
    return module.down_proj(gated).view(*hidden.shape[:-1], -1)


def _activate(gate: torch.Tensor, activation: str) -> torch.Tensor:
    return silu(gate) if activation == "silu" else gelu(gate, approximate="tanh")


@Region
def _forward(gate: torch.Tensor, up: torch.Tensor, activation: str) -> tuple[torch.Tensor]:
    return (_activate(gate, activation).mul_(up),)


@Region
def _backward(upstream: torch.Tensor, gate: torch.Tensor, up: torch.Tensor, activation: str) -> tuple[Any, Any]:
    if activation == "silu":
        to_gate = torch.ops.aten.silu_backward(upstream * up, gate)
    else:
        to_gate = torch.ops.aten.gelu_backward(upstream * up, gate, approximate="tanh")
    return to_gate, _activate(gate, activation).mul_(upstream)


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: torch.Tensor, up: torch.Tensor, activation: str) -> torch.Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        return _forward(gate, up, activation)[0]

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return *_backward(upstream, *ctx.saved_tensors, ctx.activation), None
