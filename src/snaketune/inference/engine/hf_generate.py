"""Generates with transformers' own `generate`, for models that cannot take slots, as quickly as is right for each.

Some models count padding as positions, or carry it in their state, and `generate` gives some other inputs than
they train on. The last resort is the model's forward pass on the whole row, for each token.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from transformers import GenerationConfig

from snaketune.compute import self_check
from snaketune.compute.runner import ModelRunner, PassInputs
from snaketune.tokens import image_ids
from snaketune.tokens.store import Tokens

TRIAL_PROMPTS, TRIAL_REPLY = (10, 3), 4
"""Lengths in tokens."""
WITH_IMAGES = " with images"
"""After the name of a fast path, which is tried once more on them."""


class GenerateOptions(NamedTuple):
    """Whether `generate` may take padded batches, and its KV cache."""

    batched: bool
    cached: bool


QUICKER = {
    "batches in `generate`": GenerateOptions(True, True),
    "the cache of `generate`": GenerateOptions(False, True),
}
SLOWEST = GenerateOptions(False, False)


def run(
    runner: ModelRunner,
    prompts: Sequence[Sequence[int]],
    limit: int,
    stops: Collection[int],
    cached: bool,
    pick: Callable[[torch.Tensor], torch.Tensor],
) -> None:
    """Generate up to `limit` tokens. `pick` gets each step's logits, and returns each row's next token."""
    runner.begin_pass(PassInputs())
    if not cached:
        (prompt,) = prompts
        _by_whole_passes(runner, prompt, limit, stops, pick)
        return
    width, padding = max(map(len, prompts)), min(stops)
    ids = np.array([[padding] * (width - len(prompt)) + list(prompt) for prompt in prompts])
    real = np.array([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    greedy = GenerationConfig(
        max_new_tokens=limit, do_sample=False, use_cache=True, eos_token_id=sorted(stops), pad_token_id=padding
    )

    def leave_only_the_pick(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        return torch.full_like(logits, -torch.inf).scatter_(1, pick(logits)[:, None], 0)

    inputs = {"input_ids": runner.on_device(ids), "attention_mask": runner.on_device(real)}
    inputs |= runner.images.for_batch(ids) if image_ids.has_any(ids) else {}
    runner.model.generate(**inputs, generation_config=greedy, logits_processor=[leave_only_the_pick])


def _by_whole_passes(
    runner: ModelRunner,
    prompt: Sequence[int],
    limit: int,
    stops: Collection[int],
    pick: Callable[[torch.Tensor], torch.Tensor],
) -> None:
    row = np.array([prompt], np.int64)
    for _ in range(limit):
        ids = runner.on_device(row)
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)} | runner.probe.text_inputs(ids)
        inputs |= runner.images.for_batch(row) if image_ids.has_any(row) else {}
        output = runner.model(**inputs, use_cache=False)
        if (token := int(pick(output.logits[:, -1].float()))) in stops:
            break
        row = np.append(row, [[token]], 1)


def choose(runner: ModelRunner, prompt: Sequence[int], stops: Collection[int]) -> GenerateOptions:
    """Return the quickest options that are right for the model. Each is tried once."""
    for name, options in QUICKER.items():
        if runner.proved(
            name + WITH_IMAGES * image_ids.has_any(prompt), partial(_prove, runner, prompt, stops, options)
        ):
            return options
    return SLOWEST


@torch.no_grad()
def _prove(runner: ModelRunner, prompt: Sequence[int], stops: Collection[int], options: GenerateOptions) -> None:
    words = [token for token in image_ids.text_of(prompt) if token not in stops] or [max(stops) + 1]
    image = image_ids.first_image(prompt) if image_ids.has_any(prompt) else []
    starts = [np.resize(words, length).tolist() + image for length in TRIAL_PROMPTS[: 1 + options.batched]]
    reply, scores = np.resize(words[::-1], TRIAL_REPLY).tolist(), list[torch.Tensor]()

    def dictate(logits: torch.Tensor) -> torch.Tensor:
        token = reply[len(scores)]
        scores.append(logits.float().log_softmax(-1)[:, token])
        return torch.full((len(logits),), token, device=logits.device)

    run(runner, starts, TRIAL_REPLY, stops, options.cached, dictate)
    for start, found in zip(starts, torch.stack(scores, 1), strict=True):
        self_check.require_plain_log_probs(runner, found, [Tokens.joined(start, reply)], "a reply")
