"""Freezes the weights of a full model that its `train_only` does not name."""

import re

from snaketune.config import weight_patterns
from snaketune.errors import UserError
from snaketune.models import shapes
from snaketune.models.resolved import ResolvedModel
from snaketune.models.types import LanguageModel


def freeze_the_rest(model: LanguageModel, resolved: ResolvedModel) -> None:
    """Leave trainable only the weights that a pattern names, and a reward model's score layer, which is new."""
    patterns, at = resolved.spec.train_only, f"models.{resolved.name}.train_only"
    if not patterns:
        return
    layers = len(shapes.layers(model.config.get_text_config()))
    weights = {name: each for name, each in model.named_parameters(remove_duplicate=False) if each.requires_grad}
    # A tied weight has only its first name here.
    own_names: dict[object, str] = {weight: name for name, weight in model.named_parameters()}
    matched = {each: list(filter(weight_patterns.matcher(each, layers).fullmatch, weights)) for each in patterns}
    kept = {weights[name] for names in matched.values() for name in names if own_names[weights[name]] == name}
    for pattern, names in matched.items():
        if not names:
            known = ", ".join(dict.fromkeys(re.sub(r"(?<=\.)\d+", "N", name).rpartition(".")[0] for name in weights))
            raise UserError(
                f"{at}: '{pattern}' matches no weight that text reaches. Name some of these, where N is a layer from "
                f"0 to {layers - 1}: {known}."
            )
        if kept.isdisjoint(weights[name] for name in names):
            tied = own_names[weights[names[0]]]
            raise UserError(f"{at}: {names[0]} is tied to {tied} in this base, so both would train. Name that too.")
    if hasattr(model, "score"):
        kept.update(model.score.parameters())
    output = None if resolved.is_reward_model else model.get_output_embeddings()
    ends = filter(None, (model.get_input_embeddings(), output))
    if resolved.spec.new_tokens and (frozen := [own_names[layer.weight] for layer in ends if layer.weight not in kept]):
        raise UserError(f"{at}: leaves {frozen[0]} frozen, so `new_tokens` would not be learnt. Name it too.")
    for weight in model.parameters():
        weight.requires_grad_(weight in kept)
