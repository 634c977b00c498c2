"""The one forward pass: sequences in, the log-probability of each trained token out.

Training, evaluation loss and label scoring all call `log_probs`. It has two paths that give the same numbers and
gradients: the prefix tree, and the model's own forward on a padded batch. A reward model gives, in place of a
token's log-probability, its score for the text before that token.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from snaketune.compute import batching, experts, head, mixers
from snaketune.compute.attention import layouts
from snaketune.compute.runner import ModelRunner, PassInputs
from snaketune.models.types import is_reward_model
from snaketune.tokens import image_ids
from snaketune.tokens import tree as trees
from snaketune.tokens.store import Tokens

Measure = Callable[[head.Logits, torch.Tensor], torch.Tensor]
"""From the trained tokens' logits and ids, a number for each, to be given in place of its log-probability."""
REPEATED = 0.125
"""Where rows share more of a tree's targets than this, as when prompts are trained, each is scored once."""


class ForwardOutput(NamedTuple):
    """The result of a pass."""

    log_probs: torch.Tensor
    """Of every trained token, sequence after sequence."""
    routing: experts.Routing | None = None
    """How a mixture of experts used them, if that was asked for."""


class _Scored(NamedTuple):
    scores: torch.Tensor
    router_logits: Sequence[torch.Tensor]
    rows_through: np.ndarray
    """For each token that was computed, how many rows hold it."""


def log_probs(
    runner: ModelRunner,
    sequences: Sequence[Tokens],
    balance: bool = False,
    temperature: float = 1.0,
    tree: trees.Tree | None = None,
    measure: Measure | None = None,
    wrapped: torch.nn.Module | None = None,
) -> ForwardOutput:
    """Compute the trained tokens' log-probabilities in one pass, on a tree if the runner shares prefixes.

    `tree` is the sequences' own, if it is built already. `wrapped` is the model in DDP's wrapper, which must see the
    passes whose gradients it is to average.
    """
    model, config = runner.model if wrapped is None else wrapped, runner.inner.config
    options = {"output_router_logits": True} if balance else {}
    if runner.shares_prefixes:
        tree = tree or trees.build(sequences, batching.rules_for(config, balance))
        layout = tree_layout(runner, tree)
        result = model(input_ids=None, tree=tree, layout=layout, heat=temperature, measure=measure, **options)
        scores, routers = result if balance else (result, ())
        rows_through = tree.rows_through
    else:
        batches = [sequences] if runner.pads else [[each] for each in sequences]
        scores, routers, rows_through = _joined(
            [_padded(runner, model, batch, temperature, options, measure) for batch in batches]
        )
    if not balance:
        return ForwardOutput(scores)
    return ForwardOutput(scores, experts.routing(routers, runner.on_device(rows_through), config))


def plain_log_probs(runner: ModelRunner, sequences: Sequence[Tokens], as_pixels: bool = False) -> torch.Tensor:
    """Compute what `log_probs` must equal: each sequence alone, through the model's own forward pass.

    With `as_pixels` that encodes the images too.
    """
    return torch.cat([_padded(runner, runner.model, [each], 1.0, {}, None, as_pixels).scores for each in sequences])


@torch.no_grad()
def logits_of(
    runner: ModelRunner, sequences: Sequence[Tokens], temperature: float = 1.0, tree: trees.Tree | None = None
) -> head.Logits:
    """Return the logits at every trained token. On a tree, only the hidden states are computed yet."""
    parts: list[head.Logits] = []

    def kept(logits: head.Logits, _: torch.Tensor) -> torch.Tensor:
        parts.append(logits)
        return logits.hidden[:, 0]

    log_probs(runner, sequences, False, temperature, tree, kept)
    return parts[0] if len(parts) == 1 else head.Logits(torch.cat([part.hidden for part in parts]))


def enable_trees(runner: ModelRunner) -> None:
    """Share prefixes from now on, unchecked. A tree goes through `model(...)`, where DDP, FSDP and autocast hook in."""
    runner.shares_prefixes = True
    if runner.mixers is not None:
        return
    runner.mixers = mixers.find(runner.inner)
    for mixer in runner.mixers:
        mixers.install(mixer, lambda: runner.latest.paths)
    own_forward = runner.inner.forward

    @functools.wraps(own_forward)
    def forward(
        *arguments: Any,
        tree: trees.Tree | None = None,
        layout: Any = None,
        heat: float = 1.0,
        measure: Measure | None = None,
        **keywords: Any,
    ) -> Any:
        if tree is None:
            if runner.latest.laid_out:
                runner.begin_pass(PassInputs())
            return own_forward(*arguments, **keywords)
        routes = {"output_router_logits": True} if keywords.get("output_router_logits") else {}
        output = _run_decoder(runner, tree, layout, **routes)
        scores = _scores(runner, output.last_hidden_state[0], tree, heat, measure)
        return (scores, output.router_logits) if routes else scores

    runner.inner.forward = forward


def copy_fast_paths(checked: ModelRunner, runner: ModelRunner) -> None:
    """Put a runner on the paths that the self-check chose for another with the same kind of model."""
    runner.fuse(checked.is_fused)
    runner.pads = checked.pads
    if checked.shares_prefixes:
        enable_trees(runner)


def tree_layout(runner: ModelRunner, tree: trees.Tree) -> layouts.TreeLayout:
    return layouts.TreeLayout(tree.segments, runner.on_device(tree.paths))


def hidden_states(runner: ModelRunner, tree: trees.Tree, layout: layouts.AttentionLayout) -> torch.Tensor:
    """Return the last hidden state of each of the tree's nodes."""
    return _run_decoder(runner, tree, layout).last_hidden_state[0]


def _run_decoder(runner: ModelRunner, tree: trees.Tree, layout: layouts.AttentionLayout, **options: Any) -> Any:
    ids, positions = runner.on_device(tree.ids)[None], runner.on_device(tree.positions)[None]
    long = runner.on_device(tree.long)[None] if tree.long.any() else None
    paths = mixers.padded_paths(tree.segments, tree.paths, ids.device) if runner.mixers else None
    inputs = layouts.inputs(layout, ids.device) | runner.probe.text_inputs(ids)
    inputs |= (
        runner.images.for_tree(tree) if image_ids.has_any(tree.ids) else {"input_ids": ids, "position_ids": positions}
    )
    with runner.running(PassInputs(True, positions, long, paths)):
        return runner.decoder(**inputs, **options)


def _scores(
    runner: ModelRunner, hidden: torch.Tensor, tree: trees.Tree, heat: float, measure: Measure | None
) -> torch.Tensor:
    nodes, ids = tree.target_nodes, tree.target_ids
    if is_reward_model(runner.inner):
        return runner.inner.score(hidden.index_select(0, runner.on_device(nodes)))[:, 0].float()
    if measure:
        return measure(_logits(runner, hidden, nodes, heat), runner.on_device(ids))
    _, first, places = np.unique(nodes << 32 | ids, return_index=True, return_inverse=True)
    if repeats := len(first) < (1 - REPEATED) * len(ids):
        nodes, ids = nodes[first], ids[first]
    scores = head.log_probs(_logits(runner, hidden, nodes, heat), runner.on_device(ids))
    return scores.index_select(0, runner.on_device(places)) if repeats else scores


def _logits(runner: ModelRunner, hidden: torch.Tensor, nodes: np.ndarray, heat: float) -> head.Logits:
    layer, (factor, cap, _) = runner.inner.get_output_embeddings(), runner.output_head
    hidden, weight, bias = hidden.index_select(0, runner.on_device(nodes)), layer.weight, getattr(layer, "bias", None)
    if (factor := factor / heat) != 1:  # scaling these scales the logits
        hidden, bias = hidden * factor, None if bias is None else bias * factor
    buffer = weight.grad if runner.buffers and weight in runner.buffers.gradients else None
    return head.Logits(hidden, weight, bias, cap and cap / heat, buffer)


def _padded(
    runner: ModelRunner,
    model: torch.nn.Module,
    sequences: Sequence[Tokens],
    temperature: float,
    options: dict[str, Any],
    measure: Measure | None,
    as_pixels: bool = False,
) -> _Scored:
    inner, on_device, width = runner.inner, runner.on_device, max(len(sequence.ids) for sequence in sequences)
    ids, real, trained = (np.zeros((len(sequences), width), np.int64) for _ in range(3))
    for row, sequence in enumerate(sequences):
        length = len(sequence.ids)
        ids[row, :length], real[row, :length], trained[row, :length] = sequence.ids, 1, sequence.trained
    rows, columns = np.nonzero(trained)
    targets, predicting = ids[rows, columns], columns - 1
    rules = batching.rules_for(inner.config)
    long = np.array([[rules.is_long(sequence)] for sequence in sequences])
    told = PassInputs(False, on_device(np.arange(width)[None]), on_device(long) if long.any() else None)
    inputs: dict[str, Any] = {"input_ids": on_device(ids), "use_cache": False}
    # No token sees the padding after it, and some sparse attention takes all masked tokens to come first.
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    inputs |= runner.probe.text_inputs(inputs["input_ids"])
    if image_ids.has_any(ids):
        inputs |= runner.images.for_batch(ids, as_pixels)
    if is_reward_model(inner):
        everywhere: list[torch.Tensor] = []  # the model scores every token, and then returns the last one's only
        with runner.running(told), inner.score.register_forward_hook(lambda *call: everywhere.append(call[-1])):
            pooled = model(**inputs).logits
        # DDP and FSDP hook into the backward pass through what the model returns.
        return _Scored(everywhere[0][on_device(rows), on_device(predicting), 0].float() + 0 * pooled.sum(), (), real)
    if "logits_to_keep" in inspect.signature(type(inner).forward).parameters:
        kept, predicting = np.unique(predicting, return_inverse=True)
        inputs["logits_to_keep"] = on_device(kept)
    with runner.running(told):
        output = model(**inputs, **options)
    logits = output.logits[on_device(rows), on_device(predicting)].float()
    logits = logits if temperature == 1 else logits / temperature
    scores = (measure or head.log_probs)(head.Logits(logits), on_device(targets))
    return _Scored(scores, getattr(output, "router_logits", None) or (), real)


def _joined(parts: list[_Scored]) -> _Scored:
    if len(parts) == 1:
        return parts[0]
    scores, routers, real = zip(*parts, strict=True)
    layers = [torch.cat([each.flatten(0, -2) for each in layer]) for layer in zip(*routers, strict=True)]
    return _Scored(torch.cat(scores), layers, np.hstack(real))
