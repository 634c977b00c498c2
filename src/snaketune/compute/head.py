"""Computes the output layer at the targets only, a slice of the vocabulary at a time.

No more than one slice of logits exists in fp32, forward or backward: the backward pass computes each again. On a GPU
the work is done by TRL's Triton kernels, once they have given the numbers of the plain operators here.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from snaketune.compute import fast_paths
from snaketune.models.hardware import product_dtype

NAME = "fused loss head"
FUSED_SLICE = 8192
"""Of the vocabulary. TRL's kernels take 4,096 tokens at a time."""
LOGITS_AT_ONCE = 1 << 24
"""67 MB in fp32."""
JOINED_SLICES = 3
"""Up to so many, a CPU keeps the slices' derivatives in bf16 for one product, which is quicker than theirs in fp32."""


class Logits(NamedTuple):
    """Some tokens' logits, not yet computed. Without a `weight`, `hidden` holds them already."""

    hidden: torch.Tensor
    weight: Any = None
    bias: Any = None
    cap: float | None = None
    """The model's soft cap on logits."""
    buffer: torch.Tensor | None = None
    """If given, the weight's gradient is added to it, and not handed to autograd."""

    @property
    def vocabulary(self) -> int:
        return self.hidden.shape[1] if self.weight is None else len(self.weight)

    def at(self, part: slice) -> torch.Tensor:
        """Compute a slice of the vocabulary, as a new tensor in fp32."""
        if self.weight is None:
            return self.hidden[:, part].to(torch.float32, copy=True)
        bias = None if self.bias is None else self.bias[part].to(self.hidden.dtype)
        logits = torch.nn.functional.linear(self.hidden, self.weight[part].to(self.hidden.dtype), bias).float()
        return logits.div_(self.cap).tanh_().mul_(self.cap) if self.cap else logits


def log_probs(logits: Logits, targets: torch.Tensor) -> torch.Tensor:
    """Return the log-probability of each target, in fp32."""
    hidden, weight, bias, cap, buffer = logits
    if weight is None:
        return -torch.nn.functional.cross_entropy(hidden, targets, reduction="none")
    dtype = product_dtype(weight)
    hidden, case = hidden.to(dtype), (dtype, weight.dtype, bias is None, cap is None)
    with torch.autocast(hidden.device.type, enabled=False):
        if hidden.is_cuda and fast_paths.proved(NAME, case, partial(prove, hidden, weight, bias, cap)):
            fast_paths.taken[NAME] += 1
            return fused(targets, cap, hidden, weight, bias)
        return plain(targets, cap, hidden, weight, bias, buffer)


@torch.no_grad()
def highest(logits: Logits, count: int) -> torch.Tensor:
    """Return each token's `count` highest logits, in fp32."""
    found = logits.hidden.new_empty(len(logits.hidden), 0, dtype=torch.float32)
    for part in slices(logits.hidden, logits.vocabulary):
        found = torch.cat((found, logits.at(part)), 1).topk(min(count, part.stop)).values
    return found


def plain(
    targets: torch.Tensor, cap: float | None, hidden: torch.Tensor, weight: Any, bias: Any = None, buffer: Any = None
) -> torch.Tensor:
    """Compute `log_probs` with PyTorch's own operators."""
    return _LogProbs.apply(hidden, weight, bias, cap, buffer, targets)


def fused(
    targets: torch.Tensor, cap: float | None, hidden: torch.Tensor, weight: Any, bias: Any = None
) -> torch.Tensor:
    """Compute `log_probs` with TRL's Triton kernels."""
    from trl.kernels import ChunkedLogProbFunction

    return ChunkedLogProbFunction.apply(hidden, weight, bias, targets, 1.0, FUSED_SLICE, cap, 1.0, ())[0]


def prove(hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, cap: float | None) -> None:
    """Compare the two on made-up values of the same precisions, over several slices, under a cap that they reach."""
    tokens, vocabulary, width = 40, FUSED_SLICE + 200, 16
    inputs = [
        fast_paths.noise(tokens, width, like=hidden),
        fast_paths.noise(vocabulary, width, like=weight, seed=1) / 2,
    ]
    inputs += [] if bias is None else [fast_paths.noise(vocabulary, like=bias, seed=2)]
    targets = torch.linspace(0, vocabulary - 1, tokens, device=hidden.device).long()
    ours, exact = (fast_paths.with_gradients(partial(way, targets, cap and 2.0), inputs) for way in (fused, plain))
    fast_paths.require_same(ours, exact, fast_paths.ROUNDING[hidden.dtype])


def slices(hidden: torch.Tensor, vocabulary: int) -> list[slice]:
    """Cut the vocabulary into slices of about `LOGITS_AT_ONCE` logits for these tokens."""
    width = max(256, LOGITS_AT_ONCE // len(hidden) // 256 * 256)
    return [slice(start, min(start + width, vocabulary)) for start in range(0, vocabulary, width)]


def _locate(targets: torch.Tensor, part: slice) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each target's column in this slice, and whether it lies there. Nothing here waits for the device."""
    column = (targets - part.start).clamp(0, part.stop - part.start - 1)
    return column[:, None], column == targets - part.start


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        cap: float | None,
        buffer: torch.Tensor | None,
        targets: torch.Tensor,
    ) -> torch.Tensor:
        chosen = hidden.new_zeros(len(hidden), dtype=torch.float32)
        total = torch.full_like(chosen, -torch.inf)
        for part in slices(hidden, len(weight)):
            logits = Logits(hidden, weight, bias, cap).at(part)
            column, inside = _locate(targets, part)
            chosen += logits.gather(1, column)[:, 0] * inside
            peak = logits.amax(1)
            total = torch.logaddexp(total, logits.sub_(peak[:, None]).exp_().sum(1).log_() + peak)
        ctx.save_for_backward(hidden, weight, bias, targets, total)
        ctx.cap, ctx.buffer = cap, buffer
        return chosen - total

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden, weight, bias, targets, total = ctx.saved_tensors

        def derivative(part: slice, logits: torch.Tensor) -> torch.Tensor:
            """Of -log p(target): p - [is the target]."""
            column, inside = _locate(targets, part)
            return logits.sub_(total[:, None]).exp_().scatter_add_(1, column, -inside[:, None].float())

        logits = Logits(hidden, weight, bias, ctx.cap, ctx.buffer)
        return *gradients(ctx, logits, slices(hidden, len(weight)), derivative, -upstream), None, None, None


def gradients(
    ctx: Any,
    source: Logits,
    parts: list[slice],
    derivative: Callable[[slice, torch.Tensor], torch.Tensor],
    upstream: torch.Tensor,
) -> tuple[torch.Tensor | None, ...]:
    """Return the gradients of the hidden states, the weight and the bias: the first inputs of `ctx`'s function.

    `derivative` turns a slice of logits into each token's derivative by them.
    """
    hidden, weight, bias, cap, buffer = source
    to_hidden = torch.zeros_like(hidden, dtype=torch.float32)
    to_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] and buffer is None else None
    to_bias = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
    if to_weight is not None:
        to_weight[parts[-1].stop :] = 0
    is_small = hidden.is_cpu and hidden.dtype != torch.float32 and weight is not None and len(parts) <= JOINED_SLICES
    whole = hidden.new_empty(len(hidden), parts[-1].stop) if is_small else None
    for part in parts:
        logits = source.at(part)
        slope = 1 - (logits / cap).square_() if cap else None
        to_logits = derivative(part, logits).mul_(upstream[:, None] if slope is None else upstream[:, None] * slope)
        if weight is None:
            to_hidden[:, part] = to_logits
            continue
        if to_bias is not None:
            to_bias[part] = to_logits.sum(0)
        exact, to_logits = to_logits, to_logits.to(hidden.dtype)
        # The sum is in fp32: the slices' products cancel, so rounding each of them would swamp it.
        if hidden.is_cuda and hidden.dtype != torch.float32:  # only a GPU has such a product, on its tensor cores
            torch.addmm(to_hidden, to_logits, weight[part].to(hidden.dtype), out_dtype=torch.float32, out=to_hidden)
        elif whole is not None:
            whole[:, part] = to_logits
        else:
            to_hidden.addmm_(exact, weight[part].float())
        if to_weight is not None:
            to_weight[part] = to_logits.T @ hidden
        elif buffer is not None:
            buffer[part] += to_logits.T @ hidden
    if whole is not None:
        to_hidden = whole @ weight[: parts[-1].stop].to(hidden.dtype)
    return to_hidden.to(hidden.dtype), to_weight, to_bias
