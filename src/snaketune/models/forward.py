"""The one forward pass: sequences in, the log-probability of each trained token out.

Training, evaluation loss and label scoring all call `log_probs`. It has two paths that give the same numbers and
gradients: the prefix tree, and the model's own forward on a padded batch. A reward model gives, in place of a
token's log-probability, its score for the text before that token.
"""

import functools
import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from snaketune.models import attention, head
from snaketune.models.loading import causal_model, is_reward_model
from snaketune.tokens import tree as trees
from snaketune.tokens.store import Tokens


class Scores(NamedTuple):
    log_probs: torch.Tensor
    """Of every trained token, sequence after sequence."""
    balance_loss: torch.Tensor | None = None
    """A mixture of experts' own loss for using them unevenly."""


def enable_trees(model: Any) -> None:
    """Let the model take `tree=`. It still goes through `model(...)`, where DDP, FSDP and autocast hook in."""
    inner = causal_model(model)
    if getattr(inner, "takes_trees", False):
        return
    inner.set_attn_implementation(attention.NAME)
    own_forward = inner.forward

    @functools.wraps(own_forward)
    def forward(
        *arguments: Any, tree: trees.Tree | None = None, layout: Any = None, heat: float = 1.0, **keywords: Any
    ) -> Any:
        if tree is None:
            return own_forward(*arguments, **keywords)
        hidden = hidden_states(inner, tree, layout)[on(inner, tree.target_nodes)]
        if is_reward_model(inner):
            return inner.score(hidden)[:, 0].float()
        layer, cap = inner.get_output_embeddings(), getattr(inner.config, "final_logit_softcapping", None)
        bias = getattr(layer, "bias", None)
        if heat != 1:  # dividing these divides the logits by the temperature
            hidden, bias, cap = hidden / heat, None if bias is None else bias / heat, cap and cap / heat
        return head.log_probs(hidden, layer.weight, bias, on(inner, tree.target_ids), cap)

    inner.forward, inner.takes_trees = forward, True


def on(model: Any, values: np.ndarray) -> torch.Tensor:
    """The array on the model's device, without waiting for work that is queued there."""
    tensor, device = torch.from_numpy(values), next(model.parameters()).device
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def tree_layout(model: Any, tree: trees.Tree) -> attention.TreeLayout:
    return attention.TreeLayout(tree.segments, on(model, tree.paths))


def hidden_states(inner: Any, tree: trees.Tree, layout: attention.Layout) -> torch.Tensor:
    ids, positions = on(inner, tree.ids)[None], on(inner, tree.positions)[None]
    return inner.base_model(ids, position_ids=positions, **attention.inputs(layout, ids.device)).last_hidden_state[0]


def log_probs(
    model: Any, sequences: Sequence[Tokens], share: bool, balance: bool = False, temperature: float = 1.0
) -> Scores:
    """With `share`, the model must have passed `suitability.shares_prefixes`."""
    if share:
        tree = trees.build(sequences)
        return Scores(model(input_ids=None, tree=tree, layout=tree_layout(model, tree), heat=temperature))
    width = max(len(sequence.ids) for sequence in sequences)
    ids, real, trained = (np.zeros((len(sequences), width), np.int64) for _ in range(3))
    for row, sequence in enumerate(sequences):
        length = len(sequence.ids)
        ids[row, :length], real[row, :length], trained[row, :length] = sequence.ids, 1, sequence.trained
    rows, columns = np.nonzero(trained)
    targets, predicting = ids[rows, columns], columns - 1
    options: dict[str, Any] = {"output_router_logits": True} if balance else {}
    inner = causal_model(getattr(model, "module", model))
    inputs = {"input_ids": on(model, ids), "attention_mask": on(model, real), "use_cache": False}
    if is_reward_model(inner):
        everywhere: list[torch.Tensor] = []  # the model scores every token, and then returns the last one's only
        with inner.score.register_forward_hook(lambda *call: everywhere.append(call[-1])):
            pooled = model(**inputs).logits
        # DDP and FSDP hook into the backward pass through what the model returns.
        return Scores(everywhere[0][on(model, rows), on(model, predicting), 0].float() + 0 * pooled.sum())
    if "logits_to_keep" in inspect.signature(type(inner).forward).parameters:
        kept, predicting = np.unique(predicting, return_inverse=True)
        options["logits_to_keep"] = on(model, kept)
    output = model(**inputs, **options)
    logits = output.logits[on(model, rows), on(model, predicting)].float()
    logits = logits if temperature == 1 else logits / temperature
    scores = -torch.nn.functional.cross_entropy(logits, on(model, targets), reduction="none")
    return Scores(scores, output.aux_loss if balance else None)


def passes(sequences: Sequence[Tokens], share: bool, size: int) -> list[tuple[list[int], int]]:
    """The sequences of each forward pass, and the tokens that it computes.

    `size` is in tokens for trees, and in sequences for padded batches.
    """
    if share:
        return trees.cut(sequences, size)
    batches = [list(range(start, min(start + size, len(sequences)))) for start in range(0, len(sequences), size)]
    return [(batch, len(batch) * max(len(sequences[index].ids) for index in batch)) for batch in batches]


def passes_of_units(units: Sequence[Sequence[Tokens]], share: bool, size: int) -> list[tuple[list[int], int]]:
    """As `passes`, where the sequences of a unit, such as a pair, must meet in one pass."""
    if all(len(unit) == 1 for unit in units):
        return passes([unit[0] for unit in units], share, size)
    # A unit's own tree, laid end to end, is as long as the unit and starts with what it may share with others.
    laid = [np.append(trees.build(unit).ids, 0) for unit in units]
    found = []
    for members, _ in passes([Tokens(ids, np.arange(len(ids)) == len(ids) - 1) for ids in laid], share, size):
        together = [sequence for index in members for sequence in units[index]]
        padded = len(together) * max(len(sequence.ids) for sequence in together)
        found.append((members, len(trees.build(together).ids) if share else padded))
    return found
