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
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers.utils import logging

MASKED = 1e3
"""How far below the others a mask puts a score, at the least."""


def fill(model: Any) -> Any:
    """A model on the meta device gets its stretched numbers."""
    stand_ins: dict[int, torch.Tensor] = {}
    originals = [*model.parameters(), *model.buffers()]
    for tensor in originals:
        values = torch.ones((), dtype=tensor.dtype).expand(tensor.shape)
        is_weight = isinstance(tensor, torch.nn.Parameter)
        stand_ins[id(tensor)] = torch.nn.Parameter(values, values.is_floating_point()) if is_weight else values
    for module in model.modules():
        for held in (module._parameters, module._buffers):
            held.update({name: stand_ins[id(tensor)] for name, tensor in held.items() if tensor is not None})
    return model.eval()


class DryPass(TorchDispatchMode):
    """Autograd records every operator, but results of more than `large` values are made up. Ids and masks stay real."""

    def __init__(self, tokens: int, large: int) -> None:
        super().__init__()
        self.tokens, self.large = tokens, large
        self.sees_ahead = False
        """Some attention hid no token from any other."""
        self._products: set[tuple[int, ...]] = set()

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        given = (arguments, keywords or {})
        tensors = [each for each in tree_leaves(given) if isinstance(each, torch.Tensor)]
        name = operator.overloadpacket.__name__
        self.sees_ahead |= self._hides_nothing(name, *given)
        if name in ("mm", "bmm", "addmm", "_grouped_mm"):
            left, right = arguments[1:3] if name == "addmm" else arguments[:2]
            self._products |= {(left.shape[-2], right.shape[-1])} if name == "bmm" else set()
            return self._made_up((*left.shape[:-1], right.shape[-1]), left.dtype)
        if name == "view_as_complex":  # the one view that a stretched number cannot give
            return operator(arguments[0].contiguous())
        if operator._schema.is_mutable:
            target = arguments[0]
            if isinstance(target, torch.Tensor) and (target.numel() > self.large or 0 in target.stride()):
                return target
        elif torch.Tag.pointwise in operator.tags and tensors:
            shape = np.broadcast_shapes(*(each.shape for each in tensors))
            if math.prod(shape) > self.large:
                few, options = tree_map_only(torch.Tensor, lambda t: torch.ones([1] * t.dim(), dtype=t.dtype), given)
                return tree_map_only(torch.Tensor, lambda t: self._made_up(shape, t.dtype), operator(*few, **options))
        elif not operator.is_view and any(each.numel() > self.large and each.is_floating_point() for each in tensors):
            empty, options = tree_map_only(torch.Tensor, lambda t: t.to("meta"), given)
            result = operator(*empty, **options | ({"device": "meta"} if "device" in options else {}))
            return tree_map_only(torch.Tensor, lambda t: self._made_up(t.shape, t.dtype), result)
        return operator(*given[0], **given[1])

    def _made_up(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Whole numbers may be used as indices, and 0 always is one."""
        values = torch.full((), dtype.is_floating_point, dtype=dtype).expand(tuple(shape))
        return values if values.numel() > self.large else values.contiguous()

    def _hides_nothing(self, name: str, arguments: Any, keywords: Any) -> bool:
        """Whether this is attention of the tokens to themselves, with no score masked."""
        if name == "_scaled_dot_product_flash_attention_for_cpu":
            scores, shape = keywords.get("attn_mask"), (arguments[0].shape[-2], arguments[1].shape[-2])
            attends = not any(arguments[4:5])  # `is_causal`
        elif name in ("_softmax", "_safe_softmax"):
            scores, shape = arguments[0], tuple(arguments[0].shape[-2:])
            attends = scores.ndim == 4 and arguments[1] in (-1, 3) and shape in self._products
        else:
            return False
        if not attends or not shape[0] == shape[1] >= self.tokens:
            return False
        return scores is None or (scores.numel() <= self.large and bool(scores.max() - scores.min() < MASKED))


@contextmanager
def unnoticed() -> Iterator[None]:
    """The trial draws none of the run's random numbers, says nothing, and ignores the caller's modes."""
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
