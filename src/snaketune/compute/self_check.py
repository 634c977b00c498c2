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
from transformers import PreTrainedConfig

from snaketune.compute import batching, fast_paths, forward, fused, mixers
from snaketune.compute.fast_paths import Unsuited
from snaketune.compute.runner import ModelRunner, PassInputs
from snaketune.models import output_layers
from snaketune.models.hardware import Hardware, product_dtype
from snaketune.models.types import LanguageModel, is_reward_model
from snaketune.terminal import say
from snaketune.tokens import image_ids
from snaketune.tokens import tree as trees
from snaketune.tokens.store import Tokens
from snaketune.upstream import transformers_models

NAME, PADDING = "shared prefixes", "padded batches"
CHECKED_TOKENS = 96
SAMPLED = 1024
"""Values compared in each gradient."""
# What rounding explains, by the precision of the products: the mean difference in log-probability, and the relative
# distance between gradients.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.15}
GRADIENT_TOLERANCE = {torch.float32: 5e-3, torch.float16: 0.1, torch.bfloat16: 0.3}


def enable_fast_paths(
    runner: ModelRunner, rows: Sequence[Tokens], training: Hardware | None = None, balance: bool = False
) -> None:
    """Put the runner on the fastest paths that are right for its model, and say what had to be dropped and why.

    With `training`, the trial runs under that device's autocast and compares gradients. Every rank must call this.
    """
    with runner.evaluating():
        _choose(runner, _sample(rows), training, balance)


def obstacle(config: PreTrainedConfig) -> str | None:
    """Say why the config alone rules out a tree. Such layers act at distances that no short trial reaches."""
    types = set(getattr(config.get_text_config(), "layer_types", None) or [])
    known = {"full_attention", "sliding_attention", "attention", "hybrid", "moe", "mlp", *mixers.LAYER_TYPES}
    return f"it has {' and '.join(sorted(types - known))} layers" if types - known else None


def require_plain_log_probs(runner: ModelRunner, found: torch.Tensor, rows: Sequence[Tokens], what: str) -> None:
    """Raise `Unsuited` unless `found` is what the model's own forward pass gives for these rows."""
    distance = (found - forward.plain_log_probs(runner, rows)).abs().mean().item()
    allowed = TOLERANCE[product_dtype(runner.model.get_input_embeddings().weight)]
    fast_paths.require_within(distance, allowed, f"the log-probabilities of {what}")


def _choose(runner: ModelRunner, sample: list[Tokens], training: Hardware | None, balance: bool) -> None:
    runner.fuse(False)
    measure = partial(measured, runner.model, training)
    plain: list[torch.Tensor] = []
    failure = fast_paths.failure(lambda: plain.extend(measure(partial(forward.plain_log_probs, runner, sample))))
    if reason := of_any_rank(failure, training):
        _fall_back(runner, f"there is nothing to compare with in evaluation mode: {reason}")
        return
    weights, dtype = runner.inner.get_input_embeddings().weight.dtype, precision(runner, training)

    def fault(fuse: bool, tree: bool) -> str | None:
        def trial() -> None:
            runner.fuse(fuse)
            if tree:
                _enable_trees(runner, sample, weights == torch.float32 != dtype)
            fast_paths.taken.clear()
            compare(runner, measure(lambda: forward.log_probs(runner, sample, balance).log_probs), plain, dtype)

        return of_any_rank(fast_paths.failure(trial), training)

    if not (with_both := fault(fuse=True, tree=True)):
        fast_paths.taken[NAME] += 1
        return
    if not (with_tree := fault(fuse=False, tree=True)):
        fast_paths.drop(fused.NAME, with_both)
        fast_paths.taken[NAME] += 1
        return
    _fall_back(runner, with_tree)
    if (reason := fault(fuse=True, tree=False)) and (with_padding := fault(fuse=False, tree=False)):
        runner.pads = False
        fast_paths.drop(PADDING, with_padding)
        reason = fault(fuse=True, tree=False)
    if reason:
        runner.fuse(False)
        fast_paths.taken.clear()
        fast_paths.drop(fused.NAME, reason)


def precision(runner: ModelRunner, training: Hardware | None) -> torch.dtype:
    """Return the dtype of the products in a trial."""
    is_cast = training and training.dtype != torch.float32
    return training.dtype if training and is_cast else runner.inner.get_input_embeddings().weight.dtype


def _fall_back(runner: ModelRunner, reason: str) -> None:
    say(f"prefixes are not shared for this model, since {reason}; using its own forward pass")
    fast_paths.dropped[NAME] = reason
    runner.shares_prefixes = False
    runner.begin_pass(PassInputs())


def of_any_rank(reason: str | None, training: Hardware | None) -> str | None:
    """Return any rank's reason. Ranks must cut a step alike, so they take one path."""
    if not (training and torch.distributed.is_initialized()):
        return reason
    reasons = [reason] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(reasons, reason)
    return next(filter(None, reasons), None)


@torch.no_grad()
def _enable_trees(runner: ModelRunner, sample: list[Tokens], also_in_fp32: bool) -> None:
    """Share prefixes, or raise if a layer cannot. A pass in fp32 shows faults that bf16 would pass as rounding."""
    model, inner = runner.model, runner.inner
    if reason := obstacle(inner.config) or runner.output_head.obstacle or runner.tree_obstacle:
        raise Unsuited(reason)
    if not transformers_models.can_replace_attention(output_layers.holder(inner, inner.get_input_embeddings())):
        raise Unsuited("its attention cannot be replaced")
    forward.enable_trees(runner)
    config = inner.config.get_text_config()
    sliding = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    windowed = sliding and getattr(config, "sliding_window", None)
    if not (windowed or also_in_fp32):
        return
    tree = trees.build(sample, batching.rules_for(inner.config))
    layout = forward.tree_layout(runner, tree)
    scores = model(input_ids=None, tree=tree, layout=layout)
    if windowed and layout.windows_seen <= {None}:
        raise Unsuited("it applies its sliding window through a mask")
    if also_in_fp32 and not runner.is_sharded:  # shards are gathered in bf16 or fp16
        compare(runner, [scores], [forward.plain_log_probs(runner, sample)], torch.float32)


def measured(model: LanguageModel, training: Hardware | None, score: Callable[[], torch.Tensor]) -> list[torch.Tensor]:
    """Return the sample's scores, and in training some values of every gradient."""
    with torch.set_grad_enabled(bool(training)), training.autocast(cache=False) if training else nullcontext():
        scores = score()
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


def compare(runner: ModelRunner, found: list[torch.Tensor], plain: list[torch.Tensor], dtype: torch.dtype) -> None:
    scale = max(1.0, plain[0].abs().mean().item()) if is_reward_model(runner.model) else 1.0
    distance = (found[0] - plain[0]).abs().mean().item()
    fast_paths.require_within(distance, scale * TOLERANCE[dtype], "on real rows its log-probabilities")
    if plain[1:]:
        fast_paths.require_same(found[1:], plain[1:], GRADIENT_TOLERANCE[dtype], "on real rows its gradients")


def _sample(rows: Sequence[Tokens]) -> list[Tokens]:
    """Return the starts of two rows, and two that leave the first early. A layer that looks back shows after a fork."""
    first, second = (each.ids[each.ids < image_ids.IMAGE] for each in (rows[0], rows[-1]))
    first, second = first[:CHECKED_TOKENS], second[: CHECKED_TOKENS // 3]
    forks = [np.concatenate((first[: max(1, len(first) // part)], second[::-1][:8])) for part in (3, 8)]
    trained = zip((first, second, *forks), (24, 8, 8, 8), strict=True)
    return [Tokens(ids, np.arange(len(ids)) >= max(1, len(ids) - count)) for ids, count in trained]
