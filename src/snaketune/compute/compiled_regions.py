"""Small functions of tensors that a GPU runs as one kernel each, made by PyTorch's compiler.

They hold no autograd: a fused operator has one region for its forward pass and one for its backward pass. So what is
kept between the two is the same compiled or not, and a region is proved by running it both ways on its first inputs.
"""

import os
from collections.abc import Callable
from typing import Any

import torch

from snaketune.compute import fast_paths
from snaketune.upstream import torch_modules

NAME = "compiled kernels"
VARIANTS = 256
"""Of one function, by width and precision. PyTorch's own limit is 8."""


def compiles(device: torch.device) -> bool:
    """Return whether `torch.compile` is used here. On a CPU it takes longer than it saves."""
    switched_off = "1" in (os.environ.get("TORCHDYNAMO_DISABLE"), os.environ.get("TORCH_COMPILE_DISABLE"))
    return device.type == "cuda" and not switched_off


def compiled(function: Callable[..., Any], dynamic: bool) -> Callable[..., Any]:
    torch_modules.allow_recompiles(VARIANTS)
    return torch.compile(function, dynamic=dynamic, fullgraph=True)


class Region:
    """A function that is compiled once proved. It returns a tuple and changes no argument. Only rows may vary."""

    def __init__(self, function: Callable[..., tuple[Any, ...]]) -> None:
        self.plain = function
        self._compiled: Callable[..., Any] | None = None

    def __call__(self, *arguments: Any) -> tuple[Any, ...]:
        if NAME in fast_paths.dropped or not compiles(arguments[0].device):
            return self.plain(*arguments)
        # Each new layout, and each new state of autocast, would be compiled anew.
        arguments = tuple(each.detach().contiguous() if torch.is_tensor(each) else each for each in arguments)
        case = (
            self,
            *((each.dtype, each.shape[each.ndim > 1 :]) if torch.is_tensor(each) else each for each in arguments),
        )
        if fast_paths.proved(NAME, case, lambda: self.prove(*arguments)):
            try:
                return self.fused(*arguments)
            except Exception as error:  # a single row, for one, is compiled anew
                fast_paths.drop(NAME, fast_paths.reason_for(error))
        return self.plain(*arguments)

    def fused(self, *arguments: Any) -> tuple[Any, ...]:
        """Run the compiled function, unchecked."""
        self._compiled = self._compiled or compiled(self.plain, dynamic=False)
        for each in arguments:
            if isinstance(each, torch.Tensor) and each.ndim > 1:
                torch_modules.mark_rows_dynamic(each)
        with torch.no_grad(), torch.autocast(arguments[0].device.type, enabled=False, cache_enabled=False):
            results = self._compiled(*arguments)
        fast_paths.taken[NAME] += 1
        return results

    @torch.no_grad()
    def prove(self, *arguments: Any) -> None:
        """Raise unless the compiled function gives the plain one's results on these arguments."""
        ours, plain = (
            [each for each in results if each is not None]
            for results in (self.fused(*arguments), self.plain(*arguments))
        )
        tensors = [each for each in (*arguments, *plain) if isinstance(each, torch.Tensor)]
        if all(each.isfinite().all() for each in plain):  # in fp16 the loss scaler overflows on purpose
            allowed = max(fast_paths.ROUNDING[each.dtype] for each in tensors)
            fast_paths.require_same(ours, plain, allowed, "their results")
