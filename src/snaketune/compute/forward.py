"""The one forward pass: sequences in, the log-probability of each trained token out.

Training, evaluation loss and label scoring all call `log_probs`. It has two paths that give the same numbers and
gradients: the prefix tree, and the model's own forward on a padded batch. A reward model gives, in place of a
token's log-probability, its score for the text before that token.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from snaketune.compute import experts, head, mixers, rope_scaling
from snaketune.compute.attention import layouts
from snaketune.models import output_layers, probe
from snaketune.models.hardware import to_device
from snaketune.models.loading import causal_model, is_reward_model
from snaketune.tokens import tree as trees
from snaketune.tokens.store import Tokens

Measure = Callable[[head.Logits], torch.Tensor]
"""A number for each trained token, to be given in place of its log-probability."""
REPEATED = 0.125
"""Where rows share more of a tree's targets than this, as when prompts are trained, each is scored once."""


class ForwardOutput(NamedTuple):
    log_probs: torch.Tensor
    """Of every trained token, sequence after sequence."""
    balance_loss: torch.Tensor | None = None
    """A mixture of experts' loss for using them unevenly, on these sequences alone."""
    routing: experts.Routing | None = None


@dataclass
class State:
    """What hooks inside a model need to know of the latest pass. It lasts through that pass's backward pass."""

    own_attention: list[tuple[Any, str]]
    decoder: Any
    mixers: list[Any] = field(default_factory=list)
    paths: Any = None
    long: torch.Tensor | None = None
    positions: torch.Tensor | None = None
    laid_out: bool = False
    pads: bool = True
    """False for a model whose numbers change with the padding after a row."""

    def begin(self, laid_out: bool, positions: torch.Tensor | None = None, long: Any = None, paths: Any = None) -> None:
        """A pass with a layout goes through snaketune's attention, and any other through the model's own."""
        self.positions, self.long, self.paths = positions, long, paths
        if laid_out != self.laid_out:
            for config, own in self.own_attention:
                config._attn_implementation = layouts.NAME if laid_out else own
            self.laid_out = laid_out


def state_of(model: Any) -> State:
    inner = causal_model(getattr(model, "module", model))
    if "latest_pass" not in vars(inner):
        configs = {id(each.config): each.config for each in inner.modules() if hasattr(each, "config")}.values()
        own = [(config, config._attn_implementation) for config in configs if hasattr(config, "_attn_implementation")]
        inner.latest_pass = state = State(own, output_layers.decoder(inner))
        if above := rope_scaling.threshold(inner.config):
            rope_scaling.install(inner, above, lambda: state.long)
    return inner.latest_pass


def rules_for(config: Any, balance: bool = False) -> trees.Rules:
    text = config.get_text_config()
    mixes = mixers.LAYER_TYPES & set(getattr(text, "layer_types", None) or ()) or hasattr(text, "conv_kernel")
    return trees.Rules(balance, rope_scaling.threshold(config), padded=bool(mixes))


def logit_form(inner: Any) -> output_layers.OutputHead:
    return probe.reach_of(inner).logits or output_layers.stated(inner.config)


def enable_trees(model: Any) -> None:
    """Let the model take `tree=`. It still goes through `model(...)`, where DDP, FSDP and autocast hook in."""
    inner, state = causal_model(model), state_of(model)
    if getattr(inner, "takes_trees", False):
        return
    state.mixers = mixers.find(inner)
    for mixer in state.mixers:
        mixers.install(mixer, lambda: state.paths)
    own_forward = inner.forward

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
            if state.laid_out:
                state.begin(False)
            return own_forward(*arguments, **keywords)
        routes = {"output_router_logits": True} if keywords.get("output_router_logits") else {}
        output = _decode(inner, tree, layout, **routes)
        scores = _scores(inner, output.last_hidden_state[0], tree, heat, measure)
        return (scores, output.router_logits) if routes else scores

    inner.forward, inner.takes_trees = forward, True


def _scores(inner: Any, hidden: torch.Tensor, tree: trees.Tree, heat: float, measure: Measure | None) -> torch.Tensor:
    nodes, ids = tree.target_nodes, tree.target_ids
    if is_reward_model(inner):
        return inner.score(hidden.index_select(0, on(inner, nodes)))[:, 0].float()
    if measure:
        return measure(_logits(inner, hidden, nodes, heat))
    _, first, places = np.unique(nodes << 32 | ids, return_index=True, return_inverse=True)
    if repeats := len(first) < (1 - REPEATED) * len(ids):
        nodes, ids = nodes[first], ids[first]
    hidden, weight, bias, cap = _logits(inner, hidden, nodes, heat)
    scores = head.log_probs(hidden, weight, bias, on(inner, ids), cap)
    return scores.index_select(0, on(inner, places)) if repeats else scores


def _logits(inner: Any, hidden: torch.Tensor, nodes: np.ndarray, heat: float) -> head.Logits:
    layer, (factor, cap, _) = inner.get_output_embeddings(), logit_form(inner)
    hidden, bias = hidden.index_select(0, on(inner, nodes)), getattr(layer, "bias", None)
    if (factor := factor / heat) != 1:  # scaling these scales the logits
        hidden, bias = hidden * factor, None if bias is None else bias * factor
    return head.Logits(hidden, layer.weight, bias, cap and cap / heat)


def on(model: Any, values: np.ndarray) -> torch.Tensor:
    """The array on the model's device, without waiting for work that is queued there."""
    return to_device(values, next(model.parameters()).device)


def tree_layout(model: Any, tree: trees.Tree) -> layouts.TreeLayout:
    return layouts.TreeLayout(tree.segments, on(model, tree.paths))


def _decode(inner: Any, tree: trees.Tree, layout: layouts.AttentionLayout, **options: Any) -> Any:
    ids, positions, state = on(inner, tree.ids)[None], on(inner, tree.positions)[None], state_of(inner)
    long = on(inner, tree.long)[None] if tree.long.any() else None
    state.begin(True, positions, long, mixers.paths_of(tree, ids.device) if state.mixers else None)
    inputs = layouts.inputs(layout, ids.device) | probe.reach_of(inner).all_text(ids)
    return state.decoder(input_ids=ids, position_ids=positions, **inputs, **options)


def hidden_states(inner: Any, tree: trees.Tree, layout: layouts.AttentionLayout) -> torch.Tensor:
    return _decode(inner, tree, layout).last_hidden_state[0]


def log_probs(
    model: Any,
    sequences: Sequence[Tokens],
    share: bool,
    balance: bool = False,
    temperature: float = 1.0,
    tree: trees.Tree | None = None,
    measure: Measure | None = None,
) -> ForwardOutput:
    """With `share`, the model must have passed `suitability.shares_prefixes`. `tree` is theirs, if it is built."""
    inner = causal_model(getattr(model, "module", model))
    rules, options = rules_for(inner.config, balance), {"output_router_logits": True} if balance else {}
    if share:
        tree = tree or trees.build(sequences, rules)
        layout = tree_layout(model, tree)
        result = model(input_ids=None, tree=tree, layout=layout, heat=temperature, measure=measure, **options)
        scores, routers = result if balance else (result, ())
        rows_through = tree.rows_through
    else:
        batches = [sequences] if state_of(inner).pads else [[each] for each in sequences]
        scores, routers, rows_through = _joined(
            [_padded(model, inner, each, rules, temperature, options, measure) for each in batches]
        )
    state_of(inner).long = None
    if not balance or not (routing := experts.routing(routers, on(model, rows_through), inner.config)):
        return ForwardOutput(scores)
    return ForwardOutput(scores, experts.balance_loss(routing, routing.chosen, inner.config), routing)


@torch.no_grad()
def logits_of(
    model: Any, sequences: Sequence[Tokens], share: bool, temperature: float = 1.0, tree: trees.Tree | None = None
) -> head.Logits:
    """At every trained token. On a tree, only the hidden states are computed."""
    parts: list[head.Logits] = []

    def kept(logits: head.Logits) -> torch.Tensor:
        parts.append(logits)
        return logits.hidden[:, 0]

    log_probs(model, sequences, share, False, temperature, tree, kept)
    return parts[0] if len(parts) == 1 else head.Logits(torch.cat([part.hidden for part in parts]))


def _padded(
    model: Any,
    inner: Any,
    sequences: Sequence[Tokens],
    rules: trees.Rules,
    temperature: float,
    options: dict[str, Any],
    measure: Measure | None,
) -> tuple[torch.Tensor, Any, np.ndarray]:
    width = max(len(sequence.ids) for sequence in sequences)
    ids, real, trained = (np.zeros((len(sequences), width), np.int64) for _ in range(3))
    for row, sequence in enumerate(sequences):
        length = len(sequence.ids)
        ids[row, :length], real[row, :length], trained[row, :length] = sequence.ids, 1, sequence.trained
    rows, columns = np.nonzero(trained)
    targets, predicting = ids[rows, columns], columns - 1
    long = np.array([[rules.is_long(sequence)] for sequence in sequences])
    state_of(inner).begin(False, on(model, np.arange(width)[None]), on(model, long) if long.any() else None)
    inputs: dict[str, Any] = {"input_ids": on(model, ids), "use_cache": False}
    # No token sees the padding after it, and some sparse attention takes all masked tokens to come first.
    inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
    inputs |= probe.reach_of(inner).all_text(inputs["input_ids"])
    if is_reward_model(inner):
        everywhere: list[torch.Tensor] = []  # the model scores every token, and then returns the last one's only
        with inner.score.register_forward_hook(lambda *call: everywhere.append(call[-1])):
            pooled = model(**inputs).logits
        # DDP and FSDP hook into the backward pass through what the model returns.
        return everywhere[0][on(model, rows), on(model, predicting), 0].float() + 0 * pooled.sum(), None, real
    if "logits_to_keep" in inspect.signature(type(inner).forward).parameters:
        kept, predicting = np.unique(predicting, return_inverse=True)
        inputs["logits_to_keep"] = on(model, kept)
    output = model(**inputs, **options)
    logits = output.logits[on(model, rows), on(model, predicting)].float()
    logits = logits if temperature == 1 else logits / temperature
    if measure:
        scores = measure(head.Logits(logits))
    else:
        scores = -torch.nn.functional.cross_entropy(logits, on(model, targets), reduction="none")
    return scores, getattr(output, "router_logits", None), real


def _joined(parts: list[tuple[torch.Tensor, Any, np.ndarray]]) -> tuple[torch.Tensor, Any, np.ndarray]:
    if len(parts) == 1:
        return parts[0]
    scores, routers, real = zip(*parts, strict=True)
    layers = zip(*(each or () for each in routers), strict=True)
    return torch.cat(scores), [torch.cat([each.flatten(0, -2) for each in layer]) for layer in layers], np.hstack(real)


def passes(
    sequences: Sequence[Tokens], share: bool, size: int, rules: trees.Rules = trees.USUAL
) -> list[tuple[list[int], int]]:
    """The sequences of each forward pass, and the tokens that it computes.

    `size` is in tokens for trees, and in sequences for padded batches.
    """
    if share:
        return trees.cut(sequences, size, rules)
    batches = [list(range(start, min(start + size, len(sequences)))) for start in range(0, len(sequences), size)]
    return [(batch, len(batch) * max(len(sequences[index].ids) for index in batch)) for batch in batches]


def passes_of_units(
    units: Sequence[Sequence[Tokens]], share: bool, size: int, rules: trees.Rules = trees.USUAL
) -> list[tuple[list[int], int]]:
    """As `passes`, where the sequences of a unit, such as a pair, must meet in one pass."""
    if all(len(unit) == 1 for unit in units):
        return passes([unit[0] for unit in units], share, size, rules)
    # A unit's own tree, laid end to end, is as long as the unit and starts with what it may share with others.
    laid = [np.append(trees.build(unit, rules).ids, 0) for unit in units]
    stand_ins = [Tokens(ids, np.arange(len(ids)) == len(ids) - 1) for ids in laid]
    found = []
    for members, _ in passes(stand_ins, share, size, trees.Rules(padded=rules.padded)):
        together = [sequence for index in members for sequence in units[index]]
        padded = len(together) * max(len(sequence.ids) for sequence in together)
        found.append((members, len(trees.build(together, rules).ids) if share else padded))
    return found
