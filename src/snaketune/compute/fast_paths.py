"""Records which fast paths this process has taken and dropped, and runs the trial that each must pass first.

A path is compared with the plain one on the device that will run it, in the run's precision. One that raises or
differs is dropped with a message. Running out of memory is no verdict on a path.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from snaketune.errors import first_line
from snaketune.models.hardware import is_out_of_memory
from snaketune.terminal import say

ROUNDING = {torch.float32: 2e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
"""The share of one operator's result that rounding may explain: about four of bf16's or fp16's last places."""

taken: Counter[str] = Counter()
dropped: dict[str, str] = {}
_verdicts: dict[tuple[str, Hashable], bool] = {}


class Unsuited(Exception):
    """A fast path is not right for this model or device. The text completes "since ..."."""


def forget() -> None:
    """Clear the record and the verdicts, before another run in this process."""
    for record in (taken, dropped, _verdicts):
        record.clear()


def report() -> dict[str, Any]:
    """Return `fast_paths` of training.json."""
    return {"ran": sorted(taken), "dropped": dict(dropped)}


def drop(name: str, reason: str) -> None:
    """Record that a path is not used, and say so once."""
    if name not in dropped:
        say(f"not using {name}, since {reason}")
    dropped[name] = reason


def failure(trial: Callable[[], Any]) -> str | None:
    """Run the trial, and return why it fails, if it does."""
    try:
        with _ieee_fp32():
            trial()
    except Exception as error:
        return reason_for(error)
    return None


@contextmanager
def _ieee_fp32() -> Iterator[None]:
    """Turn `tf32` off for a while. It rounds a product's fp32 inputs as fp16 does, which would look like a fault."""
    backends: Any = torch.backends
    rounding = [each for each in (backends.cuda.matmul, backends.cudnn.conv) if each.fp32_precision == "tf32"]
    for each in rounding:
        each.fp32_precision = "ieee"
    try:
        yield
    finally:
        for each in rounding:
            each.fp32_precision = "tf32"


def reason_for(error: Exception) -> str:
    """Word a trial's error as the reason to drop its path. Running out of memory is raised again."""
    if is_out_of_memory(error):
        raise error
    if isinstance(error, Unsuited):
        return str(error)
    return f"it fails here ({type(error).__name__}: {first_line(error)[:200]})"


def proved(name: str, case: Hashable, trial: Callable[[], Any]) -> bool:
    """Return whether a kernel passes its trial, which runs once for each case, such as a shape and a precision.

    It may be called from inside a forward pass.
    """
    if (name, case) not in _verdicts:
        with _apart():
            reason = failure(trial)
        _verdicts[name, case] = reason is None
        if reason:
            drop(name, reason)
    return _verdicts[name, case]


@contextmanager
def _apart() -> Iterator[None]:
    """Undo the caller's modes. The hooks hide the trial's tensors from checkpointing, which counts them."""
    own_tensors = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda tensor: tensor)
    on_cpu, on_gpu = (torch.autocast(kind, enabled=False) for kind in ("cpu", "cuda"))
    with torch.inference_mode(False), torch.enable_grad(), own_tensors, on_cpu, on_gpu:
        yield


def difference(ours: Sequence[torch.Tensor], plain: Sequence[torch.Tensor]) -> float:
    """Return the largest relative distance between two lists of results. NaN if either holds one."""
    pairs = [(a.detach().float(), b.detach().float()) for a, b in zip(ours, plain, strict=True)]
    return torch.stack([(a - b).norm() / b.norm().clamp(min=1e-30) for a, b in pairs]).max().item()


def require_within(distance: float, allowed: float, what: str) -> None:
    """Raise `Unsuited` if results lie further from the plain path's than is allowed."""
    if not distance <= allowed:  # so written that NaN fails
        raise Unsuited(f"{what} differ from the plain path's by {distance:.2g}, where rounding explains {allowed:.2g}")


def require_same(
    ours: Sequence[torch.Tensor], plain: Sequence[torch.Tensor], allowed: float, what: str = "its results or gradients"
) -> float:
    """Return the `difference` of two lists of results, or raise `Unsuited` if rounding does not explain it."""
    require_within(distance := difference(ours, plain), allowed, what)
    return distance


def noise(*shape: int, like: torch.Tensor, seed: int = 0) -> torch.Tensor:
    """Draw normal values, without touching the run's own random state."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(like.device, like.dtype)


def with_gradients(function: Callable[..., torch.Tensor], inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Return the function's result, and each input's gradient under a fixed upstream one."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    result = function(*leaves)
    upstream = torch.arange(result.numel(), device=result.device).float().sin_().view(result.shape)
    return [result, *torch.autograd.grad(result, leaves, upstream.to(result.dtype))]
