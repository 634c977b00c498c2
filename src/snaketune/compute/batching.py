"""Cuts sequences into forward passes: prefix trees under a budget of tokens, or padded batches."""

from collections.abc import Sequence

import numpy as np
from transformers import PreTrainedConfig

from snaketune.compute import mixers, rope_scaling
from snaketune.tokens import tree as trees
from snaketune.tokens.store import Tokens


def rules_for(config: PreTrainedConfig, balance: bool = False) -> trees.Rules:
    """Return the rules by which this model's trees are built. `balance` is for a run with a balance loss."""
    text = config.get_text_config()
    mixes = mixers.LAYER_TYPES & set(getattr(text, "layer_types", None) or ()) or hasattr(text, "conv_kernel")
    return trees.Rules(balance, rope_scaling.threshold(config), padded=bool(mixes))


def passes(
    sequences: Sequence[Tokens], share: bool, size: int, rules: trees.Rules = trees.USUAL
) -> list[tuple[list[int], int]]:
    """Return the numbers of the sequences in each forward pass, and the tokens that it computes.

    `size` is in tokens for trees, and in sequences for padded batches.
    """
    if share:
        return trees.cut(sequences, size, rules)
    batches = [list(range(start, min(start + size, len(sequences)))) for start in range(0, len(sequences), size)]
    return [(batch, len(batch) * max(len(sequences[index].ids) for index in batch)) for batch in batches]


def path_of(unit: Sequence[Tokens], rules: trees.Rules) -> np.ndarray:
    """Lay a unit's own tree end to end. That is as long as the unit, and starts with what it may share with others."""
    return trees.inputs_of(unit[0], rules) if len(unit) == 1 else trees.build(unit, rules).ids


def passes_of_units(
    units: Sequence[Sequence[Tokens]], share: bool, size: int, rules: trees.Rules = trees.USUAL
) -> list[tuple[list[int], int]]:
    """Cut as `passes` does, where the sequences of a unit, such as a pair, must meet in one pass."""
    if all(len(unit) == 1 for unit in units):
        return passes([unit[0] for unit in units], share, size, rules)
    laid = [np.append(path_of(unit, rules).astype(np.int64), 0) for unit in units]
    stand_ins = [Tokens(ids, np.arange(len(ids)) == len(ids) - 1) for ids in laid]
    found = []
    for members, _ in passes(stand_ins, share, size, trees.Rules(padded=rules.padded)):
        together = [sequence for index in members for sequence in units[index]]
        padded = len(together) * max(len(sequence.ids) for sequence in together)
        found.append((members, len(trees.build(together, rules).ids) if share else padded))
    return found
