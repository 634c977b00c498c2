"""Computes how far a student's distribution over the next token is from a teacher's, a vocabulary slice at a time.

Each slice is computed three times: for the normalizers, for the divergence, and for its gradient.
"""

import math
from typing import Any

import torch

from snaketune.compute import head
from snaketune.compute.head import Logits
from snaketune.models.hardware import product_dtype

SLICES_HELD = 6


def between(student: Logits, teacher: Logits, beta: float) -> torch.Tensor:
    """Return the divergence at each token, in fp32.

    `beta` 0 is KL(teacher, student), and 1 is KL(student, teacher). Between them it is the Jensen-Shannon divergence,
    from a mixture of which the teacher has that share.

    Models of one family pad their output layers to different sizes. Only the rows that both have take part.
    """
    student, teacher = (
        each if each.weight is None else each._replace(hidden=each.hidden.to(product_dtype(each.weight)))
        for each in (student, teacher)
    )
    with torch.autocast(student.hidden.device.type, enabled=False):
        return _Divergence.apply(*student, teacher, beta)


def _slices(student: Logits, teacher: Logits) -> list[slice]:
    return head.slices(student.hidden, min(student.vocabulary, teacher.vocabulary))


def _normalizer(logits: Logits, parts: list[slice]) -> torch.Tensor:
    return torch.stack([logits.at(part).logsumexp(1) for part in parts], 1).logsumexp(1, keepdim=True)


def _mixture(own: torch.Tensor, taught: torch.Tensor, beta: float) -> torch.Tensor:
    """Return what each side's KL is measured from, in log-probabilities."""
    if beta in (0, 1):
        return taught if beta else own
    return torch.logaddexp(own + math.log1p(-beta), taught + math.log(beta))


def _weights(beta: float) -> tuple[float, float]:
    """Return the weights of the student's KL and of the teacher's."""
    return (beta, 1 - beta) if beta in (0, 1) else (1 - beta, beta)


class _Divergence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: Any,
        bias: Any,
        cap: float | None,
        buffer: Any,
        teacher: Logits,
        beta: float,
    ) -> torch.Tensor:
        student = Logits(hidden, weight, bias, cap)
        parts, weights = _slices(student, teacher), _weights(beta)
        totals = [_normalizer(each, parts) for each in (student, teacher)]
        kls = [torch.zeros_like(total) for total in totals]
        for part in parts:
            sides = student.at(part).sub_(totals[0]), teacher.at(part).sub_(totals[1])
            mixture = _mixture(*sides, beta)
            for kl, side, counts in zip(kls, sides, weights, strict=True):
                if counts:
                    kl += (side - mixture).mul_(side.exp()).sum(1, keepdim=True)
        ctx.save_for_backward(hidden, weight, bias, teacher.hidden, *totals, kls[0])
        ctx.cap, ctx.beta, ctx.buffer, ctx.teachers_layer = cap, beta, buffer, teacher[1:]
        return (weights[0] * kls[0] + weights[1] * kls[1])[:, 0]

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        hidden, weight, bias, teachers_hidden, own_total, taught_total, own_kl = ctx.saved_tensors
        student, teacher = (
            Logits(hidden, weight, bias, ctx.cap, ctx.buffer),
            Logits(teachers_hidden, *ctx.teachers_layer),
        )

        def derivative(part: slice, logits: torch.Tensor) -> torch.Tensor:
            own, taught = logits.sub_(own_total), teacher.at(part).sub_(taught_total)
            if not ctx.beta:
                return own.exp_().sub_(taught.exp_())
            # What comes through the mixture is the same for every word, and so cancels in the softmax.
            return (own - _mixture(own, taught, ctx.beta)).sub_(own_kl).mul_(own.exp_()).mul_(_weights(ctx.beta)[0])

        return *head.gradients(ctx, student, _slices(student, teacher), derivative, upstream), None, None, None, None
