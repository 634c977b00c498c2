"""One call of the engine: its prompts, and their replies so far."""

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, field

import torch

from snaketune.inference.engine.guide import Guide
from snaketune.inference.engine.prefixes import Shared
from snaketune.inference.engine.sampling import Sampler


@dataclass
class SlotRequest:
    """See `engine.generate` for the fields."""

    prompts: list[Sequence[int]]
    limits: list[int]
    stops: Collection[int] = ()
    sampler: Sampler | None = None
    advance: Callable[[int], None] = lambda _: None
    heard: Callable[[int, list[int]], None] = lambda *_: None
    families: Sequence[Hashable] = ()
    guide: Guide | None = None
    shared: dict[int, Shared] = field(default_factory=dict)
    """The rows whose starts lie in the KV cache's pool."""

    def __post_init__(self) -> None:
        self.replies: list[list[int]] = [[] for _ in self.prompts]

    def own_tokens(self, row: int) -> int:
        """Count the tokens of a row's prompt that its slot holds."""
        return len(self.prompts[row]) - (self.shared[row].length if row in self.shared else 0)

    def width(self, rows: Iterable[int]) -> int:
        """Return the tokens that a slot needs for any of these rows."""
        return aligned(max(self.own_tokens(row) + self.limits[row] for row in rows))

    def prefixes(self, rows: Iterable[int]) -> dict[int, int]:
        """Return the length of each prefix that these rows were planned to share."""
        return dict(self.shared[row] for row in rows if row in self.shared)

    def by_family(self, rows: Sequence[int]) -> list[list[int]]:
        """Group the rows by family. A row without one is alone."""
        found: dict[Hashable, list[int]] = {}
        for row in rows:
            family = self.families[row] if self.families else None
            found.setdefault((row,) if family is None else family, []).append(row)
        return list(found.values())

    def has_ended(self, row: int) -> bool:
        reply = self.replies[row]
        return bool(reply) and (reply[-1] in self.stops or len(reply) >= self.limits[row])

    def extend(self, row: int, tokens: list[int]) -> None:
        """Add tokens to a reply, up to a stop token or its limit, and tell of them."""
        reply, limit = self.replies[row], self.limits[row]
        new = tokens[: next((at + 1 for at, token in enumerate(tokens) if token in self.stops), None)]
        reply += (new := new[: limit - len(reply)])
        self.heard(row, new)
        self.advance(len(new) + self.has_ended(row) * (limit - len(reply)))
        if self.guide and self.has_ended(row):
            self.guide.release(row)

    def pick(self, logits: torch.Tensor, rows: list[int]) -> list[int]:
        """Choose the next token of these replies, and wait for it."""
        logits = self.guide.masked(logits, rows) if self.guide else logits
        texts = [(self.prompts[row], self.replies[row]) for row in rows]
        tokens = self.sampler.pick(logits, rows, texts) if self.sampler else logits.argmax(-1)
        return self.guide.accept(rows, logits, tokens) if self.guide else tokens.tolist()


def aligned(tokens: int) -> int:
    """Round up, since efficient attention reads masks in eights."""
    return -(-tokens // 8) * 8
