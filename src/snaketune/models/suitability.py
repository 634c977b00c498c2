"""Decides whether a model may take the prefix tree, by its layers and then by trying it on real rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from snaketune.errors import first_line
from snaketune.models import attention, forward
from snaketune.models.loading import causal_model, is_reward_model
from snaketune.terminal import say
from snaketune.tokens import tree as trees
from snaketune.tokens.store import Tokens

CHECKED_TOKENS = 256
# The mean difference in log-probability that rounding explains, by the precision of the weights.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.15}


def shares_prefixes(model: Any, rows: Sequence[Tokens]) -> bool:
    """Prepares the model for trees if they are right for it, and says why not if they are not."""
    was_training = model.training
    model.eval()
    try:
        _check(model, rows)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # whatever a model does that breaks the tree, its own forward is still right
        reason = str(error) if isinstance(error, attention.Unsuited) else f"it fails on a tree ({first_line(error)})"
        say(f"prefixes are not shared for this model, since {reason}; using its own forward pass")
        return False
    finally:
        model.train(was_training)
    return True


def obstacle(config: Any) -> str | None:
    """What the model's config alone shows."""
    config = config.get_text_config()
    if others := set(getattr(config, "layer_types", None) or []) - {"full_attention", "sliding_attention"}:
        return f"it has {' and '.join(sorted(others))} layers"
    if str((getattr(config, "rope_parameters", None) or {}).get("rope_type")) in ("dynamic", "longrope"):
        return "its positions depend on the longest row of a batch"
    return None


@torch.no_grad()
def _check(model: Any, rows: Sequence[Tokens]) -> None:
    inner = causal_model(model)
    if reason := obstacle(inner.config):
        raise attention.Unsuited(reason)
    if not inner._supports_sdpa or not inner._can_set_attn_implementation():
        raise attention.Unsuited("its attention cannot be replaced")
    sample = _sample(rows)
    plain = torch.cat([forward.log_probs(model, [sequence], share=False).log_probs for sequence in sample])
    forward.enable_trees(model)
    tree = trees.build(sample)
    layout = forward.tree_layout(model, tree)
    difference = (model(input_ids=None, tree=tree, layout=layout) - plain).abs().mean().item()
    config = inner.config.get_text_config()
    sliding = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if sliding and getattr(config, "sliding_window", None) and layout.windows_seen <= {None}:
        raise attention.Unsuited("it applies its sliding window through a mask")
    scale = max(1.0, plain.abs().mean().item()) if is_reward_model(inner) else 1.0
    if difference > scale * TOLERANCE[inner.get_input_embeddings().weight.dtype]:
        raise attention.Unsuited(f"on real rows its log-probabilities differ by {difference:.2g}")


def _sample(rows: Sequence[Tokens]) -> list[Tokens]:
    """The starts of two rows, and a third that leaves the first half way: a branch for sure."""
    first, second = rows[0].ids[:CHECKED_TOKENS], rows[-1].ids[: CHECKED_TOKENS // 2]
    branch = np.concatenate((first[: len(first) // 2], second[-32:]))
    return [Tokens(ids, np.arange(len(ids)) >= max(1, len(ids) - 32)) for ids in (first, second, branch)]
