"""Decides whether a model may take the prefix tree and the fused operators, by trying them on real rows.

Each kernel proves itself alone when it is first needed. Here the whole model must then give what its own forward pass
gives for each row alone, in the precision of the run, and in training the same gradients too.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch

from snaketune.compute import fast_paths, forward, fused, mixers
from snaketune.compute.fast_paths import Unsuited
from snaketune.models import output_layers
from snaketune.models.hardware import Hardware
from snaketune.models.loading import causal_model, is_reward_model
from snaketune.terminal import say
from snaketune.tokens import tree as trees
from snaketune.tokens.store import Tokens

NAME, PADDING = "shared prefixes", "padded batches"
CHECKED_TOKENS = 96
SAMPLED = 1024
"""Values compared in each gradient."""
# What rounding explains, by the precision of the products: the mean difference in log-probability, and the relative
# distance between gradients.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.15}
GRADIENT_TOLERANCE = {torch.float32: 5e-3, torch.float16: 0.1, torch.bfloat16: 0.3}


def shares_prefixes(
    model: Any, rows: Sequence[Tokens], training: Hardware | None = None, balance: bool = False
) -> bool:
    """Prepares the model for the fastest way that is right for it, and says what it had to drop and why.

    With `training`, the trial runs under that device's autocast and compares gradients. Every rank must call this.
    """
    was_training = model.training
    model.eval()
    try:
        return _choose(model, _sample(rows), training, balance)
    finally:
        model.train(was_training)


def obstacle(config: Any) -> str | None:
    """What the model's config alone shows. Such layers act at distances that no short trial reaches."""
    types = set(getattr(config.get_text_config(), "layer_types", None) or [])
    known = {"full_attention", "sliding_attention", "attention", "hybrid", "moe", "mlp", *mixers.LAYER_TYPES}
    return f"it has {' and '.join(sorted(types - known))} layers" if types - known else None


def _choose(model: Any, sample: list[Tokens], training: Hardware | None, balance: bool) -> bool:
    inner = causal_model(model)
    fused.remove(model)
    measure = partial(_measure, model, training)
    plain: list[torch.Tensor] = []
    if reason := _of_any_rank(
        fast_paths.failure(lambda: plain.extend(measure(partial(_alone, model, sample)))), training
    ):
        _fall_back(model, f"there is nothing to compare with in evaluation mode: {reason}")
        return False
    weights = inner.get_input_embeddings().weight.dtype
    dtype = training.dtype if training and training.dtype != torch.float32 else weights

    def fault(share: bool, fuse: bool) -> str | None:
        def trial() -> None:
            (fused.install if fuse else fused.remove)(model)
            if share:
                _require_layers(model, sample, weights == torch.float32 != dtype)
            fast_paths.taken.clear()
            found = measure(lambda: [forward.log_probs(model, sample, share, balance).log_probs])
            _compare(inner, found, plain, dtype)

        return _of_any_rank(fast_paths.failure(trial), training)

    if not (with_both := fault(share=True, fuse=True)):
        fast_paths.taken[NAME] += 1
        return True
    if not (with_tree := fault(share=True, fuse=False)):
        fast_paths.drop(fused.NAME, with_both)
        fast_paths.taken[NAME] += 1
        return True
    _fall_back(model, with_tree)
    if (reason := fault(share=False, fuse=True)) and (with_padding := fault(share=False, fuse=False)):
        forward.state_of(model).pads = False
        fast_paths.drop(PADDING, with_padding)
        reason = fault(share=False, fuse=True)
    if reason:
        fused.remove(model)
        fast_paths.taken.clear()
        fast_paths.drop(fused.NAME, reason)
    return False


def _alone(model: Any, sample: list[Tokens]) -> list[torch.Tensor]:
    return [forward.log_probs(model, [row], share=False).log_probs for row in sample]


def _fall_back(model: Any, reason: str) -> None:
    say(f"prefixes are not shared for this model, since {reason}; using its own forward pass")
    fast_paths.dropped[NAME] = reason
    forward.state_of(model).begin(False)


def _of_any_rank(reason: str | None, training: Hardware | None) -> str | None:
    """Ranks must cut a step alike, so they take one path."""
    if not (training and torch.distributed.is_initialized()):
        return reason
    reasons = [reason] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(reasons, reason)
    return next(filter(None, reasons), None)


@torch.no_grad()
def _require_layers(model: Any, sample: list[Tokens], also_in_fp32: bool) -> None:
    """Under autocast, a pass in fp32 shows faults that half precision would pass as rounding."""
    inner = causal_model(model)
    if reason := obstacle(inner.config) or forward.logit_form(inner).obstacle:
        raise Unsuited(reason)
    if not output_layers.holder(inner, inner.get_input_embeddings())._can_set_attn_implementation():
        raise Unsuited("its attention cannot be replaced")
    forward.enable_trees(model)
    config = inner.config.get_text_config()
    sliding = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    windowed = sliding and getattr(config, "sliding_window", None)
    if not (windowed or also_in_fp32):
        return
    tree = trees.build(sample, forward.rules_for(inner.config))
    layout = forward.tree_layout(model, tree)
    scores = model(input_ids=None, tree=tree, layout=layout)
    if windowed and layout.windows_seen <= {None}:
        raise Unsuited("it applies its sliding window through a mask")
    if also_in_fp32 and not hasattr(model, "reshard"):  # shards are gathered in half precision
        _compare(inner, [scores], [torch.cat(_alone(model, sample))], torch.float32)


def _measure(model: Any, training: Hardware | None, score: Callable[[], list[torch.Tensor]]) -> list[torch.Tensor]:
    """The sample's scores, and in training some values of every gradient."""
    with torch.set_grad_enabled(bool(training)), training.autocast(cache=False) if training else nullcontext():
        scores = torch.cat(score())
    if not training:
        return [scores]
    try:
        scores.sum().backward()
        return [scores.detach(), torch.cat([_some_gradient(each) for each in model.parameters() if each.requires_grad])]
    finally:
        model.zero_grad()


def _some_gradient(parameter: torch.Tensor) -> torch.Tensor:
    gradient: Any = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    values = (gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient.to_dense()).flatten()
    return values[:: len(values) // SAMPLED | 1].to(torch.float32, copy=True)


def _compare(inner: Any, found: list[torch.Tensor], plain: list[torch.Tensor], dtype: torch.dtype) -> None:
    scale = max(1.0, plain[0].abs().mean().item()) if is_reward_model(inner) else 1.0
    distance = (found[0] - plain[0]).abs().mean().item()
    fast_paths.require_within(distance, scale * TOLERANCE[dtype], "on real rows its log-probabilities")
    if plain[1:]:
        distance = fast_paths.difference(found[1:], plain[1:])
        fast_paths.require_within(distance, GRADIENT_TOLERANCE[dtype], "on real rows its gradients")


def _sample(rows: Sequence[Tokens]) -> list[Tokens]:
    """The starts of two rows, and two that leave the first early: a layer that looks back shows just after a fork."""
    first, second = rows[0].ids[:CHECKED_TOKENS], rows[-1].ids[: CHECKED_TOKENS // 3]
    forks = [np.concatenate((first[: max(1, len(first) // part)], second[::-1][:8])) for part in (3, 8)]
    trained = zip((first, second, *forks), (24, 8, 8, 8), strict=True)
    return [Tokens(ids, np.arange(len(ids)) >= max(1, len(ids) - count)) for ids, count in trained]
