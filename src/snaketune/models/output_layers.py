"""Finds which module gives a model's last hidden states, and what turns those into logits.

A tree runs that module and then an output layer of its own, so it must know all that the model does in between and
after. Configs name such things in many ways, and some wrappers ignore them, so they are measured.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from snaketune.models.types import LanguageModel

FAINT, LOUD = 2.0**-12, 2.0**40
"""Logits that no soft cap changes, and that any soft cap stops."""


class OutputHead(NamedTuple):
    """What a model does between its last hidden states and its logits, beside the output layer."""

    factor: float = 1.0
    """By which the output layer's result is multiplied."""
    cap: float | None = None
    obstacle: str | None = None
    """Why these two do not describe it."""


def holder(model: LanguageModel, layer: torch.nn.Module) -> LanguageModel:
    """Return the innermost transformers model that holds this layer."""
    models = [each for each in model.modules() if isinstance(each, PreTrainedModel)]
    return next((each for each in reversed(models) if any(part is layer for part in each.modules())), model)


def decoder(model: LanguageModel) -> LanguageModel:
    """Return the module that gives the last hidden states. A multimodal model may hold a whole language model."""
    owner = holder(model, model.get_output_embeddings())
    return holder(model, model.get_input_embeddings()) if owner.base_model is owner else owner.base_model


def expose_output_layer(model: LanguageModel) -> LanguageModel:
    """Make `get_output_embeddings` reach the language model inside a multimodal one, as not all of them do."""
    models = [each for each in model.modules() if isinstance(each, PreTrainedModel) and each.can_generate()]
    owners = [each for each in models if each.get_output_embeddings() is not None]
    if model in models and owners and owners[0] is not model:
        model.get_output_embeddings = owners[0].get_output_embeddings
        model.set_output_embeddings = owners[0].set_output_embeddings
    return model


def stated(config: PreTrainedConfig) -> OutputHead:
    """Read the head from the config, where it could not be measured. The self-check shows whether it is right."""
    return OutputHead(cap=getattr(config.get_text_config(), "final_logit_softcapping", None))


@torch.no_grad()
def measure(model: LanguageModel, logits: Callable[[], torch.Tensor]) -> OutputHead:
    """Measure the head, by putting known values in place of the hidden states and logits. `logits` runs the model."""
    head = model.get_output_embeddings()
    seen: dict[str, torch.Tensor] = {}

    def known_states(_: Any, __: Any, output: Any) -> None:
        seen["given"] = torch.linspace(1, 2, output.last_hidden_state.shape[-1])
        output.last_hidden_state = seen["given"].expand_as(output.last_hidden_state).clone()

    def known_logits(_: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        seen["taken"] = inputs[0].flatten(0, -2)[0]
        return torch.tensor([[[FAINT], [LOUD]]]).repeat(1, 1, output.shape[-1])

    with ExitStack() as hooks:
        hooks.enter_context(decoder(model).register_forward_hook(known_states))
        hooks.enter_context(head.register_forward_hook(known_logits))
        faint, loud = logits()[0, :, : len(head.weight)]
    given, taken = seen["given"], seen["taken"]
    if taken.shape != given.shape or not taken.any() or not torch.allclose(taken, given * taken[0]):
        return OutputHead(obstacle="it has further layers before its output layer")
    if len(faint) < len(head.weight) or (faint != faint[0]).any():
        return OutputHead(obstacle="it leaves out some of its output layer's logits")
    after = faint[0].item() / FAINT
    cap = loud[0].item() if loud[0] < after * LOUD / 2 else None
    return OutputHead(float(f"{taken[0].item() * after:.7g}"), cap)
