"""Picks each token of a reply as a request says. With no setting, it takes the likeliest, as evaluation does."""

import secrets
from typing import NamedTuple

import torch

from snaketune.inference.engine import sampling
from snaketune.serving.request import ChatRequest

GREEDY_BELOW = 1e-5
"""A lower temperature would overflow the logits, and could change no choice."""


class Scored(NamedTuple):
    """Log-probabilities are the model's own, from before any temperature, bias or penalty."""

    token: int
    log_prob: float
    likeliest: list[tuple[int, float]]


class Picker:
    def __init__(self, request: ChatRequest, prompt: list[int], choice: int) -> None:
        self.request, self.prompt = request, prompt
        self.ids: list[int] = []
        self.scored: list[Scored] = []
        seed = secrets.randbits(64) if request.seed is None else request.seed % 2**64
        settings = sampling.Settings(request.temperature, max(0, request.top_k), request.top_p, request.min_p)
        self.sampler = sampling.Sampler(settings, [(seed, choice)]) if request.temperature >= GREEDY_BELOW else None

    def pick(self, logits: torch.Tensor) -> int:
        """Add the next token to `ids`. `logits` has one line."""
        adjusted = self._adjusted(logits[0].float().clone())[None]
        token = int(self.sampler.pick(adjusted, [0], []) if self.sampler else adjusted.argmax())
        self.ids.append(token)
        if self.request.logprobs:
            every = logits[0].float().log_softmax(-1)
            values, tokens = (part.tolist() for part in every.topk(self.request.top_logprobs))
            self.scored.append(Scored(token, every[token].item(), list(zip(tokens, values, strict=True))))
        return token

    def _adjusted(self, logits: torch.Tensor) -> torch.Tensor:
        request, device = self.request, logits.device
        if (penalty := request.repetition_penalty) != 1:
            seen = torch.tensor([*self.prompt, *self.ids], device=device).unique()
            logits[seen] = torch.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
        if self.ids and (request.frequency_penalty or request.presence_penalty):
            said, counts = torch.tensor(self.ids, device=device).unique(return_counts=True)
            logits[said] -= counts * request.frequency_penalty + request.presence_penalty
        if bias := request.logit_bias:
            logits[list(map(int, bias))] += torch.tensor(list(bias.values()), device=device)
        return logits
