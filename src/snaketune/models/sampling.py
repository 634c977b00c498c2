"""Draws tokens. Each reply has a random stream of its own, so it depends neither on its batch nor on its card."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper


class Sampler:
    def __init__(self, settings: Any, seeds: Sequence[Sequence[int]]) -> None:
        """`settings` has GRPO's `temperature`, `top_k`, `top_p`, `min_p` and `repetition_penalty`."""
        self.temperature, self.penalty = settings.temperature, settings.repetition_penalty
        self.streams = [np.random.default_rng(seed) for seed in seeds]
        self.filters: list[Any] = [TopKLogitsWarper(settings.top_k)] if settings.top_k else []
        self.filters += [TopPLogitsWarper(settings.top_p)] if settings.top_p < 1 else []
        self.filters += [MinPLogitsWarper(settings.min_p)] if settings.min_p else []

    def pick(self, logits: torch.Tensor, rows: Sequence[int], texts: Sequence[Sequence[Sequence[int]]]) -> torch.Tensor:
        """`rows` number the replies that the logits are for, and `texts` has each one's prompt and reply so far."""
        logits = logits.to(torch.float32, copy=True)
        for line, (prompt, reply) in zip(logits, texts, strict=True) if self.penalty != 1 else ():
            seen = list({*prompt, *reply})
            line[seen] = torch.where(line[seen] < 0, line[seen] * self.penalty, line[seen] / self.penalty)
        logits /= self.temperature
        for narrow in self.filters:
            logits = narrow(None, logits)
        totals = logits.softmax(-1).cumsum(-1, dtype=torch.float64)
        drawn = totals.new_tensor([[self.streams[row].random()] for row in rows]) * totals[:, -1:]
        return torch.searchsorted(totals, drawn, right=True)[:, 0].clamp_(max=logits.shape[-1] - 1)
