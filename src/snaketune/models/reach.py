"""Finds the weights that text reaches, by running a few tokens through the model's own code.

The trial has no weights: each is one number, stretched to its shape, and products are skipped. So it takes no memory
to speak of, and gives the same answer from a config alone as on any process that holds the checkpoint.
"""

import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.utils import logging

TOKENS = 8
ROUTED = re.compile(r"(experts\.(expert_)?)\d+")
"""Of experts that are modules apart, one pass reaches a few, and other text reaches the others."""


@dataclass(frozen=True)
class Reach:
    apart: tuple[str, ...] = ()
    """The largest modules, and the single weights, that text never reaches."""
    attention: str | None = None
    """The implementation that computes the model's true maths, where the default one does not."""

    def misses(self, name: str) -> bool:
        return any(name == part or name.startswith(f"{part}.") for part in self.apart)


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
        names = [name for name, _ in model.named_parameters()]
        try:
            missed: set[str] | None = _missed(model)
        except Exception:  # fused attention may refuse what the model asks of it, such as a soft cap
            missed = None
        if missed is not None and not missed:
            return Reach()
        plain = _missed(build(attn_implementation="eager"))
    # Or it may pass over what it does not know, such as sinks, whose weights then go unused.
    return Reach(_largest(plain, names), None if plain == missed else "eager")


def _missed(model: Any) -> set[str]:
    stand_ins: dict[int, torch.Tensor] = {}
    originals = [*model.parameters(), *model.buffers()]
    for tensor in originals:
        values = torch.ones((), dtype=tensor.dtype).expand(tensor.shape)
        is_weight = isinstance(tensor, torch.nn.Parameter)
        stand_ins[id(tensor)] = torch.nn.Parameter(values, values.is_floating_point()) if is_weight else values
    for module in model.modules():
        for held in (module._parameters, module._buffers):
            held.update({name: stand_ins[id(tensor)] for name, tensor in held.items() if tensor is not None})
    ids = torch.arange(10, 10 + TOKENS)[None] % len(model.get_input_embeddings().weight)
    with _WithoutProducts():
        output = model.eval()(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
    used, seen, waiting = set(), set(), [output.logits.grad_fn]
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


class _WithoutProducts(TorchDispatchMode):
    """Autograd still records a product, but its result is made up, since computing it would expand the weight."""

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        name = operator.overloadpacket.__name__
        if name in ("mm", "bmm", "addmm", "_grouped_mm"):
            left, right = arguments[1:3] if name == "addmm" else arguments[:2]
            return left.new_ones(*left.shape[:-1], right.shape[-1])
        if name in ("_to_copy", "clone") and arguments[0].dim() > 1 and not any(arguments[0].stride()):
            dtype = (keywords or {}).get("dtype") or arguments[0].dtype
            if arguments[0].numel() > 1 << 20:
                return torch.ones((), dtype=dtype).expand(arguments[0].shape)
        return operator(*arguments, **keywords or {})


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
