"""Finds what text does in a model, by running a few tokens through the model's own code, without weights."""

import inspect
import re
import traceback
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import torch

from snaketune.errors import first_line
from snaketune.models import output_layers, weightless
from snaketune.models.types import LanguageModel

SHORT, ODD, LONG = 11, 67, 264
"""Tokens in a trial. Some layers act only on a whole block of tokens, and some demand a whole number of blocks."""
LARGE = {SHORT: 1 << 20, ODD: 1 << 14, LONG: 1 << 14}
"""Values in the largest result that is really computed. The short trial's attention scores are, with their mask."""
ROUTED = re.compile(r"(experts\.(expert_)?)\d+")
"""Of experts that are modules apart, one pass reaches a few, and other text reaches the others."""


@dataclass(frozen=True)
class ProbeResult:
    """What a model's config and code say about it, whatever its weights."""

    unreached: tuple[str, ...] = ()
    """The largest modules, and the single weights, that text never reaches."""
    attention: str | None = None
    """The implementation that computes the model's true maths, where the default one does not."""
    output_head: output_layers.OutputHead | None = None
    """None where it could not be measured."""
    token_types: tuple[str, ...] = ()
    """Inputs that tell text from images, where the model does not train without them."""

    def misses(self, name: str) -> bool:
        """Return whether text never reaches the module or weight of this name."""
        return within(name, self.unreached)

    def reaching(self, model: LanguageModel, parts: Sequence[str]) -> "ProbeResult":
        """Return the same for rows that reach these modules too, as images do."""
        names = [name for name, _ in model.named_parameters()]
        missed = {name for name in names if self.misses(name) and not within(name, parts)}
        return replace(self, unreached=_largest(missed, names)) if parts else self

    def text_inputs(self, ids: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return the further inputs which tell the model that all these tokens are text."""
        return {name: torch.zeros_like(ids) for name in self.token_types}


class Unfit(Exception):
    """The model cannot learn to continue a text. The message follows the model's name."""


def find(build: Callable[..., LanguageModel]) -> ProbeResult:
    """Probe a model, or raise if it cannot run. `build` makes it on the meta device, given `attn_implementation`."""
    with weightless.unnoticed():
        model, eager = weightless.fill(build()), partial(build, attn_implementation="eager")
        names, attention = [name for name, _ in model.named_parameters()], None
        try:
            missed: set[str] | None = _missed(model, SHORT)
        except Unfit:
            raise
        except Exception:  # fused attention may refuse what the model asks of it, such as a soft cap
            missed = None
        if missed is None or missed:  # or it may pass over what it does not know, such as sinks, which then go unused
            model, by_default = weightless.fill(eager()), missed
            try:
                missed = _missed(model, SHORT)
            except Exception as error:
                if not isinstance(error, Unfit) and _fails_alike(eager(), error):
                    raise Unfit(f"does not run on text alone ({first_line(error)[:200].rstrip('.')})") from error
                raise
            attention = None if missed == by_default else "eager"
        if any(re.search(r"\.\d+(\.|$)", part) for part in _largest(missed, names)):  # among the text's own layers
            missed &= _missed(weightless.fill(eager()), LONG)
        return ProbeResult(_largest(missed, names), attention, _output_head(model), _token_types(model))


def _logits(model: LanguageModel, ids: torch.Tensor, zeros: Sequence[str] = ()) -> torch.Tensor:
    if type(model).forward is torch.nn.Module.forward:
        raise TypeError("it has no forward pass, and only generates")
    inputs = {name: torch.zeros_like(ids) for name in zeros}
    return model(input_ids=ids, attention_mask=None if ids.is_meta else ids**0, use_cache=False, **inputs).logits


def _run(
    model: LanguageModel, tokens: int = SHORT, zeros: Sequence[str] = ()
) -> tuple[torch.Tensor, weightless.DryPass]:
    text, large = model.config.get_text_config(), LARGE[tokens]
    if 0 < (context := getattr(text, "max_position_embeddings", None) or 0) < 2 * tokens:
        tokens = context // 2
    ids = (10 + torch.arange(tokens)[None] % SHORT) % (getattr(text, "vocab_size", None) or LONG)
    with weightless.DryPass(tokens, large) as trial:
        return _logits(model, ids, zeros), trial


def _fails_alike(model: LanguageModel, error: Exception) -> bool:
    """Return whether it fails so on the meta device too. Nothing is made up there, so the fault is the model's."""
    try:
        _logits(model.eval(), torch.zeros(1, SHORT, dtype=torch.int64, device="meta"))
    except Exception as other:
        here, there = (traceback.extract_tb(each.__traceback__)[-1] for each in (error, other))
        return type(other) is type(error) and (str(other) == str(error) or here == there)
    return False


def _missed(model: LanguageModel, tokens: int) -> set[str]:
    """Return the names of the weights that the logits do not depend on."""
    logits, trial = _run(model, tokens)
    if not hasattr(model, "score") and logits.shape[:-1] != (1, trial.tokens):
        raise Unfit("does not predict a next token for each token of its input")
    # A mask that is kept in a buffer is all ones here.
    keeps_mask = any(each.ndim > 1 and each.shape[-1] == each.shape[-2] >= tokens for each in model.buffers())
    if trial.sees_ahead and not keeps_mask and tokens == SHORT:
        raise Unfit("is not causal as its config sets it: a token sees the tokens after it, and would copy its target")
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
    """Return the largest modules that hold only `missed` weights."""

    def enclosing(name: str) -> list[str]:
        parts = name.split(".")
        return [".".join(parts[:length]) for length in range(1, len(parts) + 1)]

    in_use = {part for name in names if name not in missed for part in enclosing(name)}
    return tuple(sorted({next(part for part in enclosing(name) if part not in in_use) for name in missed}))


def _output_head(model: LanguageModel) -> output_layers.OutputHead | None:
    with suppress(Exception):  # it has no output layer, or does not call it
        return output_layers.measure(model, lambda: _run(model)[0])
    return None


def _token_types(model: LanguageModel) -> tuple[str, ...]:
    """Find the inputs that the model demands in training, by its `ValueError`. Other errors come of made-up values."""
    names = tuple(name for name in inspect.signature(model.forward).parameters if name.endswith("token_type_ids"))
    sources = {inspect.getfile(type(each)) for each in model.modules() if hasattr(each, "config")}
    for given in dict.fromkeys(((), names)):
        try:
            _run(model.train(), ODD, given)
        except Exception as error:
            if isinstance(error, ValueError) and traceback.extract_tb(error.__traceback__)[-1].filename in sources:
                demand = first_line(error)[:200].rstrip(".")
                continue
        return given
    raise Unfit(f"does not train on plain rows of text ({demand})")


def within(name: str, parts: Iterable[str]) -> bool:
    """Return whether the module or weight of this name is one of these, or lies in one."""
    return any(name == part or name.startswith(f"{part}.") for part in parts)
