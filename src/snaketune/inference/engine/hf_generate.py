"""transformers' own `generate`, for models that cannot take slots, in the quickest form that is right for the model.

Some models count padding as positions, or carry it in their state, and `generate` gives some other inputs than
they train on. The last resort is the model's forward pass on the whole row, for each token.
"""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from transformers import GenerationConfig

from snaketune.compute import fast_paths, forward, suitability
from snaketune.models import hardware, probe
from snaketune.models.loading import causal_model
from snaketune.tokens.store import Tokens

TRIAL_PROMPTS, TRIAL_REPLY = (10, 3), 4
"""Lengths in tokens."""


class GenerateOptions(NamedTuple):
    batched: bool
    cached: bool


QUICKER = {
    "batches in `generate`": GenerateOptions(True, True),
    "the cache of `generate`": GenerateOptions(False, True),
}
SLOWEST = GenerateOptions(False, False)


def run(
    model: Any,
    prompts: Sequence[Sequence[int]],
    limit: int,
    stops: Collection[int],
    cached: bool,
    pick: Callable[[torch.Tensor], torch.Tensor],
) -> None:
    """`pick` gets each step's logits, and returns each row's next token."""
    forward.state_of(model).begin(False)
    if not cached:
        (prompt,) = prompts
        _by_whole_passes(model, prompt, limit, stops, pick)
        return
    width, padding = max(map(len, prompts)), min(stops)
    ids = np.array([[padding] * (width - len(prompt)) + list(prompt) for prompt in prompts])
    real = np.array([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    greedy = GenerationConfig(
        max_new_tokens=limit, do_sample=False, use_cache=True, eos_token_id=sorted(stops), pad_token_id=padding
    )

    def leave_only_the_pick(_: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        return torch.full_like(logits, -torch.inf).scatter_(1, pick(logits)[:, None], 0)

    inputs = {"input_ids": forward.on(model, ids), "attention_mask": forward.on(model, real)}
    model.generate(**inputs, generation_config=greedy, logits_processor=[leave_only_the_pick])


def _by_whole_passes(
    model: Any, prompt: Sequence[int], limit: int, stops: Collection[int], pick: Callable[[torch.Tensor], torch.Tensor]
) -> None:
    ids, text = forward.on(model, np.array([prompt], np.int64)), probe.reach_of(causal_model(model))
    for _ in range(limit):
        output = model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False, **text.all_text(ids))
        if (token := pick(output.logits[:, -1].float())).item() in stops:
            break
        ids = torch.cat((ids, token[:, None]), 1)


def form_of(model: Any, prompt: Sequence[int], stops: Collection[int]) -> GenerateOptions:
    """Found once for a model."""
    inner = causal_model(model)
    if "form_of_generate" not in vars(inner):
        inner.form_of_generate = SLOWEST
        for name, form in QUICKER.items():
            if not (reason := fast_paths.failure(partial(_prove, model, prompt, stops, form))):
                inner.form_of_generate = form
                break
            fast_paths.drop(name, reason)
    return inner.form_of_generate


def _prove(model: Any, prompt: Sequence[int], stops: Collection[int], form: GenerateOptions) -> None:
    words = [token for token in prompt if token not in stops] or [max(stops) + 1]
    starts = [np.resize(words, length).tolist() for length in TRIAL_PROMPTS[: 1 + form.batched]]
    reply, scores = np.resize(words[::-1], TRIAL_REPLY).tolist(), list[torch.Tensor]()

    def dictate(logits: torch.Tensor) -> torch.Tensor:
        token = reply[len(scores)]
        scores.append(logits.float().log_softmax(-1)[:, token])
        return torch.full((len(logits),), token, device=logits.device)

    run(model, starts, TRIAL_REPLY, stops, form.cached, dictate)
    plain = [forward.log_probs(model, [Tokens.joined(start, reply)], share=False).log_probs for start in starts]
    distance = (torch.stack(scores, 1) - torch.stack(plain)).abs().mean(1).max().item()
    allowed = suitability.TOLERANCE[hardware.product_dtype(model.get_input_embeddings().weight)]
    fast_paths.require_within(distance, allowed, "the log-probabilities of a reply")
