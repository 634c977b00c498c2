"""The settings of whatever plays episodes with turns: a model, an eval or `generate`."""

from typing import Any

from pydantic import Field

from snaketune.config.rewards import DEFAULT_TIMEOUT
from snaketune.config.section import Number, Positive, Section


class Playing(Section):
    max_turns: Positive = Field(default=10, le=1000)
    """The replies after which an episode ends."""
    step_timeout: Number = Field(default=DEFAULT_TIMEOUT, gt=0)
    """Seconds that the environment may take to answer one reply. Waiting for a core is not counted."""
    max_failed_episodes: Number = Field(default=0.1, ge=0, le=1)
    """The share of episodes whose step may raise or hang before the stage stops."""
    episodes_at_once: Positive = Field(default=64, le=512)
    """The most that are under way together, each in a process of its own."""

    @property
    def playing(self) -> dict[str, Any]:
        """The settings for episodes that differ from their defaults."""
        return self.changed(*Playing.model_fields)
