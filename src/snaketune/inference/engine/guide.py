"""Holds replies to their grammars, by llguidance's masks, and keeps the probability of each under those masks."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par

from snaketune.errors import UserError, first_line
from snaketune.inference.request import Request
from snaketune.models.hardware import to_device


@cache
def _executor() -> LLExecutor:
    return LLExecutor(torch.get_num_threads())


class Guide:
    """Follows some replies, each from the matcher at its grammar's start. One without a matcher is free."""

    def __init__(self, starts: Sequence[LLMatcher | None], vocabulary: int, stop: int) -> None:
        self.starts, self.vocabulary, self.stop = starts, vocabulary, stop
        self.log_probs = defaultdict[int, float](float)
        """Of each reply so far. A token is compared only with those that were allowed, so a forced one adds nothing."""
        self._matchers: dict[int, LLMatcher] = {}

    def _matcher(self, row: int) -> LLMatcher | None:
        if row not in self._matchers and (start := self.starts[row]):
            self._matchers[row] = start.deep_copy()
        matcher = self._matchers.get(row)
        if matcher and matcher.is_error():
            raise UserError(
                f"a reply cannot be held to `output`: {first_line(Exception(matcher.get_error()))[:200]}. "
                "Make the schema simpler, or the labels fewer."
            )
        return matcher

    def masked(self, logits: torch.Tensor, rows: Sequence[int]) -> torch.Tensor:
        """Return the logits in fp32, without the tokens that these replies may not take next."""
        bits = allocate_token_bitmask(len(rows), max(self.vocabulary, logits.shape[1]))
        held = [(matcher, place) for place, row in enumerate(rows) if (matcher := self._matcher(row))]
        if held:
            own = allocate_token_bitmask(len(rows), self.vocabulary)
            fill_next_token_bitmask_par(_executor(), held, own)
            bits[:, : own.shape[1]] = own
            bits[[place for _, place in held], own.shape[1] :] = 0
        forbidden = np.unpackbits(~bits.view(np.uint8), axis=1, count=logits.shape[1], bitorder="little")
        return logits.float().masked_fill_(to_device(forbidden.view(bool), logits.device), -torch.inf)

    def accept(self, rows: Sequence[int], masked: torch.Tensor, tokens: torch.Tensor) -> list[int]:
        """Add the tokens that were picked from `masked` logits, and return them as numbers."""
        scores = masked.log_softmax(-1).gather(1, tokens[:, None])[:, 0]
        picked: list[int] = tokens.tolist()
        for row, token, score in zip(rows, picked, scores.tolist(), strict=True):
            self.log_probs[row] += score
            if matcher := self._matcher(row):
                matcher.consume_token(token)
        return picked

    def forced(self, row: int) -> list[int]:
        """Add and return the tokens that must come next, with the stop token if nothing else can follow them."""
        if not (matcher := self._matcher(row)):
            return []
        matcher.consume_tokens(tokens := matcher.compute_ff_tokens())
        return [*tokens, self.stop] if self._matcher(row) and matcher.is_stopped() else tokens

    def release(self, row: int) -> None:
        self._matchers.pop(row, None)

    def log_prob(self, row: int) -> float | None:
        return self.log_probs[row] if self.starts[row] else None


def guide_for(requests: Sequence[Request], stops: Sequence[int]) -> Guide | None:
    """Make a guide for these requests, or none if all are free."""
    if not (held := [each.grammar for each in requests if each.grammar]):
        return None
    starts = [each.grammar and each.grammar.matcher for each in requests]
    return Guide(starts, held[0].grammars.tokenizer.vocab_size, stops[0])
