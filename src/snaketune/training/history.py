"""The record of a run, which becomes training.json."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class History:
    """What has happened so far. Each checkpoint holds it, so it covers a run however often that was resumed."""

    loss: list[float] = field(default_factory=list)
    test_loss: list[dict[str, float]] = field(default_factory=list)
    tokens: int = 0
    tokens_computed: int = 0
    images: int = 0
    """As often as they stood in the sequences that were trained."""
    images_encoded: int = 0
    """Those that the passes took from the encoder: each distinct one of a pass."""
    train_seconds: float = 0.0
    curves: dict[str, list[float | None]] = field(default_factory=dict)
    """GRPO's rewards and the like, a value for each step."""
    unscored: dict[str, int] = field(default_factory=dict)
    """Replies to which a reward gave no number, by reward and cause."""
    samples: list[dict[str, Any]] = field(default_factory=list)
    out_of_memory: int = 0
    """How often a pass ran out of memory, and the passes were made smaller."""
    checks: list[dict[str, float]] = field(default_factory=list)
    """The values that early stopping has measured, each with its step and, for a metric, the `rows` behind it."""
    episodes: dict[str, dict[str, int]] = field(default_factory=dict)
    """Those with turns, by why they ended and by their turns."""
