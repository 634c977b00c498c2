"""Chooses how a model decodes. With each option it must score given replies as its own forward pass does."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch

from snaketune.compute import fast_paths, patching, self_check
from snaketune.compute.fused import lora
from snaketune.compute.runner import ModelRunner
from snaketune.inference.engine import cuda_graphs, slots
from snaketune.inference.engine.buffers import Kept
from snaketune.inference.engine.decode_attention import FLASH
from snaketune.inference.engine.hf_generate import WITH_IMAGES
from snaketune.inference.engine.prefixes import Shared
from snaketune.inference.engine.slot_request import SlotRequest
from snaketune.models import hardware
from snaketune.tokens import image_ids
from snaketune.tokens.store import Tokens

MERGED, KEPT = "merged adapters", "graphs kept between steps"
PROMPT_TOKENS, REPLY_TOKENS = 24, 6


class DecodeOptions(NamedTuple):
    """The fast paths that a model decodes on. With none, it takes transformers' `generate`."""

    in_slots: bool = False
    merged: bool = False
    """With its adapter merged."""
    replayed: bool = False
    """From a CUDA graph."""


NAMES = {"in_slots": slots.NAME, "merged": MERGED, "replayed": cuda_graphs.NAME}


class _Dictated(slots.Slots):
    """Picks given tokens, and keeps their log-probabilities."""

    def dictate(self, replies: np.ndarray) -> torch.Tensor:
        self.dictated = self._to_device(np.pad(replies, ((0, 0), (0, 1))))
        self.scores = torch.zeros_like(self.dictated, dtype=torch.float32)
        self.run(range(len(replies)))
        return self.scores[:, :-1].flatten()

    def pick(self, at: torch.Tensor, logits: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        tokens = self.dictated[at, counts]
        self.scores[at, counts] = logits.float().log_softmax(-1).gather(1, tokens[:, None])[:, 0]
        return tokens


def choose(runner: ModelRunner, prompts: Sequence[Sequence[int]]) -> DecodeOptions:
    """Return the options that are right for the model. Each is tried once, on top of those that have passed."""
    options = DecodeOptions()
    if not runner.shares_prefixes or runner.mixers:  # a recurrent layer's state has no place in the KV cache
        return options
    gpu, pictured = runner.device.type == "cuda", list(islice(filter(image_ids.has_any, prompts), 1))
    for field, wanted in (("in_slots", True), ("merged", gpu and lora.mergeable(runner.model)), ("replayed", gpu)):
        more = options._replace(**{field: True})
        name = NAMES[field] + WITH_IMAGES * bool(pictured)
        if wanted and more.in_slots and runner.proved(name, partial(prove, runner, pictured or prompts, more)):
            options = more
    return options


def masks_on_a_gpu(runner: ModelRunner) -> bool:
    """Tell whether the model's decode steps run on a GPU, and some layer's without flash attention."""
    return runner.device.type == "cuda" and not runner.verdicts.get(FLASH)


@contextmanager
def weights(runner: ModelRunner, options: DecodeOptions, kept: Kept | None) -> Iterator[Kept | None]:
    """Make the weights ready for decoding, and yield what keeps the graphs, if there are any and they can be kept."""
    if kept and options.replayed and kept.has_room(runner, options.merged):
        fast_paths.taken.update([KEPT, *[MERGED] * options.merged])
        with kept.weights(runner, options.merged):
            yield kept
    else:
        with _merged_adapters(runner, options):
            yield None


def _merged_adapters(runner: ModelRunner, options: DecodeOptions) -> AbstractContextManager[None]:
    """Merge the adapter for a while, if the options say so and the copies leave half of the GPU's free memory."""
    layers = lora.mergeable(runner.model) if options.merged else []
    if layers and 2 * sum(layer.base_layer.weight.nbytes for layer in layers) > hardware.free_bytes(runner.device):
        fast_paths.drop(MERGED, "the GPU has no room for a second copy of the weights")
        layers = []
    if layers:
        fast_paths.taken[MERGED] += 1
    return patching.replaced({layer: lora.merged_forward(layer) for layer in layers})


@torch.no_grad()
def prove(runner: ModelRunner, prompts: Sequence[Sequence[int]], options: DecodeOptions) -> None:
    """Raise unless decoding with these options gives two made-up replies the model's own log-probabilities.

    The first has a prefix in the pool.
    """
    first, last = map(image_ids.text_of, (prompts[0], prompts[-1]))
    opening = image_ids.first_image(prompts[0]) if image_ids.has_any(prompts[0]) else first[:PROMPT_TOKENS]
    starts: list[Sequence[int]] = [opening, last[: PROMPT_TOKENS // 2]]
    replies = np.array([np.resize(prompt[::-1], REPLY_TOKENS) for prompt in (last, first)], np.int64)
    request = SlotRequest(starts, [REPLY_TOKENS] * 2, shared={0: Shared(0, len(starts[0]) - len(starts[0]) // 4)})
    with _merged_adapters(runner, options):
        found = (trial := _Dictated(runner, request, [0, 1], 2, options.replayed)).dictate(replies)
    runner.verdicts[FLASH] = trial.cache.kernels == {FLASH}
    rows = [Tokens.joined(list(start), reply) for start, reply in zip(starts, replies.tolist(), strict=True)]
    self_check.require_plain_log_probs(runner, found, rows, "a reply")
