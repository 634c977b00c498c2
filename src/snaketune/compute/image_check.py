"""Tries a model on a real image, before any row with one is computed.

Encoded images must give what the model's own forward pass gives from their pixels, or the model is refused. A tree must
give the same, or it is dropped.
"""

import inspect
from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch

from snaketune.compute import fast_paths, forward, self_check
from snaketune.compute.fast_paths import Unsuited
from snaketune.compute.images import features
from snaketune.compute.images.inputs import ENCODED, require_support
from snaketune.compute.runner import ModelRunner
from snaketune.errors import UserError
from snaketune.models.hardware import Hardware
from snaketune.tokens import image_ids
from snaketune.tokens.store import Tokens

ENCODED_IMAGES, SHARED_IMAGES = "encoded images", "shared images"


def require(
    runner: ModelRunner, sequences: Iterable[image_ids.Ids], training: Hardware | None = None, balance: bool = False
) -> None:
    """Make the trials that are still due, if a sequence has an image. The rest is as for `enable_fast_paths`."""
    due = [name for name in (ENCODED_IMAGES, *[SHARED_IMAGES] * runner.shares_prefixes) if name not in runner.verdicts]
    if not due or (ids := next(filter(image_ids.has_any, sequences), None)) is None:
        return
    with runner.evaluating():
        _try(runner, _sample(ids), training, balance)
    runner.verdicts |= dict.fromkeys(due, True)


def _sample(ids: image_ids.Ids) -> list[Tokens]:
    """Return a row that shows an image twice, and one that leaves it after the first."""
    image = image_ids.first_image(ids)
    words = np.resize(image_ids.text_of(ids)[::-1], image_ids.AROUND).tolist()
    return [Tokens.joined(image + words[:2] + image, words), Tokens.joined(image, words[::-1])]


def _try(runner: ModelRunner, sample: list[Tokens], training: Hardware | None, balance: bool) -> None:
    require_support(runner.inner)
    measure, dtype = partial(self_check.measured, runner.model, training), self_check.precision(runner, training)

    def from_pixels() -> None:
        own = measure(partial(forward.plain_log_probs, runner, sample[:1], as_pixels=True))
        self_check.compare(runner, measure(partial(forward.plain_log_probs, runner, sample[:1])), own, dtype)

    def on_a_tree() -> None:
        if ENCODED not in inspect.signature(runner.decoder.forward).parameters:
            raise Unsuited("it takes images outside its decoder")
        if _sees_ahead(runner, sample[1], training, dtype):
            raise Unsuited("it attends both ways within an image")
        plain = measure(partial(forward.plain_log_probs, runner, sample))
        self_check.compare(runner, measure(lambda: forward.log_probs(runner, sample, balance).log_probs), plain, dtype)

    is_due = ENCODED_IMAGES not in runner.verdicts
    if is_due and (reason := self_check.of_any_rank(fast_paths.failure(from_pixels), training)):
        raise UserError(f"{type(runner.inner).__name__} cannot take encoded images, since {reason}. Use another base.")
    if runner.shares_prefixes and (reason := self_check.of_any_rank(fast_paths.failure(on_a_tree), training)):
        runner.tree_obstacle = reason
        self_check.enable_fast_paths(runner, sample, training, balance)


@torch.no_grad()
def _sees_ahead(runner: ModelRunner, row: Tokens, training: Hardware | None, dtype: torch.dtype) -> bool:
    """Tell whether an image's first token depends on its others. In bf16, log-probabilities might not show that."""
    states, first = list[torch.Tensor](), int((row.ids > image_ids.IMAGE).argmax())

    def later_ones_changed(each: torch.Tensor) -> torch.Tensor:
        rows = each.reshape(-1, each.shape[-1])
        return torch.cat((rows[:1], -4 * rows[1:])).view_as(each)

    def change(_: Any, __: Any, keywords: dict[str, Any]) -> None:
        if states:
            given = keywords[ENCODED]["image"]
            given.pooler_output = features.mapped(given.pooler_output, later_ones_changed)

    def keep(_: Any, __: Any, output: Any) -> None:
        states.append(output.last_hidden_state[0, first].float())

    with (
        runner.decoder.register_forward_pre_hook(change, with_kwargs=True),
        runner.decoder.register_forward_hook(keep),
        training.autocast(cache=False) if training else nullcontext(),
    ):
        forward.plain_log_probs(runner, [row, row])
    return bool((states[0] - states[1]).norm() > max(1e-5, torch.finfo(dtype).eps) * states[0].norm())
