"""Chooses how a model generates: each way must score given replies as the model's own forward pass does."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from snaketune.compute import fast_paths, forward, suitability
from snaketune.compute.fused import lora
from snaketune.inference.engine import cuda_graphs, slots
from snaketune.models import hardware
from snaketune.models.loading import causal_model
from snaketune.tokens.store import Tokens

MERGED = "merged adapters"
PROMPT_TOKENS, REPLY_TOKENS = 24, 6


class DecodeOptions(NamedTuple):
    in_slots: bool = False
    merged: bool = False
    replayed: bool = False


NAMES = DecodeOptions(slots.NAME, MERGED, cuda_graphs.NAME)  # type: ignore[arg-type]


class _Dictated(slots.Slots):
    """Picks given tokens, and keeps their log-probabilities."""

    def dictate(self, replies: np.ndarray) -> torch.Tensor:
        self.dictated = self._on(np.pad(replies, ((0, 0), (0, 1))))
        self.scores = torch.zeros_like(self.dictated, dtype=torch.float32)
        self.run()
        return self.scores[:, :-1].flatten()

    def pick(self, at: torch.Tensor, logits: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        tokens = self.dictated[at, counts]
        self.scores[at, counts] = logits.float().log_softmax(-1).gather(1, tokens[:, None])[:, 0]
        return tokens


def ways_of(model: Any, prompts: Sequence[Sequence[int]]) -> DecodeOptions:
    """Found once for a model. Each way is added to those that have passed."""
    inner = causal_model(model)
    if "ways_to_generate" not in vars(inner):
        gpu, ways = inner.device.type == "cuda", DecodeOptions()
        for field, wanted in (("in_slots", True), ("merged", gpu and lora.mergeable(model)), ("replayed", gpu)):
            if not wanted:
                continue
            more, name = ways._replace(**{field: True}), getattr(NAMES, field)
            if reason := fast_paths.failure(partial(prove, model, prompts, more)):
                fast_paths.drop(name, reason)
                fast_paths.taken.pop(name, None)
                if not ways.in_slots:
                    break
            else:
                ways = more
        inner.ways_to_generate = ways
    return inner.ways_to_generate


def merging(model: Any, ways: DecodeOptions) -> Any:
    """Merged weights are copies, made only if they leave half of the GPU's free memory."""
    layers = lora.mergeable(model) if ways.merged else []
    if layers and 2 * sum(layer.base_layer.weight.nbytes for layer in layers) > hardware.free_bytes(model.device):
        fast_paths.drop(MERGED, "the GPU has no room for a second copy of the weights")
        layers = []
    if layers:
        fast_paths.taken[MERGED] += 1
    return lora.merged(layers)


def prove(model: Any, prompts: Sequence[Sequence[int]], ways: DecodeOptions) -> None:
    starts = [list(prompts[0][:PROMPT_TOKENS]), list(prompts[-1][: PROMPT_TOKENS // 2])]
    replies = np.array([np.resize(prompt[::-1], REPLY_TOKENS) for prompt in (prompts[-1], prompts[0])], np.int64)
    rows = [Tokens.joined(start, reply) for start, reply in zip(starts, replies.tolist(), strict=True)]
    plain = torch.cat([forward.log_probs(model, [row], share=False).log_probs for row in rows])
    request = slots.SlotRequest(starts, [REPLY_TOKENS] * 2, (), None, lambda _: None, lambda *_: None, [[], []])
    with merging(model, ways):
        found = _Dictated(model, request, [0, 1], 2, ways.replayed).dictate(replies)
    allowed = suitability.TOLERANCE[hardware.product_dtype(model.get_input_embeddings().weight)]
    fast_paths.require_within((found - plain).abs().mean().item(), allowed, "the log-probabilities of a reply")
