"""Small functions of tensors that run as one kernel each, made by PyTorch's compiler.

They hold no autograd: a fused operator has one region for its forward pass and one for its backward pass. So what is
kept between the two is the same compiled or not, and a region is proved by running it both ways on its first inputs.
"""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from snaketune.compute import fast_paths
from snaketune.upstream import torch_compiler

NAME = "compiled kernels"
VARIANTS = 256
"""Of one function, by width and precision. PyTorch's own limit is 8."""
MOST_KERNELS = 4
"""For one case, each for another range of rows."""
LONG_RUN = 1e14
"""Operations. A CPU wins the time for compiling back only in a run of so many, which takes it some ten minutes."""
_devices = {"cuda"}


@contextmanager
def for_run(operations: float) -> Iterator[None]:
    """Compile on a CPU too, if the run is long and there is a C++ compiler."""
    _devices.update(["cpu"] * bool(operations >= LONG_RUN and shutil.which("g++")))
    try:
        yield
    finally:
        _devices.discard("cpu")


def compiles(device: torch.device) -> bool:
    """Return whether PyTorch's compiler is used here."""
    switched_off = "1" in (os.environ.get("TORCHDYNAMO_DISABLE"), os.environ.get("TORCH_COMPILE_DISABLE"))
    return device.type in _devices and not switched_off


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a larger function, which has gradients, for any shapes."""
    torch_compiler.allow_recompiles(VARIANTS)
    return torch.compile(function, dynamic=True, fullgraph=True)


def as_rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def shaped(rows: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Undo `as_rows` inside an autograd function, where it costs no node. A view could not be changed in place."""
    return rows.view_as(like).detach()


class Region:
    """A function that is compiled once proved. It returns a tuple and changes no argument. Only rows may vary."""

    def __init__(self, function: Callable[..., tuple[Any, ...]]) -> None:
        self.plain = function
        self.kernels: dict[tuple[Any, ...], list[torch_compiler.Kernel]] = {}

    def __call__(self, *arguments: Any) -> tuple[Any, ...]:
        if NAME in fast_paths.dropped or not compiles(arguments[0].device):
            return self.plain(*arguments)
        given, parts, rows = list(arguments), [], arguments[0].shape[0]
        for place, each in enumerate(arguments):
            if isinstance(each, torch.Tensor):
                given[place], each = each.contiguous(), (each.dtype, each.shape[each.ndim > 1 :])
            parts.append(each)
        kernels = self.kernels.setdefault(tuple(parts), [])
        for kernel in kernels:
            if kernel.takes(rows):
                fast_paths.taken[NAME] += 1
                return kernel(rows, given)
        case, is_wanted = (self, *parts, len(kernels)), rows and len(kernels) < MOST_KERNELS
        if is_wanted and fast_paths.proved(NAME, case, lambda: kernels.append(self._proved(given))):
            return self(*arguments)
        return self.plain(*arguments)

    @torch.no_grad()
    def _proved(self, arguments: list[Any]) -> torch_compiler.Kernel:
        """Compile a kernel, and raise unless it gives the plain function's results on these arguments."""
        kernel = torch_compiler.Kernel(self.plain, arguments)
        ours, plain = (
            [each for each in results if each is not None]
            for results in (kernel(len(arguments[0]), arguments), self.plain(*arguments))
        )
        tensors = [each for each in (*arguments, *plain) if isinstance(each, torch.Tensor)]
        if all(each.isfinite().all() for each in plain):  # in fp16 the loss scaler overflows on purpose
            allowed = max(fast_paths.ROUNDING[each.dtype] for each in tensors)
            fast_paths.require_same(ours, plain, allowed, "their results")
        return kernel
