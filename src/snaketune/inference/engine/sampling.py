"""Draws tokens. Each reply has a random stream of its own, so it depends neither on its batch nor on its GPU."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from snaketune.inference.request import SamplingParams
from snaketune.models.hardware import to_device
from snaketune.tokens import image_ids


class Sampler:
    """Samples the tokens of some replies, each from its own seed."""

    def __init__(self, params: SamplingParams, seeds: Sequence[Sequence[int]]) -> None:
        self.temperature, self.penalty = params.temperature, params.repetition_penalty
        self.streams = [np.random.default_rng(seed) for seed in seeds]
        self.filters: list[Any] = [TopKLogitsWarper(params.top_k)] if params.top_k else []
        self.filters += [TopPLogitsWarper(params.top_p)] if params.top_p < 1 else []
        self.filters += [MinPLogitsWarper(params.min_p)] if params.min_p else []

    def add(self, seed: Sequence[int]) -> None:
        """Add the stream of one more reply."""
        self.streams.append(np.random.default_rng(seed))

    def draws(self, rows: Sequence[int], count: int) -> np.ndarray:
        """Draw the next numbers of these replies' streams, one for each token."""
        return np.array([self.streams[row].random(count) for row in rows])

    def marks(self, texts: Sequence[Sequence[int]], vocabulary: int) -> np.ndarray:
        """Mark, for each text, the tokens that the repetition penalty applies to."""
        seen = np.zeros((len(texts), vocabulary), bool)
        for line, text in zip(seen, texts, strict=True):
            line[image_ids.text_of(text)] = True
        return seen

    def choose(self, logits: torch.Tensor, draws: torch.Tensor, seen: torch.Tensor | None) -> torch.Tensor:
        """Choose each row's token by its number in the column `draws`. Nothing here waits for the device."""
        logits = logits.float()
        if seen is not None:
            logits = torch.where(seen, torch.where(logits < 0, logits * self.penalty, logits / self.penalty), logits)
        logits = logits if self.temperature == 1 else logits / self.temperature
        for narrow in self.filters:
            logits = narrow(None, logits)
        totals = logits.softmax(-1).cumsum(-1, dtype=torch.float64)
        return torch.searchsorted(totals, draws * totals[:, -1:], right=True)[:, 0].clamp_(max=logits.shape[-1] - 1)

    def pick(self, logits: torch.Tensor, rows: Sequence[int], texts: Sequence[Sequence[Sequence[int]]]) -> torch.Tensor:
        """Draw the next token of the replies numbered `rows`. `texts` has each one's prompt and reply so far."""
        seen = None
        if self.penalty != 1:
            marks = self.marks([[*prompt, *reply] for prompt, reply in texts], logits.shape[-1])
            seen = to_device(marks, logits.device)
        return self.choose(logits, to_device(self.draws(rows, 1), logits.device), seen)


def sampler_for(params: SamplingParams, seeds: Sequence[Sequence[int]]) -> Sampler | None:
    """Make a sampler for replies with these seeds, or none if they take the likeliest token."""
    return None if params.is_greedy else Sampler(params, seeds)
