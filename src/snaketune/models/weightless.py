"""Runs a model's own code without its weights: each is one number, stretched to its shape.

Large results are made up. So a pass takes little memory, and goes the same way from a config alone as on any process
that holds the checkpoint.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from transformers.utils import logging

from snaketune.models.types import LanguageModel
from snaketune.upstream import torch_dispatch
from snaketune.upstream.torch_dispatch import map_tensors

MASKED = 1e3
"""How far below the others a mask puts a score, at the least."""


def fill(model: LanguageModel) -> LanguageModel:
    """Give a model on the meta device its stretched numbers. Tied weights stay tied."""
    stand_ins: dict[int, torch.Tensor] = {}
    originals = [*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)]
    for name, tensor in originals:
        values = torch.ones((), dtype=tensor.dtype).expand(tensor.shape)
        if isinstance(tensor, torch.nn.Parameter):
            values = torch.nn.Parameter(values, values.is_floating_point())
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, stand_ins.setdefault(id(tensor), values))
    return model.eval()


class DryPass(torch_dispatch.OperatorMode):
    """A pass whose results of more than `large` values are made up. Autograd records it, and ids and masks are real."""

    def __init__(self, tokens: int, large: int) -> None:
        super().__init__()
        self.tokens, self.large = tokens, large
        self.sees_ahead = False
        """Some attention hid no token from any other."""
        self._products: set[tuple[int, ...]] = set()

    def run(self, name: str, operator: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        given = (arguments, keywords)
        tensors = torch_dispatch.tensors_in(given)
        self.sees_ahead |= self._hides_nothing(name, *given)
        if name in torch_dispatch.MATMULS:
            left, right = arguments[1:3] if name == "addmm" else arguments[:2]
            self._products |= {(left.shape[-2], right.shape[-1])} if name == "bmm" else set()
            return self._made_up((*left.shape[:-1], right.shape[-1]), left.dtype)
        if name == "view_as_complex":  # the one view that a stretched number cannot give
            return operator(arguments[0].contiguous())
        if torch_dispatch.works_in_place(operator):
            target = arguments[0]
            if isinstance(target, torch.Tensor) and (target.numel() > self.large or 0 in target.stride()):
                return target
        elif torch.Tag.pointwise in operator.tags and tensors:
            shape = np.broadcast_shapes(*(each.shape for each in tensors))
            if math.prod(shape) > self.large:
                few, options = map_tensors(lambda t: torch.ones([1] * t.dim(), dtype=t.dtype), given)
                return map_tensors(lambda t: self._made_up(shape, t.dtype), operator(*few, **options))
        elif not operator.is_view and any(each.numel() > self.large and each.is_floating_point() for each in tensors):
            empty, options = map_tensors(lambda t: t.to("meta"), given)
            result = operator(*empty, **options | ({"device": "meta"} if "device" in options else {}))
            return map_tensors(lambda t: self._made_up(t.shape, t.dtype), result)
        return operator(*arguments, **keywords)

    def _made_up(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Return ones, or zeros for whole numbers: those may be used as indices, and 0 always is one."""
        values = torch.full((), dtype.is_floating_point, dtype=dtype).expand(tuple(shape))
        return values if values.numel() > self.large else values.contiguous()

    def _hides_nothing(self, name: str, arguments: Any, keywords: Any) -> bool:
        """Return whether this is attention of the tokens to themselves, with no score masked."""
        if name == torch_dispatch.CPU_ATTENTION:
            scores, shape = keywords.get("attn_mask"), (arguments[0].shape[-2], arguments[1].shape[-2])
            attends = not any(arguments[4:5])  # `is_causal`
        elif name in torch_dispatch.SOFTMAXES:
            scores, shape = arguments[0], tuple(arguments[0].shape[-2:])
            attends = scores.ndim == 4 and arguments[1] in (-1, 3) and shape in self._products
        else:
            return False
        if not attends or not shape[0] == shape[1] >= self.tokens:
            return False
        return scores is None or (scores.numel() <= self.large and bool(scores.max() - scores.min() < MASKED))


@contextmanager
def unnoticed() -> Iterator[None]:
    """Isolate the probe: it draws none of the run's random numbers, says nothing, and ignores the caller's modes."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        with (
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            torch.device("cpu"),
            torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)),  # no backward follows
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    finally:
        logging.set_verbosity(verbosity)
