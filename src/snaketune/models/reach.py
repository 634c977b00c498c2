"""Finds the weights that text reaches, by running a few tokens through the model's own code.

The trial has no weights: each is one number, stretched to its shape, and large results are made up. So it takes little
memory, and gives the same answer from a config alone as on any process that holds the checkpoint.
"""

import math
import re
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers.utils import logging

from snaketune.errors import first_line

SHORT, LONG = 11, 264
"""Tokens in a trial. Some layers act only on a whole block of tokens, which the long one has."""
LARGE = {SHORT: 1 << 20, LONG: 1 << 14}
"""Values in the largest result that is really computed. The short trial's attention scores are, with their mask."""
MASKED = 1e3
"""How far below the others a mask puts a score, at the least."""
ROUTED = re.compile(r"(experts\.(expert_)?)\d+")
"""Of experts that are modules apart, one pass reaches a few, and other text reaches the others."""


@dataclass(frozen=True)
class Reach:
    apart: tuple[str, ...] = ()
    """The largest modules, and the single weights, that text never reaches."""
    attention: str | None = None
    """The implementation that computes the model's true maths, where the default one does not."""
    sees_ahead: bool = False
    """Some attention hides no token from any other."""

    def misses(self, name: str) -> bool:
        return any(name == part or name.startswith(f"{part}.") for part in self.apart)


class NeedsMore(Exception):
    """The model's own code refuses text alone."""


def of(model: Any) -> Reach:
    """What loading found. A model that came from elsewhere is taken to be all text."""
    return getattr(model, "text_reach", Reach())


def freeze(model: Any) -> None:
    """Adapters' weights too, in a model that has them."""
    reach = of(model)
    for name, parameter in model.named_parameters():
        if reach.misses(name):
            parameter.requires_grad_(False)


def find(build: Callable[..., Any]) -> Reach:
    """`build` makes the model on the meta device, and takes `attn_implementation`. Raises if text alone cannot run."""
    with _unnoticed():
        model = build()
        names, usual = [name for name, _ in model.named_parameters()], _WithoutWork(SHORT)
        try:
            missed: set[str] | None = _missed(model, usual)
        except Exception:  # fused attention may refuse what the model asks of it, such as a soft cap
            missed = None
        if missed is not None and not missed:
            return Reach(sees_ahead=usual.sees_ahead)
        # Or it may pass over what it does not know, such as sinks, whose weights then go unused.
        eager = partial(build, attn_implementation="eager")
        try:
            plain = _missed(eager(), usual)
        except Exception as error:
            if _fails_alike(eager(), error):
                raise NeedsMore(first_line(error)) from error
            raise
        attention = None if plain == missed else "eager"
        if any(re.search(r"\.\d+(\.|$)", part) for part in _largest(plain, names)):  # among the text's own layers
            plain &= _missed(eager(), _WithoutWork(LONG))
    return Reach(_largest(plain, names), attention, usual.sees_ahead)


def _fails_alike(model: Any, error: Exception) -> bool:
    """On the meta device, where nothing is made up: then the fault is not the trial's."""
    try:
        _logits(model, torch.zeros(1, SHORT, dtype=torch.int64, device="meta"), mask=False)
    except Exception as other:
        places = (traceback.extract_tb(each.__traceback__)[-1] for each in (error, other))
        return type(other) is type(error) and (str(other) == str(error) or next(places) == next(places))
    return False


def _logits(model: Any, ids: torch.Tensor, mask: bool = True) -> torch.Tensor:
    if type(model).forward is torch.nn.Module.forward:
        raise TypeError("it has no forward pass")
    return model.eval()(input_ids=ids, attention_mask=torch.ones_like(ids) if mask else None, use_cache=False).logits


def _missed(model: Any, trial: "_WithoutWork") -> set[str]:
    tokens = trial.tokens
    stand_ins: dict[int, torch.Tensor] = {}
    originals = [*model.parameters(), *model.buffers()]
    for tensor in originals:
        values = torch.ones((), dtype=tensor.dtype).expand(tensor.shape)
        is_weight = isinstance(tensor, torch.nn.Parameter)
        stand_ins[id(tensor)] = torch.nn.Parameter(values, values.is_floating_point()) if is_weight else values
    for module in model.modules():
        for held in (module._parameters, module._buffers):
            held.update({name: stand_ins[id(tensor)] for name, tensor in held.items() if tensor is not None})
    text = model.config.get_text_config()
    if 0 < (context := getattr(text, "max_position_embeddings", None) or 0) < 2 * tokens:
        tokens = context // 2
    ids = (10 + torch.arange(tokens)[None] % SHORT) % (getattr(text, "vocab_size", None) or LONG)
    with trial:
        logits = _logits(model, ids)
    used, seen, waiting = set(), set(), [logits.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            used.add(id(getattr(node, "variable", None)))
            waiting += [earlier for earlier, _ in node.next_functions]
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    reached = {ROUTED.sub(r"\1", name) for name, weight in weights.items() if id(weight) in used}
    return {name for name in weights if ROUTED.sub(r"\1", name) not in reached}


def _largest(missed: set[str], names: Iterable[str]) -> tuple[str, ...]:
    def enclosing(name: str) -> list[str]:
        parts = name.split(".")
        return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]

    in_use = {part for name in names if name not in missed for part in enclosing(name)}
    return tuple(sorted({next(part for part in enclosing(name) if part not in in_use) for name in missed}))


class _WithoutWork(TorchDispatchMode):
    """Autograd records every operator, but the large results are made up. Ids, masks and routes stay real."""

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self.tokens, self.large, self.sees_ahead = tokens, LARGE[tokens], False

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        given = (arguments, keywords or {})
        tensors = [each for each in tree_leaves(given) if isinstance(each, torch.Tensor)]
        name = operator.overloadpacket.__name__
        self.sees_ahead |= self._hides_nothing(name, *given)
        if name in ("mm", "bmm", "addmm", "_grouped_mm"):
            left, right = arguments[1:3] if name == "addmm" else arguments[:2]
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
            hollow, options = tree_map_only(torch.Tensor, lambda t: t.to("meta"), given)
            result = operator(*hollow, **options | ({"device": "meta"} if "device" in options else {}))
            return tree_map_only(torch.Tensor, lambda t: self._made_up(t.shape, t.dtype), result)
        return operator(*given[0], **given[1])

    def _made_up(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        """Whole numbers may be used as indices, and 0 always is one."""
        values = torch.full((), dtype.is_floating_point, dtype=dtype).expand(tuple(shape))
        return values if values.numel() > self.large else values.contiguous()

    def _hides_nothing(self, name: str, arguments: Any, keywords: Any) -> bool:
        """Whether this is attention of the tokens to themselves, with no score masked."""
        if name == "_scaled_dot_product_flash_attention_for_cpu":
            causal, scores = any(arguments[4:5]), keywords.get("attn_mask")
            among_tokens = not causal and arguments[0].shape[-2] == arguments[1].shape[-2] >= self.tokens
        elif name in ("_softmax", "_safe_softmax"):
            scores = arguments[0]
            square = scores.ndim == 4 and scores.shape[-2] == scores.shape[-1] >= self.tokens
            among_tokens = square and scores.numel() <= self.large
        else:
            return False
        return among_tokens and (scores is None or bool(scores.max() - scores.min() < MASKED))


@contextmanager
def _unnoticed() -> Iterator[None]:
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
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    finally:
        logging.set_verbosity(verbosity)
