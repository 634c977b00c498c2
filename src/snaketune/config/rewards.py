"""A GRPO model's `rewards:` and `reward_sum:`."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from snaketune.config.section import Count, Free, Number, Section, listed, reject

ENVIRONMENT = "environment"
DEFAULT_TIMEOUT = 30.0
OF_A_SET = "is a metric of a whole set, and gives no score to one reply. Use one that does, such as json_match."


def is_environments(name: str) -> bool:
    """Tell whether a reward is `environment`, the score that a row's environment gives, or `environment.PART`."""
    return name.partition(".")[0] == ENVIRONMENT and ":" not in name


class Reward(Section):
    name: str
    """A metric of replies, `my_code.py:function`, `environment[.PART]`, a judge, or a `method: reward` model."""
    weight: Number = 1.0
    """Its factor in the sum."""
    options: dict[str, Free] = {}
    """Its own settings. One that names a file or folder makes its bytes an input."""
    timeout: Number = Field(default=DEFAULT_TIMEOUT, gt=0)
    """Seconds that one call may take, apart from its wait for a core."""


def _names_alone(rewards: Any) -> Any:
    return [reward if isinstance(reward, dict | Reward) else {"name": reward} for reward in listed(rewards)]


Rewards = Annotated[list[Reward], BeforeValidator(_names_alone)]


class RewardSum(Section):
    round: Count | None = None
    """Decimal places to round the weighted sum to."""
    min: Number | None = None
    """The lowest that the sum may be."""
    max: Number | None = None
    """The highest that the sum may be."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min is not None and self.max is not None and self.min >= self.max:
            reject([(("min",), "is not below `max`, so every reply would score the same. Lower it.")])
        return self

    def apply(self, total: float) -> float:
        """Round and clamp a weighted sum of rewards."""
        total = total if self.round is None else round(total, self.round)
        total = total if self.min is None else max(total, self.min)
        return total if self.max is None else min(total, self.max)
